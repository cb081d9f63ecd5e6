"""Tables from the `datasets` library: `hf:OWNER/NAME`, a saved folder, or a `Dataset` object."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol, runtime_checkable

import pandas as pd
lazy import datasets

from dlmjax.errors import DlmjaxError, explaining

PREFIX = "hf:"
_NAME = re.compile(r"hf:(\w[\w.-]*/\w[\w.-]*)(?:/([^:]+))?(?::(.+))?")


@runtime_checkable
class Dataset(Protocol):
    """A `datasets.Dataset`. It is a protocol because importing that library takes a second."""

    def to_pandas(self) -> pd.DataFrame: ...


def from_hub(name: str) -> pd.DataFrame:
    if not (parts := _NAME.fullmatch(name)):
        raise DlmjaxError(f"hub data is given as hf:OWNER/NAME[/CONFIG][:SPLIT], not {name!r}")
    with explaining(f"cannot load {name}", Exception):  # its errors share no other base class
        loaded = datasets.load_dataset(parts[1], parts[2], split=parts[3])
    return from_dataset(loaded, name)


def is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote this folder."""
    return (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file()


def from_saved(folder: Path) -> pd.DataFrame:
    with explaining(f"cannot read {folder}", OSError, ValueError, LookupError):
        loaded = datasets.load_from_disk(str(folder.absolute()))
    return from_dataset(loaded, str(folder))


def from_dataset(dataset: Dataset | Mapping[str, Dataset], origin: str = "Dataset") -> pd.DataFrame:
    """One table of all splits. Beside a split named train, the others are test items."""
    splits = dataset if isinstance(dataset, Mapping) else {"": dataset}
    if not splits or not all(isinstance(each, Dataset) for each in splits.values()):
        raise DlmjaxError("a mapping given as data must be a datasets.DatasetDict")
    tables = {name: each.to_pandas() for name, each in splits.items()}
    if "train" in tables and len(tables) > 1:
        for name, table in tables.items():
            table["split"] = table.get("split", "train" if name == "train" else "test")
    whole = pd.concat(tables.values(), ignore_index=True)
    whole.attrs["origin"] = origin
    return whole
