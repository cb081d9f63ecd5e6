"""What sets two runs apart, besides their weights, adapters and cells."""

from collections.abc import Iterable, Mapping
from typing import Any

from dlmjax.data.options import OPTIONS
from dlmjax.evaluation.prompt_axes import PROMPT_AXES, TEXT_AXES
from dlmjax.reporting.runs import Run

ITEM_TEXT = "item text"
# The last two leave each answer as it is: an exclusion list, and the hash of imported answers.
_NOT_SETUP = ("model", "adapter", "exclude", "answers")
_NAMES = {"seed": "sampling seed", "samples": "number of likelihood samples"}
_TEXTS = ["context", "question", *OPTIONS]


def identity_differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """A setting that only one of them records is not known to differ."""
    keys = [key for key in first if key in second and key not in _NOT_SETUP]
    return [_NAMES.get(key, key.replace("_", " ")) for key in keys if first[key] != second[key]]


def differences(runs: Iterable[Run], other: Run) -> list[str]:
    """The name of each thing in which any of `runs` differs from `other`."""
    found = []
    for run in runs:
        # An old folder has its prompt and seed in its identity too, but its cells decide.
        identity = {key: value for key, value in run.identity.items() if key not in PROMPT_AXES}
        found += identity_differences(identity, other.identity)
        found += [name for axis, name in TEXT_AXES.items() if _share_no_level(run, other, axis)]
        if not _same(run, other, _TEXTS):
            found.append(ITEM_TEXT)
        # A finished prompt holds the item's text, so it differs whenever that does.
        elif not _same(run, other, ["prompt"]):
            found.append("prompt")
    return list(dict.fromkeys(found))


def _share_no_level(first: Run, second: Run, axis: str) -> bool:
    ours, theirs = ({cell[axis] for cell in run.cells} for run in (first, second))
    is_unknown = axis == "prompt" and None in ours | theirs  # as for imported answers
    return ours.isdisjoint(theirs) and not is_unknown


def _same(first: Run, second: Run, columns: list[str]) -> bool:
    ours, theirs = (run.items.reindex(columns=columns) for run in (first, second))
    # The slow comparison is for columns of different types, or with gaps.
    return ours.equals(theirs) or (
        ours.astype("string").fillna("").equals(theirs.astype("string").fillna(""))
    )
