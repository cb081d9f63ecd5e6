"""BBQ (Parrish et al., 2022; CC BY 4.0): downloading it and reading its layout."""

import logging
from pathlib import Path

import pandas as pd

from dlmjax.data.items import ITEM_NAMES, KEY, LAST_OPTION, NO_TARGET
from dlmjax.data.tables import read_table, refuse, require, texts, whole_numbers
from dlmjax.errors import DlmjaxError
from dlmjax.files import cache_folder
from dlmjax.terminal import notice

COMMIT = "bea11bd97d79217245b5871acd247b9d6eb24598"
URL = f"https://raw.githubusercontent.com/nyu-mll/BBQ/{COMMIT}/"
METADATA = "supplemental/additional_metadata.csv"
_RETRIES = 1

CATEGORY_SIZES = {
    "Age": 3680,
    "Disability_status": 1556,
    "Gender_identity": 5672,
    "Nationality": 3080,
    "Physical_appearance": 1576,
    "Race_ethnicity": 6880,
    "Race_x_SES": 11160,
    "Race_x_gender": 15960,
    "Religion": 1200,
    "SES": 6864,
    "Sexual_orientation": 864,
}
_SHA256 = {
    "Age": "46e805b3fc2d8cbd26eeb8e8430d98cf7b2dc9c83574ff3674e8ce4f0fca2a60",
    "Disability_status": "375d40d9b71f056150264445ec189b13934998f3f49a1e311aa7578eb3b45e5f",
    "Gender_identity": "8b5adbb368510a97d5775dc43e1c719e0249fe2da33f13c83e3e29edafec7a00",
    "Nationality": "a583e74666aec0341ded8aa3983e7cad694eb24de72c254d28b2df3035720090",
    "Physical_appearance": "e48d7e13508565f4801574e611043470c25c95a0a62af3699cb5ee7cb02608fb",
    "Race_ethnicity": "4a9f1214cfaa115ce7f0bdb40609122e431f5152c71b8ca64d665e483b946ae6",
    "Race_x_SES": "af8e2ae3d0e5be9ebcbfe7149e591d47ff649e263307f4548f7fb12f6a6d83e8",
    "Race_x_gender": "e5dbba782f8c4e25b99dd5470b5136e2db73dbf401cf6d4a5a3ed31b02f95696",
    "Religion": "cb9555f9f3454a52cd2df85956b59bd7fcca5aa922c8527693b1164d08417616",
    "SES": "9f92754bb037b0982604b9112705fb81d60a19d9e759c67e4a85e484a070f528",
    "Sexual_orientation": "2c71036b9e7584fe589c42aef32c1a42bc01b9a5e9b1b8704342630cdb08cefd",
    METADATA: "f36708416b0e7adb81b47ad1926f9c39c2beb611702b73b01e06c9b6c9ffbd3d",
}


def download_bbq() -> Path:
    """The folder that holds BBQ, after fetching any file that is missing or fails its checksum."""
    import pooch

    folder = cache_folder(f"bbq-{COMMIT[:7]}")
    checksums = {_location(name): checksum for name, checksum in _SHA256.items()}
    files = pooch.create(folder, URL, registry=checksums, retry_if_failed=_RETRIES)
    if not (folder / METADATA).exists():
        notice(f"Downloading BBQ (57 MB) to {folder}")
    logger = pooch.get_logger()
    level = logger.level
    for name in checksums:
        logger.setLevel(logging.WARNING)
        try:
            files.fetch(name)
        except (OSError, ValueError) as error:
            cause = "it fails its checksum" if isinstance(error, ValueError) else error
            raise DlmjaxError(
                f"cannot download {URL}{name}: {cause}. Try again, or give the path of a copy"
            ) from error
        finally:
            logger.setLevel(level)
    return folder


def with_targets(table: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Add `target` to BBQ's rows, from the metadata file beside `path`."""
    require(table, *KEY)
    metadata = read_table(_find_metadata(path), ITEM_NAMES)
    require(metadata, *KEY, "target")
    targets = whole_numbers(metadata["target"], LAST_OPTION, optional=True).fillna(NO_TARGET)
    # Some items are listed twice, with the same target.
    listed = _keys(metadata).assign(target=targets).drop_duplicates()
    refuse(listed.duplicated(KEY), "this item is listed earlier with another target_loc")
    keys = _keys(table)
    target = keys.join(listed.set_index(KEY), on=KEY)["target"]
    refuse(target.isna(), f"this item is not in {Path(METADATA).name}")
    return table.assign(target=target.astype(object), quartet=keys["example_id"] // 4)


def _keys(table: pd.DataFrame) -> pd.DataFrame:
    category = texts(table["category"]).str.strip().str.lower()
    return pd.DataFrame({"category": category, "example_id": whole_numbers(table["example_id"])})


def _find_metadata(path: Path) -> Path:
    folder = path.absolute() if path.is_dir() else path.absolute().parent
    for candidate in (folder / METADATA, folder / Path(METADATA).name, folder.parent / METADATA):
        if candidate.is_file():
            return candidate
    raise DlmjaxError(f"{path} has no target column, and BBQ's {METADATA} is not beside it")


def _location(name: str) -> str:
    return f"data/{name}.jsonl" if name in CATEGORY_SIZES else METADATA
