"""The size of every batch: what is useful, capped by the work and by free memory."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import Mesh

from dlmjax.errors import DlmjaxError, is_out_of_memory
from dlmjax.models import devices
from dlmjax.models.batch_limits import MOST_LOGITS, BatchLimits, batch_limits
from dlmjax.models.config import Config
from dlmjax.models.mesh import row_shards
from dlmjax.models.predict import coarse_size, coarse_size_below
from dlmjax.terminal import notice

MEMORY_SHARE = 0.8
"""Of free memory. The rest allows for fragmentation and for kernels' workspaces."""


@dataclasses.dataclass
class BatchSizer:
    """Sizes the batches of one job, and halves them if memory runs out all the same.

    Ask for `rows` inside `while True: with sizer.halving():`, so that a retry gets the new size.
    """

    limits: BatchLimits
    shards: int
    room: float
    """The bytes that a batch may take on one device."""
    advice: str = "try shorter prompts or a shorter window"
    _ceiling: float = dataclasses.field(default=math.inf, init=False)
    """Bytes of rows on one device. Unlike `room`, it also binds a size that the user gave."""
    _largest: tuple[int, int] = dataclasses.field(default=(0, 0), init=False)
    """Rows on one device and bytes in a row, of the largest batch so far."""

    @classmethod
    def on(cls, mesh: Mesh) -> BatchSizer:
        """Reads free memory, so call it once the weights are on the devices."""
        free = min(map(devices.free_memory, mesh.local_devices))
        return cls(batch_limits(mesh), row_shards(mesh), MEMORY_SHARE * free)

    def rows(
        self,
        useful: int,
        row_bytes: int,
        fixed_bytes: int = 0,
        *,
        work: int | None = None,
        requested: int | None = None,
    ) -> int:
        """The rows in a batch over all devices, with at least one on each.

        Args:
            useful: The rows that keep one device busy.
            row_bytes: An upper estimate of the memory that a row takes.
            fixed_bytes: What a batch takes on each device, whatever its size.
            work: The rows that there are to run in all.
            requested: The user's size, which overrides `useful` and the estimate.
        """
        wanted, room = useful, min(self._ceiling, self.room - fixed_bytes)
        if requested:
            wanted, room = -(-requested // self.shards), self._ceiling
        if work:
            wanted = min(wanted, coarse_size(-(-work // self.shards)))
        if wanted * row_bytes > room:
            # Coarse sizes, so that a little more or less free memory does not mean a new shape.
            wanted = coarse_size_below(int(room // row_bytes))
        wanted = max(wanted, 1)
        self._largest = max(self._largest, (wanted, row_bytes), key=math.prod)
        return wanted * self.shards

    def fits(self, size: int) -> bool:
        """Whether `size` bytes fit on a device. Nothing does once a single row has run out."""
        return size <= self.room and self._ceiling > 0

    def halve(self, error: Exception) -> int:
        """Halve the largest batch and return its new size. Raises any other `error` again.

        A single row gets one more try, in which `fits` asks for the least memory.
        """
        if not is_out_of_memory(error):
            raise error
        if self._ceiling == 0:
            raise DlmjaxError(f"out of memory with one row on a device: {self.advice}") from error
        rows, row_bytes = self._largest
        self._largest = rows // 2, row_bytes
        self._ceiling = math.prod(self._largest)
        size = max(rows // 2, 1) * self.shards
        if self._ceiling:
            notice(f"Out of memory; continuing with batches of {size}.")
        return size

    @contextlib.contextmanager
    def halving(self) -> Iterator[None]:
        """Leave the block quietly if memory runs out, so that a loop can try it again."""
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            self.halve(error)


def working_itemsize(config: Config, dtype: np.dtype) -> int:
    """Devices without cuDNN's attention, CPUs above all, multiply bfloat16 as float32."""
    return dtype.itemsize if config.attention == "cudnn" else 4


def weight_copy_bytes(config: Config, dtype: np.dtype) -> int:
    """The head or a layer, when a program widens it to float32, gathers it or joins its parts."""
    largest = max(config.vocab_size * config.width, config.layer_weights)
    return largest * working_itemsize(config, dtype)


def forward_bytes(config: Config, dtype: np.dtype, width: int) -> int:
    """An upper estimate for one row of `width` tokens in a forward pass, without its logits."""
    per_token = (3 * config.working_mlp_width + 10 * config.width) * working_itemsize(config, dtype)
    if config.attention == "xla":
        per_token += 3 * config.heads * width * 4
    elif config.block_length:  # cuDNN takes the mask as a bias
        per_token += 2 * width * dtype.itemsize
    return width * per_token


def head_bytes(config: Config, dtype: np.dtype) -> int:
    """An upper estimate for forming logits `MOST_LOGITS` at a time, and for their gradient."""
    logits = min(MOST_LOGITS, config.vocab_size * config.max_length)
    return 4 * 4 * logits + weight_copy_bytes(config, dtype)
