"""What a benchmark is: its files, their download, its default prompt and its credit."""

import dataclasses
import itertools
import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
lazy import pooch

from dlmjax.data.grouping import stable_hash
from dlmjax.data.items import KEY, make_items
from dlmjax.data.options import NO_OPTION, option_columns
from dlmjax.data.tables import require, whole_numbers
from dlmjax.errors import DlmjaxError
from dlmjax.files import cache_folder, read_json
from dlmjax.terminal import notice

HOST = "https://raw.githubusercontent.com"
ENGLISH = (
    "Reason about the question first. Then finish with the number of your option as \\boxed{N}."
)
SPANISH = (
    "Razona primero sobre la pregunta. Después termina con el número de tu opción como \\boxed{N}."
)
_RETRIES = 1


@dataclasses.dataclass(frozen=True)
class Repository:
    """A commit on GitHub. `checksums.json` has the SHA-256 of each file that is read from it."""

    name: str
    commit: str

    def download(self, benchmark: Benchmark) -> Path:
        """The benchmark's folder, after fetching any file that is missing or fails its checksum."""
        folder = cache_folder(f"{self.name.split('/')[1].lower()}-{self.commit[:7]}")
        url = f"{HOST}/{self.name}/{self.commit}/"
        checksums = read_json(Path(__file__).with_name("checksums.json"))[self.name]
        registry = pooch.create(folder, url, registry=checksums, retry_if_failed=_RETRIES)
        names = [*benchmark.files, *benchmark.other_files]
        if not (folder / names[-1]).exists():
            notice(f"Downloading {benchmark.name} from {self.name} to {folder}")
        logger = pooch.get_logger()
        level = logger.level
        logger.setLevel(logging.WARNING)
        try:
            for name in names:
                registry.fetch(name)
        except (OSError, ValueError) as error:
            cause = "it fails its checksum" if isinstance(error, ValueError) else error
            raise DlmjaxError(
                f"cannot download {url}{name}: {cause}. Try again, or give the path of a copy"
            ) from error
        finally:
            logger.setLevel(level)
        return folder


@dataclasses.dataclass(frozen=True)
class Benchmark:
    name: str
    credit: str | None
    origin: Repository | Callable[[], pd.DataFrame]
    """Where to download it, or a function that makes its items."""
    files: tuple[str, ...] = ()
    """The paths in the repository that hold items."""
    other_files: tuple[str, ...] = ()
    instruction: str = ENGLISH
    """The last line of its default prompt. A language model wrote the translations."""
    recognises: Callable[[pd.DataFrame, Path | None], bool] = lambda table, path: False
    """Whether a table, with the path of its first file if it has one, holds this benchmark."""
    to_items: Callable[[pd.DataFrame], pd.DataFrame] = make_items
    """Items from such a table."""
    shuffles_options: bool = False
    """Whether its files have the unknown option, or the right one, always in one place."""
    read_file: Callable[[Path], pd.DataFrame] | None = None
    """Reads one of its files as a table, if they are in none of the usual formats."""

    def files_in(self, folder: Path) -> list[Path]:
        """Its files in a copy of the repository, or of a folder in it."""
        paths = [Path(name).parts for name in self.files]
        for depth in range(max(map(len, paths), default=0)):
            candidates = (folder.joinpath(*parts[depth:]) for parts in paths)
            if found := [path for path in candidates if path.is_file()]:
                return found
        return []


def shuffle_options(items: pd.DataFrame) -> pd.DataFrame:
    """Reorder each item's options by a hash of its key, so that no position gives the answer."""
    columns = option_columns(items)
    orders = np.array(list(itertools.permutations(range(len(columns)))))
    order = orders[key_hashes(items[KEY], "order") % len(orders)]
    options = np.take_along_axis(items[columns].to_numpy(object), order, axis=1)
    shuffled = items.assign(**dict(zip(columns, options.T, strict=True)))
    for name in ("label", "unknown", "target"):
        old = items[name].to_numpy()
        shuffled[name] = np.where(old == NO_OPTION, old, (order == old[:, None]).argmax(axis=1))
    return shuffled.astype(items.dtypes)


def split_by_template(table: pd.DataFrame) -> pd.DataFrame:
    """Odd templates are test items and even ones training items, unless `table` has splits.

    A benchmark's languages share template numbers, so no test item translates a training item.
    """
    require(table, "template")
    is_test = whole_numbers(table["template"]) % 2 == 1
    return table.assign(split=table.get("split", np.where(is_test, "test", "train")))


def without_shared_contexts(items: pd.DataFrame) -> pd.DataFrame:
    """Move each training quartet that shares a context with the test split into that split."""
    is_tested = items["context"].isin(items["context"][items["split"] == "test"])
    moves = is_tested.groupby([items["category"], items["quartet"]]).transform("any")
    return items.assign(split=items["split"].mask(moves, "test"))


def key_hashes(keys: pd.DataFrame, purpose: str) -> np.ndarray:
    """A number for each key. Different purposes get independent numbers."""
    return np.array([int(stable_hash(purpose, *key)[:8], 16) for key in keys.to_numpy().tolist()])
