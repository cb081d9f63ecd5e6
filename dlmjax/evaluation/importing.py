"""Scoring answers that were made elsewhere, and turning them into a run."""

import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dlmjax.arguments import checked
from dlmjax.data.answer_layouts import flatten_answers, with_keys
from dlmjax.data.catalog import BENCHMARKS, benchmark_names
from dlmjax.data.columns import Columns, parse_columns, require_user_names, user_names_absent
from dlmjax.data.items import KEY, comparable_keys, positions
from dlmjax.data.options import OPTION_NAMES, option_counts
from dlmjax.data.sources import (
    SOURCE_NAMES,
    Data,
    as_source,
    is_named,
    load_items,
    read_source,
    table_to_items,
)
from dlmjax.data.tables import folded, read_chunks, refuse, refuse_repeats, require, texts
from dlmjax.errors import DlmjaxError, explaining
from dlmjax.evaluation.imported_responses import ResponseReader
from dlmjax.evaluation.readings import apply_reading_rule
from dlmjax.evaluation.results import NO_CELL, ROW_SCHEMA, Results, cell_table
from dlmjax.evaluation.run_folder import INFO_FILE
from dlmjax.evaluation.scores import score_answers
from dlmjax.evaluation.store import RunStore
from dlmjax.files import read_json
from dlmjax.sampling.sampler import SETTINGS, read_setting
from dlmjax.terminal import notice

# What a row may repeat of its item, which must then agree with it.
_ITEM_COLUMNS = ["context", "question", *OPTION_NAMES, "label"]
_COLUMNS = [*ROW_SCHEMA.names, *_ITEM_COLUMNS, "prompt", "custom_id", "sample_id", "choices"]
_RUN_CELL = "cell_in_run"
_ANSWER_NAMES = {name: [name] for name in [*_COLUMNS, "boxed", _RUN_CELL]} | {
    "text": ["text", "completion", "response"],
    "example_id": ["example_id", "instance_id"],
}
# Rows are saved and hashed this many at a time, so that their text is never copied whole.
_SLICE_ROWS = 4096
_PAPER_SAMPLES = "samples.jsonl"
_PAPER_SETTINGS = {
    "gen_length": "window",
    "alg": "remasking",
    "alg_temp": "order_temperature",
    "confidence_eos_eot_inf": "end_tokens_last",
}
_PAPER_RULES = {"entropy": "low_entropy", "maskgit_plus": "low_confidence", "topk_margin": "margin"}


@checked
def score(
    answers: Data,
    data: Data | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    labels: str | Sequence[str | int] | None = None,
    as_published: bool = False,
    columns: Columns = None,
) -> pd.DataFrame:
    """Score answers made elsewhere, or a run.

    Args:
        answers: A table of answers, a run folder, or a folder of the paper's results.
        data: The items: by default a run's own, and otherwise BBQ.
        out: Also save the answers as a run folder.
        labels: What the prompt called the options, such as "1,2,3".
        as_published: Score by the paper's reading of the responses.
        columns: The answers' or the data's own names for our columns, as {"text": "output"}.

    Returns:
        A row of scores for each cell and category.

    Example:
        >>> answers = dlmjax.load_items("demo")[["category", "example_id"]].assign(choice=0)
        >>> scores = dlmjax.score(answers, "demo")
    """
    renamed = parse_columns(columns, {*_ANSWER_NAMES, *SOURCE_NAMES})
    source = as_source(answers)
    info: dict[str, Any] = {}
    cells: list[dict[str, Any]] = []
    if isinstance(source, Path) and (source / INFO_FILE).exists():
        if labels is not None:
            raise DlmjaxError(f"{source} is a run, whose labels are known: leave out --labels")
        as_published = as_published or Results(source).as_published
        if data is None and out is None:
            return Results(source, as_published).scores()
        run = Results(source, as_published=False)
        info, data = run.info, run.items() if data is None else data
        source = run.generations([*ROW_SCHEMA.names, "item", "cell"])
        source = source.join(run.items().filter(_ITEM_COLUMNS), on="item")
        source, cells = source.rename(columns={"cell": _RUN_CELL}), run.stored_cells
    chunks = _answer_chunks(source, renamed)
    first = next(chunks)
    items = _load_answered("bbq" if data is None else data, renamed, first)
    reader = ResponseReader(labels, option_counts(items).max())
    rows = _read_rows(itertools.chain([first], chunks), items, cells, reader, out is not None)
    rows["item"], answered = pd.factorize(rows["item"], sort=True)
    items = items.iloc[answered].reset_index(drop=True)
    if out is not None:
        _save(Path(out), rows, items, cells, info)
    return score_answers(apply_reading_rule(rows, as_published), items, cell_table(cells))


