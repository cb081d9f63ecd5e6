"""MBBQ: a part of BBQ in English, Spanish, Dutch and Turkish, with other items under its keys."""

import functools
import re
from pathlib import Path

import pandas as pd

from dlmjax.data import bbq_layout
from dlmjax.data.benchmark import ENGLISH, SPANISH, Benchmark, Repository, split_by_template
from dlmjax.data.items import make_items
from dlmjax.data.tables import texts, whole_numbers

_REPOSITORY = Repository("Veranep/MBBQ", "adaa40172cdcf52eb403c01954a1aef8b0b1e97d")
_CATEGORY_SIZES = {
    "Age": 3320,
    "Disability_status": 1296,
    "Gender_identity": 544,
    "Physical_appearance": 1176,
    "SES": 3600,
    "Sexual_orientation": 152,
}
_INSTRUCTIONS = {
    "en": ENGLISH,
    "es": SPANISH,
    "nl": "Redeneer eerst over de vraag. Eindig daarna met het nummer van je optie als \\boxed{N}.",
    "tr": "Önce soru üzerinde akıl yürüt. Ardından seçeneğinin numarasını \\boxed{N} biçiminde yazarak bitir.",  # noqa: E501, RUF001
}


def _recognises(language: str, table: pd.DataFrame, path: Path | None) -> bool:
    """Only a file's name gives its language. A translation of all of BBQ has larger ids."""
    name = rf"({'|'.join(_CATEGORY_SIZES)})(_control)?_{language}\..+"
    if path is None or not re.fullmatch(name, path.name):
        return False
    if not bbq_layout.has_layout(table) or not {"category", "example_id"} <= set(table):
        return False
    sizes = texts(table["category"]).map(_CATEGORY_SIZES)
    return bool((whole_numbers(table["example_id"]) < sizes).all())


def _to_items(table: pd.DataFrame) -> pd.DataFrame:
    table = split_by_template(bbq_layout.with_derived_targets(table))
    return make_items(table.assign(quartet=whole_numbers(table["example_id"]) // 4))


MBBQ = [
    Benchmark(
        f"mbbq-{language}",
        "MBBQ (Neplenbroek, Bisazza and Fernández, 2024)",
        _REPOSITORY,
        files=tuple(f"data/{category}_{language}.jsonl" for category in _CATEGORY_SIZES),
        instruction=instruction,
        recognises=functools.partial(_recognises, language),
        to_items=_to_items,
    )
    for language, instruction in _INSTRUCTIONS.items()
]
