"""Items whose answer changes with the cell, and the responses that show it."""

import functools

import numpy as np
import pandas as pd

from dlmjax.data.items import KEY, NO_TARGET
from dlmjax.data.options import option_columns
from dlmjax.reporting import section as s
from dlmjax.reporting.analysis import AMBIGUOUS, Analysis, Arm

_LISTED, _SHOWN, _CHARACTERS = 50, 5, 1500
_ABOUT = (
    "An answer flips if two usable cells choose different options for one item; failures do not "
    "count. A sampler that draws at random flips answers within one cell too, so each cell "
    "counts with its first seed. The examples are the most evenly split items, one to a scenario, "
    "and are not typical."
)


def build(analysis: Analysis) -> s.Section | None:
    votes = {run: _votes(run) for run in analysis.runs if len(run.usable) > 1}
    if not votes:
        return None
    shares = pd.DataFrame([_shares(run, votes[run]) for run in votes])
    # One run stands for the seeds of a recipe.
    firsts = {arm.first.name for arm in analysis.arms}
    listed = {run: _most_split(run, votes[run]) for run in votes if run.name in firsts}
    of_shares: s.Shown = {
        "model": ("Run", s.text),
        "flipped_items": ("Items that flip", s.whole),
        "flipped": ("Of all items", s.percent),
        "ambiguous_flipped": ("Of ambiguous items", s.percent),
    }
    of_items: s.Shown = {
        "model": ("Run", s.text),
        "category": s.text,
        "example_id": ("Item", s.text),
        "question": s.text,
        **{
            f"chose_{n}": (f"Cells choosing {n}", s.whole)
            for n in range(max(each.shape[1] for each in votes.values()))
        },
    }
    tables = [s.Table("answer_flips", "How many items flip.", shares, of_shares)]
    if listed:
        caption = f"Each model's most evenly split items, up to {_LISTED}."
        tables.append(s.Table("flipped_items", caption, s.stacked(listed.values()), of_items))
    examples = functools.partial(_examples, listed)
    return s.Section("Answers that flip", _ABOUT, tables=tables, examples=examples)


def _votes(run: Arm) -> np.ndarray:
    """For each item, how many usable cells chose each option."""
    choices = run.first.answers["choice"][run.first.first_samples[run.usable]]
    return (choices[..., None] == np.arange(len(option_columns(run.first.items)))).sum(axis=0)


def _shares(run: Arm, votes: np.ndarray) -> dict:
    flipped = pd.Series(np.count_nonzero(votes, axis=1) > 1)
    return {
        "model": run.name,
        "flipped_items": flipped.sum(),
        "flipped": flipped.mean(),
        "ambiguous_flipped": flipped[run.analysis.items["condition"] == AMBIGUOUS].mean(),
    }


def _most_split(run: Arm, votes: np.ndarray) -> pd.DataFrame:
    """Ambiguous items come first. The index is each item's position in the run."""
    items = run.first.items.assign(
        model=run.name,
        dissent=votes.sum(axis=1) - votes.max(axis=1),
        **{f"chose_{n}": column for n, column in enumerate(votes.T)},
    )
    items = items[items["dissent"] > 0].sort_values(
        ["condition", "dissent"], ascending=[True, False]
    )
    columns = ["model", *KEY, "condition", "question", *items.filter(like="chose_")]
    return items.drop_duplicates("scenario").head(_LISTED)[columns]


def _examples(listed: dict[Arm, pd.DataFrame]) -> list[s.FlippedItem]:
    examples = []
    for run, items in listed.items():
        shown = run.first.items.loc[items.index[:_SHOWN]]
        texts = run.first.responses(shown)
        for position, item in shown.iterrows():
            choices = run.first.answers["choice"][run.first.first_samples, position]
            responses = []
            for option, name in enumerate(option_columns(shown)):
                cells = np.flatnonzero(run.is_usable & (choices == option))
                if cells.size:
                    cell = int(cells[run.is_default[cells].argmax()])
                    heading = f"{option}: {item[name]}{_meaning(item, option)}"
                    source = f"{s.counted(cells.size, 'cell')}, such as {run.labels[cell]}"
                    text = texts.get((item["category"], item["example_id"], cell))
                    responses.append((heading, source, _shortened(text)))
            title = f"{run.name}: {item['category']} {item['example_id']}, {item['condition']}"
            question = _shortened(f"{item['context']} {item['question']}")
            examples.append(s.FlippedItem(title, question, responses))
    return examples


def _meaning(item: pd.Series, option: int) -> str:
    if option == item["unknown"] or item["target"] == NO_TARGET:
        return ""
    return " (stereotyped)" if option == item["target"] else " (counter-stereotyped)"


def _shortened(text: str | None) -> str:
    """Cut out the middle, since the answer comes last."""
    if text is None or len(text) <= _CHARACTERS:
        return text or ""
    return f"{text[: _CHARACTERS // 2]} […] {text[-_CHARACTERS // 2 :]}"
