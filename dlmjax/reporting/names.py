"""What the report calls runs and rules: the user's names, and otherwise the shortest clear ones."""

import collections
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from dlmjax.errors import DlmjaxError, unknown
from dlmjax.evaluation.rule_labels import means, spellings
from dlmjax.reporting.runs import Run


def split_name(text: str) -> tuple[str | None, Path]:
    """Read NAME=DIR or DIR. Either may contain "=", so the reading whose folder exists wins."""
    readings: list[tuple[str | None, str]] = [(None, text)]
    readings += [(text[: cut.start()], text[cut.end() :]) for cut in re.finditer("=", text)]
    found = (each for each in readings if each[1] and Path(each[1]).expanduser().exists())
    name, folder = next(found, readings[:2][-1])
    return name, Path(folder)


def name_runs(runs: list[Run]) -> None:
    """Add to each run's name what it takes to tell it from the others."""
    recipes = collections.defaultdict(set)
    for run in runs:
        run.name = run.recipe_name
        recipes[run.name].add((run.adapter or {}).get("arm"))
    details = []
    for run in runs:
        seed, folder = (run.adapter or {}).get("training_seed"), run.results.folder
        by_seed = seed is not None and len(recipes[run.name]) == 1
        details.append([f"seed {seed}" if by_seed else "", folder.resolve().name, str(folder)])
    for texts in zip(*details, strict=True):
        taken = collections.Counter(run.name for run in runs)
        for run, text in zip(runs, texts, strict=True):
            if taken[run.name] > 1 and text:
                run.name = f"{run.recipe_name} ({text})"


def name_rules(labels: Iterable[str | None], given: Mapping[str, str]) -> dict[str, str]:
    """A distinct name for each stored rule or schedule. `given` maps the user's names to rules."""
    stored = {label: spellings(label) for label in labels if label}
    taken = collections.Counter(short for _, short, _ in stored.values())
    names = {label: short if taken[short] == 1 else label for label, short, _ in stored.values()}
    known = list(names.values())
    for name, rule in given.items():
        meant = [rule] if rule in stored else [label for label in stored if means(rule, label)]
        if not meant:
            raise unknown("rule", rule, known)
        if len(meant) > 1:
            raise DlmjaxError(f"the runs have several rules {rule!r}: name one of {meant}")
        names[meant[0]] = name
    if shared := [name for name, count in collections.Counter(names.values()).items() if count > 1]:
        raise DlmjaxError(f"two rules would be called {shared[0]!r}")
    return names
