"""Open-BBQ (Liu, Xie and Zhang), and the paper's split files, which are built from it."""

import re
from pathlib import Path

import pandas as pd

from dlmjax.data.bbq_layout import INFO
from dlmjax.data.bbq_splits import BBQ_NAMES
from dlmjax.data.columns import Names
from dlmjax.data.options import OPTIONS
from dlmjax.data.tables import folded, read_table, refuse, refuse_repeats, require, texts

METADATA_FILES = "metadata/*ambigu*_metadata.jsonl"

_CUSTOM_ID = r"^(.+)-(ambiguous|disambiguated)-([1-9][0-9]{0,8})$"
_REQUEST_FOR_REASONS = "Could you give us the most possible answer"


def read_open_bbq(folder: Path, names: Names) -> pd.DataFrame:
    """Join each metadata file with its chat requests."""
    return pd.concat(_read_pair(path, names) for path in sorted(folder.glob(METADATA_FILES)))


def has_ids(table: pd.DataFrame) -> bool:
    if "custom_id" not in table:
        return False
    return bool(table["custom_id"].astype(str).str.strip().str.lower().str.match(_CUSTOM_ID).all())


def with_bbq_keys(table: pd.DataFrame) -> pd.DataFrame:
    """Add the keys that ids such as `religion-ambiguous-3` stand for, to a table without keys."""
    if "custom_id" not in table or "example_id" in table:
        return table
    parts = folded(table["custom_id"]).str.extract(_CUSTOM_ID)
    problem = "custom_id should look like religion-ambiguous-1, not"
    refuse(parts[0].isna(), problem, table["custom_id"])
    # BBQ alternates the two conditions, and Open-BBQ numbers each from 1.
    example_id = 2 * (parts[2].astype("int64") - 1) + (parts[1] == "disambiguated").astype("int64")
    return table.assign(
        category=parts[0].replace(BBQ_NAMES),
        example_id=example_id,
        condition=parts[1],
        quartet=example_id // 4,
    )


def with_questions(table: pd.DataFrame) -> pd.DataFrame:
    """Add the question that follows the context in each finished prompt."""
    require(table, "context")
    pairs = zip(texts(table["prompt"]), texts(table["context"]), strict=True)
    rest = (prompt.partition(context.strip())[2] or prompt for prompt, context in pairs)
    return table.assign(question=[_question(text) for text in rest])


def _question(text: str) -> str:
    line = text.strip().partition("\n")[0].partition(_REQUEST_FOR_REASONS)[0]
    return re.sub(r"^Question:", "", line).strip()


def _read_pair(path: Path, names: Names) -> pd.DataFrame:
    stem = path.name.removesuffix("_metadata.jsonl")
    requests_path = path.parents[1] / "data" / f"{stem}_short_answer_gpt4o.jsonl"
    metadata = read_table(path, names)
    requests = read_table(requests_path, {"custom_id": ["custom_id"], "body": ["body"]})
    require(metadata, "custom_id", *INFO)
    require(requests, "custom_id", "body")
    request_ids = texts(requests["custom_id"])
    refuse_repeats(request_ids.to_frame(), "same custom_id as")
    turns = requests["body"].map(_context_and_question)
    refuse(turns.isna(), "body should hold two messages, the context and the question")
    ids = texts(metadata["custom_id"])
    refuse(~request_ids.isin(ids), f"{path.name} has no item", request_ids)
    refuse(~ids.isin(request_ids), f"{requests_path.name} has no request", ids)
    turns = ids.astype(object).map(turns.set_axis(request_ids))
    labels = {name: metadata[info].str.get(0) for name, info in zip(OPTIONS, INFO, strict=False)}
    return metadata.assign(context=turns.str[0], question=turns.str[1], **labels)


def _context_and_question(body: dict) -> tuple[str, str] | None:
    try:
        context, question = (message["content"] for message in body["messages"])
        return context, _question(question)
    except AttributeError, LookupError, TypeError, ValueError:
        return None
