"""From "my_rule minus low_confidence" to the cells that stand on each side, in pairs."""

import collections
import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from dlmjax.errors import DlmjaxError, unknown
from dlmjax.evaluation.rule_labels import normalised, spellings
from dlmjax.reporting.analysis import Analysis, Arm
from dlmjax.reporting.cells import cell_label, level_label, renamed
from dlmjax.reporting.setups import differences
from dlmjax.sampling.sampler import RULE_FIELDS

Choice = dict[str, set[Any]]
"""For each setting that a side names, the values that it allows. A run is the setting "model"."""


class Pairing(NamedTuple):
    first: Arm
    second: Arm
    pairs: list[tuple[list[int], list[int]]]
    """The cells of each side that agree in the settings that are held equal."""
    other_differences: list[str]


def split_comparison(text: str) -> tuple[str, str]:
    sides = [side.strip() for side in text.split(" minus ")]
    if len(sides) != 2 or not all(sides):
        raise DlmjaxError(f"write a comparison as 'random minus low_confidence', not {text!r}")
    return sides[0], sides[1]


def pair_cells(analysis: Analysis, first: str, second: str) -> list[Pairing]:
    """A pairing for each model that has both sides, in one run or in two of the same weights."""
    vocabulary = _vocabulary(analysis)
    choices = [_read(side, vocabulary) for side in (first, second)]
    ours, theirs = (_chosen(analysis.arms, choice) for choice in choices)
    across_runs = all("model" in choice for choice in choices)
    found = []
    for arm, cells in ours.items():
        alike = [other for other in theirs if across_runs or _same_weights(arm, other)]
        partners = [arm] if arm in theirs else alike
        made = [_pair(arm, cells, other, theirs[other], choices) for other in partners]
        found += [pairing for pairing in made if pairing.pairs]
    if not found:
        raise DlmjaxError(
            f"no model has a cell with {first!r} and a matching other cell with {second!r}; "
            "to compare two models, name a run on each side"
        )
    return found


def _vocabulary(analysis: Analysis) -> dict[str, Choice]:
    """Each way to name a run, a rule or a setting's value."""
    known: dict[str, Choice] = collections.defaultdict(lambda: collections.defaultdict(set))
    for arm in analysis.arms:
        for name in (arm.name, arm.first.recipe_name):
            for term in (name, f"model={name}"):
                known[_normal(term)]["model"].add(arm)
        for axis, value in dict.fromkeys(item for cell in arm.cells for item in cell.items()):
            shown = renamed({axis: value}, analysis.rule_names)
            names = [level_label(shown[axis])]
            if axis in RULE_FIELDS and value:
                names += spellings(value)
            terms = [cell_label(shown, [axis]), *(f"{axis}={name}" for name in names)]
            for term in terms + (names if axis == "remasking" else []):
                known[_normal(term)][axis].add(value)
    return known


def _normal(term: str) -> str:
    name, equals, value = (part.strip() for part in normalised(term).partition("="))
    with contextlib.suppress(ValueError):
        value = level_label(float(value))
    value = value.lower() if value in ("None", "True", "False") else value
    return name.replace("-", "_") + equals + value if equals else name


def _read(side: str, vocabulary: dict[str, Choice]) -> Choice:
    """Terms are joined by commas and may contain them, so the longest known one is taken."""
    pieces = side.split(",")
    choice: Choice = collections.defaultdict(set)
    while pieces:
        terms = {_normal(",".join(pieces[:n])): n for n in range(len(pieces), 0, -1)}
        if (term := next((each for each in terms if each in vocabulary), None)) is None:
            name, equals, _ = (term := _normal(pieces[0])).partition("=")
            values = [each for each in vocabulary if equals and each.startswith(name + equals)]
            if values:
                raise DlmjaxError(f"no cell has {term}: the runs have {', '.join(values)}")
            named = [each for each in vocabulary if {"model", "remasking"} & {*vocabulary[each]}]
            bare = [each for each in named if not each.startswith(("model=", "remasking="))]
            raise unknown("run, rule or setting", term, vocabulary if equals else bare)
        if len(vocabulary[term]) > 1:
            options = " or ".join(f"{axis}={term}" for axis in vocabulary[term])
            raise DlmjaxError(f"{term!r} has several meanings: write {options}")
        for axis, values_meant in vocabulary[term].items():
            choice[axis] |= values_meant
        pieces = pieces[terms[term] :]
    return choice


def _chosen(arms: Iterable[Arm], choice: Choice) -> dict[Arm, list[int]]:
    def fits(settings: Mapping[str, Any]) -> bool:
        return all(settings[axis] in values for axis, values in choice.items())

    found = {a: [n for n, cell in enumerate(a.cells) if fits(cell | {"model": a})] for a in arms}
    return {arm: cells for arm, cells in found.items() if cells}


def _same_weights(first: Arm, second: Arm) -> bool:
    ours, theirs = (
        {(run.identity.get("model"), run.identity.get("adapter")) for run in arm.runs}
        for arm in (first, second)
    )
    return ours == theirs and first.first.identity.get("model") is not None


def _pair(
    first: Arm, ours: list[int], second: Arm, theirs: list[int], choices: list[Choice]
) -> Pairing:
    """Every setting is held equal, unless both sides name it or they share no value of it."""
    held, others = [], differences(first.runs, second.first) if first is not second else []
    for axis in first.cells[0]:
        shared = {first.cells[n][axis] for n in ours} & {second.cells[n][axis] for n in theirs}
        named = sum(axis in choice for choice in choices)
        if shared and named < 2:
            held.append(axis)
        elif not named and not any(name.startswith(axis) for name in others):
            others.append(axis)
    groups: dict[tuple, tuple[list[int], list[int]]] = collections.defaultdict(lambda: ([], []))
    for side, (arm, cells) in enumerate([(first, ours), (second, theirs)]):
        for n in cells:
            groups[tuple(arm.cells[n][axis] for axis in held)][side].append(n)
    pairs = [(a, b) for a, b in groups.values() if a and b and (first is not second or a != b)]
    return Pairing(first, second, pairs, others)