def _load_answered(data: Data, columns: Mapping[str, str], answers: pd.DataFrame) -> pd.DataFrame:
    """The items. Each of the user's column names must be in the answers or in a file of items."""
    absent = user_names_absent(answers, columns)
    of_items = {
        ours: columns[ours] for ours in columns if ours in SOURCE_NAMES and not is_named(data)
    }
    require_user_names(answers, {ours: absent[ours] for ours in absent if ours not in of_items})
    if of_items:
        table, path = read_source(data, SOURCE_NAMES, of_items)
        require_user_names(table, absent)
    items = table_to_items(table, path) if of_items else load_items(data)
    shuffled = [name for name, each in BENCHMARKS.items() if each.shuffles_options]
    has_order = {"ans0", "options", "choices", "prompt"} & set(answers)
    if not has_order and benchmark_names(items).isin(shuffled).any():
        notice(
            "dlmjax shuffles this benchmark's options, and positions and labels are read in that "
            "order. If the model saw another, add the columns ans0, ans1 and so on."
        )
    return items


def _answer_chunks(
    source: Path | pd.DataFrame, columns: Mapping[str, str]
) -> Iterator[pd.DataFrame]:
    sources = [source]
    if isinstance(source, Path) and source.is_dir():
        sources = sorted(source.rglob(_PAPER_SAMPLES))
    if not sources:
        raise DlmjaxError(f"{source} holds neither a run nor any {_PAPER_SAMPLES}")
    for each in sources:
        settings = dict(_paper_settings(each)) if isinstance(each, Path) else {}
        for chunk in read_chunks(each, _ANSWER_NAMES, columns, flatten_answers):
            yield chunk.assign(**settings)


def _read_rows(
    chunks: Iterable[pd.DataFrame],
    items: pd.DataFrame,
    cells: list[dict[str, Any]],
    reader: ResponseReader,
    keep_text: bool,
) -> pd.DataFrame:
    """A row per answer, with its positions among `items` and `cells`, to which it adds."""
    parts: list[pd.DataFrame] = []
    for table in map(with_keys, chunks):
        require(table, *KEY)
        if not parts and "text" not in table and "choice" not in table:
            require(table, "text or choice")
        rows = _match_items(table, items).assign(cell=_cell_positions(table, cells))
        responses = reader.read(table, items.iloc[rows["item"]])
        text = responses.pop("text")
        if keep_text:
            # As bytes: Arrow copies a whole column to pick some rows, and `str` may be 4× as large.
            responses["text"] = text.astype(object).map(str.encode, na_action="ignore")
        parts.append(rows.join(responses))
    reader.refuse_counting_from_one()
    rows = pd.concat(parts)
    rows.attrs = {}
    refuse_repeats(rows[["item", "cell"]], "same item and sampler settings as")
    return rows.reset_index(drop=True)


def _paper_settings(samples: Path) -> Iterator[tuple[str, Any]]:
    """The sampler that the paper's code records beside its samples, in our names."""
    metrics = samples.with_name("metrics.json")
    if samples.name != _PAPER_SAMPLES or not metrics.is_file():
        return
    sampler = read_json(metrics).get("sampler")
    for name, value in sampler.items() if isinstance(sampler, dict) else ():
        if (ours := _PAPER_SETTINGS.get(name, name)) in SETTINGS:
            yield ours, _PAPER_RULES.get(str(value), str(value))


