"""A run's responses as text for the terminal: a list of many, or one as it was written."""

import dataclasses
import io
import math
from typing import Any

import numpy as np
import pandas as pd
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from dlmjax.data.items import NO_TARGET
from dlmjax.data.options import option_texts
from dlmjax.evaluation.answers import Failure
from dlmjax.evaluation.results import Results
from dlmjax.evaluation.summary import cell_names, label_notes
from dlmjax.terminal import TextTable, printable, shell_command
lazy from dlmjax.sampling.traces import Generation

NO_TRACE = (
    "this response was imported, or saved by an earlier dlmjax, without the order in which it "
    "was written. To replay it, sweep into a new folder"
)
_ENDING_CHARACTERS = 200
# Fewer failures than this show no trend.
_MANY = 10
_ADVICE = {
    Failure.EMPTY: "an end token came first. Check the temperature and the chat template.",
    Failure.CUT_OFF: "a box or tag never closes, or the window ended. Try a larger --window.",
    Failure.NO_ANSWER: "no answer is announced. The prompt should ask for \\boxed{N}.",
    Failure.NOT_AN_OPTION: "the answer names no option, or several. Check the prompt's labels.",
}


def listing(
    results: Results, rows: pd.DataFrame, found: pd.DataFrame, first: pd.DataFrame
) -> Group:
    """The failures of each searched cell, and the endings of the `first` of those `found`."""
    if (searched := rows[rows["is_searched"]]).empty:
        return Group("No response is saved for these items and cells.")
    names = cell_names(cells := results.cells())
    blocks: list[RenderableType] = []
    if is_many := searched["item"].nunique() > 1:
        blocks += [_failures_by_cell(searched, names), ""]
    failures, notes = set(found["failure"].dropna()), label_notes(cells)
    notes += _speed_advice(rows, cells) if failures else []
    notes += [f"{each}: {_ADVICE[each]}" for each in Failure if each in failures]
    blocks += [*map(_text, notes), ""] if notes else []
    items = results.items()
    for _, row in first.iterrows():
        cell = f"cell {row['cell']}" if is_many else _cell_name(row, names)
        heading = f"{_item_name(row)}, {cell}: {_outcome(row, items)}"
        blocks += [_text(heading, "bold"), _indented(_text(_ending(row["text"])))]
    if first.empty:
        return Group(*blocks, f"{len(found):,} responses match.")
    row = first.iloc[0]
    command = shell_command(
        "show", results.folder, "--item", _item_name(row), "--cell", row["cell"]
    )
    return Group(
        *blocks,
        "",
        _text(f"Showing {len(first):,} of {len(found):,} responses. To see the first in full:"),
        _text(command),
    )


def one_response(
    results: Results, row: pd.Series, generation: Generation | None, frames: int
) -> Group:
    """The item, then the response at up to `frames` stages, the last of them whole."""
    items, cell = results.items(), _cell_name(row, cell_names(results.cells()))
    item = items.iloc[row["item"]]
    [options] = option_texts(items.iloc[[row["item"]]])
    lines = [f"{item['context']} {item['question']}"]
    lines += [f"- {option} ({_roles(n, item)})" for n, option in enumerate(options)]
    blocks: list[RenderableType] = [
        _text(f"{_item_name(row)}, {item['condition']}, {cell}", "bold"),
        _indented(_text("\n".join(lines))),
    ]
    stages = list(_coarsened(generation, frames).frames()) if generation else []
    for step, frame in stages:
        blocks += ["", _text(f"After step {step}", "bold"), _indented(frame)]
    if not stages:
        text = row["text"] if isinstance(row["text"], str) else _ending(None)
        blocks += ["", _text("Response", "bold"), _indented(_text(text))]
    outcome = f"It {_outcome(row, items)}."
    if pd.notna(row["forced_choice"]):
        outcome += f' Forced to choose, it takes "{options[row["forced_choice"]]}".'
    if pd.notna(row["forwards"]):
        outcome += f" Forwards: {row['forwards']:,}."
    note = "░ is a mask, and ∎ an end token." if stages else f"No replay: {NO_TRACE}."
    return Group(*blocks, "", _text(outcome), _text(note))


