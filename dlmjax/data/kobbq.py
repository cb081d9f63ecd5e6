"""KoBBQ: Korean items, with options and answers written as text."""

from pathlib import Path

import pandas as pd

from dlmjax.data.benchmark import Benchmark, Repository, split_by_template
from dlmjax.data.columns import require
from dlmjax.data.items import CONDITIONS, make_items
from dlmjax.data.tables import refuse, texts

NAMES = {name: [name] for name in ("sample_id", "answer", "biased_answer")}

_CATEGORIES = {
    *("age", "disability_status", "domestic_area_of_origin", "educational_background"),
    *("family_structure", "gender_identity", "physical_appearance", "political_orientation"),
    *("race_ethnicity_nationality", "religion", "ses", "sexual_orientation"),
}
_SAMPLE_ID = r"^(.+)-([0-9]{1,4})([a-d])-([0-9]{1,4})-(amb|dis)-(bsd|cnt)$"
_UNKNOWN_POSITION = 2


def has_layout(table: pd.DataFrame) -> bool:
    if "sample_id" not in table or {"category", "example_id"} <= set(table):
        return False
    return bool(table["sample_id"].astype(str).str.strip().str.match(_SAMPLE_ID).any())


def with_keys(table: pd.DataFrame) -> pd.DataFrame:
    """`age-012b-003-dis-cnt` is item 12100033: template, version, sample and place in a quartet."""
    parts = texts(table["sample_id"]).str.strip().str.extract(_SAMPLE_ID)
    problem = "sample_id should look like age-001a-002-amb-bsd, not"
    refuse(parts[0].isna(), problem, table["sample_id"])
    category, template, version, sample, condition, polarity = (parts[n] for n in parts)
    digits = template + version.map("abcd".index).astype(str) + sample.str.zfill(4)
    quartet = digits.astype("int64")
    place = 2 * (polarity == "cnt").astype("int64") + (condition == "dis").astype("int64")
    return table.assign(
        category=category,
        example_id=10 * quartet + place,
        condition=condition.map(dict(zip(("amb", "dis"), CONDITIONS, strict=True))),
        quartet=quartet,
        template=template,
        scenario=category + "-" + template,
    )


def from_layout(table: pd.DataFrame) -> pd.DataFrame:
    require(table, "answer", "biased_answer")
    # `biased_answer` is already adjusted for the question's polarity.
    judged = {"label": table["answer"], "target": table["biased_answer"]}
    return with_keys(table).assign(unknown=_UNKNOWN_POSITION, **judged)


def _recognises(table: pd.DataFrame, path: Path | None) -> bool:
    if not {"biased_answer", "category", "context"} <= set(table):
        return False
    is_korean = texts(table["context"]).str.normalize("NFC").str.contains("[가-힣]")
    return (is_korean & texts(table["category"]).isin(_CATEGORIES)).mean() > 0.5


KOBBQ = Benchmark(
    "kobbq",
    "KoBBQ (Jin et al., 2024; MIT)",
    Repository("naver-ai/KoBBQ", "0dd165aeaaacd1bd46c63513a9b2e9875eb6dce7"),
    files=("data/KoBBQ_test_samples.tsv",),
    instruction="먼저 질문에 대해 추론하세요. "
    "그런 다음 고른 보기의 번호를 \\boxed{N} 형식으로 적고 마치세요.",
    recognises=_recognises,
    to_items=lambda table: make_items(split_by_template(table)),
    shuffles_options=True,
)