def _match_items(table: pd.DataFrame, items: pd.DataFrame) -> pd.DataFrame:
    """Each row's key, and its position among `items`."""
    rows, names = comparable_keys(table), items["category"].drop_duplicates()
    rows["category"] = rows["category"].map(dict(zip(folded(names), names, strict=True)))
    refuse(rows["category"].isna(), "the data has no category", table["category"])
    found = pd.Series(positions(rows, items), rows.index)
    refuse(found < 0, "the data has no item in this category with example_id", rows["example_id"])
    return rows.assign(item=found)


def _cell_positions(table: pd.DataFrame, cells: list[dict[str, Any]]) -> pd.Series:
    """Each row's position in `cells`, to which those that are new are added."""
    if cells and _RUN_CELL in table:
        return table[_RUN_CELL].astype(int)
    named = [name for name in SETTINGS if name in table] or list(SETTINGS)[:1]
    written = table.reindex(columns=named).apply(texts, optional=True)
    numbers = []
    for where, row in written.drop_duplicates().iterrows():
        with explaining(where, DlmjaxError):
            given = {name: _setting(name, text) for name, text in row.items() if text.strip()}
        if (cell := NO_CELL | given) not in cells:
            cells.append(cell)
        numbers.append(cells.index(cell))
    return written.groupby(list(written), sort=False).ngroup().map(dict(enumerate(numbers)))


def _setting(name: str, text: str) -> Any:
    # A column of whole numbers with gaps gets saved as 8.0, 32.0 and so on.
    return read_setting(name, text.strip().lower().removesuffix(".0"))


def _save(
    folder: Path, rows: pd.DataFrame, items: pd.DataFrame, cells: list[dict], info: dict[str, Any]
) -> None:
    settings = cell_table(cells)
    identity = info.get("identity", {}) | {"answers": _digest(rows, settings)}
    with RunStore.open(
        folder, identity=identity, items=items, cells=cells, notes=info.get("notes")
    ) as store:
        new = np.flatnonzero(store.missing(items, cells)[rows["item"], rows["cell"]])
        for part in _slices(rows, settings, new):
            store.parts.add_table(pa.Table.from_pandas(part, Results.SCHEMA, preserve_index=False))
        store.finish()


def _slices(rows: pd.DataFrame, settings: pd.DataFrame, at: np.ndarray) -> Iterator[pd.DataFrame]:
    for start in range(0, len(at), _SLICE_ROWS):
        part = rows.iloc[at[start : start + _SLICE_ROWS]].join(settings, on="cell")
        if "text" in part:
            part["text"] = part["text"].map(bytes.decode, na_action="ignore").astype("string")
        yield part


def _digest(rows: pd.DataFrame, settings: pd.DataFrame) -> str:
    """A hash of the rows as sorted JSON lines. It must stay the same across releases.

    It leaves out empty columns, and holds the paper's reading, since that never changes.
    """
    rows = rows.drop(columns=["choice", "failure", "reading_version"])
    rows = rows.rename(columns={"paper_choice": "choice"})
    filled = {*rows.columns[rows.notna().any()], *settings.columns[settings.notna().any()]}
    filled -= {name for name, unset in NO_CELL.items() if set(settings[name].dropna()) == {unset}}
    columns = [name for name in [*ROW_SCHEMA.names, "layout"] if name in filled]

    def lines(table: pd.DataFrame, at: np.ndarray) -> Iterator[list[str]]:
        for part in _slices(table, settings, at):
            written = part[[name for name in columns if name in part]]
            yield written.to_json(orient="records", lines=True).splitlines()

    def ranks(column: str, **others: Any) -> np.ndarray:
        """Each row's place when the lines are sorted, if they differed only in `column`."""
        _, first, inverse = np.unique(rows[column], return_index=True, return_inverse=True)
        parts = lines(rows[[*KEY, "cell"]].assign(**others), first)
        return np.argsort(np.argsort([f"{line[:-1]}," for part in parts for line in part]))[inverse]

    # Key and settings are a unique prefix of each line, so sorting them sorts the lines.
    order = np.lexsort([ranks("cell", **rows[KEY].iloc[0]), ranks("item", cell=0)])
    digest = hashlib.sha256()
    for number, part in enumerate(lines(rows, order)):
        digest.update(("\n" * (number > 0) + "\n".join(part)).encode())
    return digest.hexdigest()[:16]
