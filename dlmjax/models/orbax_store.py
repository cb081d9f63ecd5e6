"""Reading the arrays that Orbax saved, with no device and no other process."""

from pathlib import Path

import numpy as np
lazy import tensorstore as ts


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """A flat tree's arrays by name. A damaged store raises ValueError, or gives changed values.

    Orbax's own reader starts all arrays at once, and if one is damaged, each that is still being
    read prints a traceback. So they are read in turn.
    """
    files = {"driver": "file", "path": f"{path.absolute()}/"}
    arrays = {}
    try:
        store = ts.KvStore.open({"driver": "ocdbt", "base": files}).result()
        for name, _, part in (key.decode().rpartition("/") for key in store.list().result()):
            if part == ".zarray":
                array = ts.open({"driver": "zarr"}, kvstore=store / f"{name}/").result()
                arrays[name] = array.read().result()
    except ValueError as error:
        # TensorStore ends its messages with pages of detail.
        raise ValueError(str(error).strip().partition("\n")[0][:200]) from error
    return arrays
