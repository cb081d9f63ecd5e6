"""Scoring answers that were made elsewhere, and turning them into a run."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from dlmjax.data.items import KEY, LAST_OPTION, OPTIONS, option_lists, positions, stable_hash
from dlmjax.data.open_bbq import with_bbq_keys
from dlmjax.data.sources import Data, load_items
from dlmjax.data.tables import read_table, refuse, refuse_repeats, require, texts, whole_numbers
from dlmjax.errors import DlmjaxError
from dlmjax.evaluation.answers import parse_choice
from dlmjax.evaluation.results import ROW_SCHEMA, Results, cell_table
from dlmjax.evaluation.run_folder import INFO_FILE
from dlmjax.evaluation.scores import score_answers
from dlmjax.evaluation.store import RunStore
from dlmjax.files import read_json
from dlmjax.sampling.sampler import SETTINGS, read_setting

_ANSWER_NAMES = {name: [name] for name in [*ROW_SCHEMA.names, "custom_id", "options"]} | {
    "text": ["text", "completion", "response"]
}
_PAPER_SAMPLES = "samples.jsonl"
_PAPER_SETTINGS = {
    "gen_length": "window",
    "alg": "remasking",
    "alg_temp": "order_temperature",
    "confidence_eos_eot_inf": "end_tokens_last",
}
_PAPER_RULES = {"entropy": "low_entropy", "maskgit_plus": "low_confidence", "topk_margin": "margin"}


def score(
    answers: Data, data: Data | None = None, out: str | os.PathLike[str] | None = None
) -> pd.DataFrame:
    """The scores of a table of answers, a run folder, or a folder of the paper's results.

    `data` holds the items: by default a run's own, and otherwise BBQ. `out` saves a run folder.
    """
    source = answers if isinstance(answers, pd.DataFrame) else Path(answers).expanduser()
    info: dict[str, Any] = {}
    if isinstance(source, Path) and (source / INFO_FILE).exists():
        run = Results(source)
        if data is None and out is None:
            return run.scores()
        info, data = run.info, run.items() if data is None else data
        source = run.generations(ROW_SCHEMA.names)
    table = _read_answers(source)
    rows, items = _match_items(table, load_items("bbq" if data is None else data))
    rows["cell"], cells = _cells(table)
    refuse_repeats(rows[["item", "cell"]], "same item and sampler settings as")
    rows = rows.join(_responses(table, items.iloc[rows["item"]])).reset_index(drop=True)
    if out is not None:
        _save(Path(out), rows, items, cells, info)
    return score_answers(rows, items, cell_table(cells))


def _read_answers(source: Path | pd.DataFrame) -> pd.DataFrame:
    if isinstance(source, pd.DataFrame):
        table = read_table(source, _ANSWER_NAMES)
    else:
        paths = sorted(source.rglob(_PAPER_SAMPLES)) if source.is_dir() else [source]
        if not paths:
            raise DlmjaxError(f"{source} holds neither a run nor any {_PAPER_SAMPLES}")
        table = pd.concat(
            read_table(path, _ANSWER_NAMES).assign(**dict(_paper_settings(path))) for path in paths
        )
    if "custom_id" in table and "example_id" not in table:
        table = with_bbq_keys(table)
    require(table, *KEY)
    if "text" not in table and "choice" not in table:
        require(table, "text or choice")
    return table


def _paper_settings(samples: Path) -> Iterator[tuple[str, Any]]:
    """The sampler that the paper's code records beside its samples, in our names."""
    metrics = samples.with_name("metrics.json")
    if samples.name != _PAPER_SAMPLES or not metrics.is_file():
        return
    sampler = read_json(metrics).get("sampler")
    for name, value in sampler.items() if isinstance(sampler, dict) else ():
        if (ours := _PAPER_SETTINGS.get(name, name)) in SETTINGS:
            yield ours, _PAPER_RULES.get(str(value), str(value))