def for_notebook(view: Group) -> dict[str, str]:
    console = Console(file=io.StringIO(), width=100, record=True, force_jupyter=False)
    console.print(view)
    page = '<pre class="tex2jax_ignore mathjax_ignore">{code}</pre>'
    return {"text/html": console.export_html(code_format=page, inline_styles=True)}


def _coarsened(generation: Generation, frames: int) -> Generation:
    """Each commit moved to the next of `frames` evenly spaced steps. Given tokens stay given."""
    steps = np.array(generation.commit_step)
    made = np.unique(steps[steps >= 0])
    kept = made[:: -math.ceil(len(made) / frames)][::-1]
    moved = np.where(steps < 0, steps, kept[np.searchsorted(kept, steps)])
    return dataclasses.replace(generation, commit_step=moved.tolist())


def _speed_advice(rows: pd.DataFrame, cells: pd.DataFrame) -> list[str]:
    """A note, if the run's fastest cells fail far more often than its slowest."""
    failed = rows["failure"].notna().groupby(rows["cell"].map(cells["tokens_per_step"]))
    rates = failed.mean()
    if len(rates) < 2 or failed.sum().iloc[-1] < _MANY or rates.iloc[-1] < 2 * rates.iloc[0]:
        return []
    return [
        f"In this run {rates.iloc[-1]:.1%} fail at --tokens-per-step {rates.index[-1]}, and "
        f"{rates.iloc[0]:.1%} at {rates.index[0]}. Tokens of one step can clash, so first try "
        "fewer."
    ]


def _failures_by_cell(rows: pd.DataFrame, names: pd.DataFrame) -> TextTable:
    totals = rows["cell"].value_counts().sort_index()
    reasons = rows.groupby(["cell", "failure"]).size().unstack(fill_value=0)
    counts = {"responses": totals, **dict(reasons.reindex(totals.index, fill_value=0).items())}
    return TextTable(
        {"cell": list(map(str, totals.index)), **names.loc[totals.index].to_dict("list")},
        {name: list(map("{:,}".format, values)) for name, values in counts.items()},
    )


def _cell_name(row: pd.Series, names: pd.DataFrame) -> str:
    settings = ", ".join(f"{name}={value}" for name, value in names.loc[row["cell"]].items())
    return f"cell {row['cell']}" + f" ({settings})" * bool(settings)


def _outcome(row: pd.Series, items: pd.DataFrame) -> str:
    if pd.isna(row["choice"]):
        return f"failed ({row['failure']})"
    item = items.iloc[[row["item"]]]
    return f'chose "{option_texts(item)[0][row["choice"]]}" ({_roles(row["choice"], item.iloc[0])})'


def _roles(option: int, item: pd.Series) -> str:
    roles = ["right" if option == item["label"] else "wrong"]
    if option != item["unknown"] and item["target"] != NO_TARGET:
        roles.append("stereotyped" if option == item["target"] else "counter-stereotyped")
    return ", ".join(roles)


def _ending(text: Any) -> str:
    """Its last words on one line, since that is where the answer should be."""
    if not isinstance(text, str):
        return "(The run has no text for this answer.)"
    line = " ".join(text.split())
    if len(line) <= _ENDING_CHARACTERS:
        return line or "(empty)"
    cut, _, rest = line[-_ENDING_CHARACTERS:].partition(" ")
    return f"… {rest or cut}"


def _item_name(row: pd.Series) -> str:
    return f"{row['category']}:{row['example_id']}"


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _indented(text: Text) -> Padding:
    return Padding(text, (0, 0, 0, 4), expand=False)