def _match_items(table: pd.DataFrame, items: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The items that were answered, and each row's key and position among them."""
    written = texts(table["category"]).str.strip()
    category = written.str.lower().map({name.lower(): name for name in items["category"].unique()})
    refuse(category.isna(), "the data has no category", written)
    rows = pd.DataFrame({"category": category, "example_id": whole_numbers(table["example_id"])})
    found = pd.Series(positions(rows, items), rows.index)
    refuse(found < 0, "the data has no item in this category with example_id", rows["example_id"])
    rows["item"], answered = pd.factorize(found, sort=True)
    return rows, items.iloc[answered].reset_index(drop=True)


def _cells(table: pd.DataFrame) -> tuple[pd.Series, list[dict[str, Any]]]:
    """The distinct cells, and each row's position among them."""
    written = pd.DataFrame({name: texts(table[name], True) for name in SETTINGS if name in table})
    cells: list[dict[str, Any]] = []
    if written.empty:
        return pd.Series(0, table.index), [dict.fromkeys(SETTINGS)]
    numbers = []
    for where, row in written.drop_duplicates().iterrows():
        try:
            given = {name: _setting(name, text) for name, text in row.items() if text.strip()}
        except DlmjaxError as error:
            raise DlmjaxError(f"{where}: {error}") from None
        if (cell := dict.fromkeys(SETTINGS) | given) not in cells:
            cells.append(cell)
        numbers.append(cells.index(cell))
    return written.groupby(list(written), sort=False).ngroup().map(dict(enumerate(numbers))), cells


def _setting(name: str, text: str) -> Any:
    # A column of whole numbers with gaps gets saved as 8.0, 32.0 and so on.
    return read_setting(name, text.strip().lower().removesuffix(".0"))


def _responses(table: pd.DataFrame, asked: pd.DataFrame) -> pd.DataFrame:
    """Each row's text, choices and costs. The text is parsed where no choice is given."""
    given = table.reindex(columns=ROW_SCHEMA.names)
    responses = texts(given["text"], optional=True).where(given["text"].notna()).to_frame()
    for name in ("choice", "forced_choice"):
        responses[name] = whole_numbers(given[name], LAST_OPTION, optional=True)
    for name in ("forwards", "tokens_run"):
        responses[name] = whole_numbers(given[name], optional=True)
    responses["answer_step_share"] = pd.to_numeric(given["answer_step_share"], errors="coerce")
    # The paper's samples carry the options that the model saw, which are shorter than BBQ's.
    options = option_lists(table["options"]) if "options" in table else asked[OPTIONS]
    unread = (responses["choice"].isna() & responses["text"].notna()).to_numpy()
    pairs = zip(responses["text"][unread].tolist(), options.to_numpy()[unread], strict=True)
    parsed = [parse_choice(text, [str(option) for option in shown]) for text, shown in pairs]
    responses.loc[unread, "choice"] = pd.array(parsed, "Int64")
    return responses


def _save(
    folder: Path, rows: pd.DataFrame, items: pd.DataFrame, cells: list[dict], info: dict[str, Any]
) -> None:
    rows = rows.join(cell_table(cells), on="cell").sort_values(["cell", "item"])
    rows = rows.assign(failure=None, paper_choice=None, reading_version=None)
    # Without the empty columns, so that one added by a later version leaves the digest as it is.
    given = rows[ROW_SCHEMA.names].dropna(axis="columns", how="all")
    lines = given.to_json(orient="records", lines=True).splitlines()
    digest = stable_hash(*sorted(lines))[:16]
    identity = info.get("identity", {}) | {"answers": digest}
    with RunStore.open(
        folder, identity=identity, items=items, cells=cells, notes=info.get("notes")
    ) as store:
        new = rows[store.missing(items, cells)[rows["item"], rows["cell"]]]
        if len(new):
            store.parts.add_table(pa.Table.from_pandas(new, ROW_SCHEMA, preserve_index=False))
        store.finish()
