"""How the models rank in each cell, and where two of them swap places."""

import functools
import itertools
from typing import Any

import numpy as np
import pandas as pd

from dlmjax.evaluation.prompt_axes import TEXT_AXES
from dlmjax.evaluation.statistics.comparison import significant_order
from dlmjax.models.families import FAMILIES
from dlmjax.reporting import drawing
from dlmjax.reporting import section as s
from dlmjax.reporting.analysis import Analysis, Arm
from dlmjax.reporting.cells import line_up

_CAUSAL = [name for name, family in FAMILIES.items() if not family.is_diffusion]
_ABOUT = (
    "Rank 1 is the model whose bias is nearest to zero. Two models flip if each is significantly "
    "less biased than the other in some cell, after correcting for the number of cells and of "
    "pairs. A model that has no sampler knobs stands in every cell with its prompt."
)
_FLIP_COLUMNS = ["first", "second", "cells", "first_lower", "second_lower", "flip", "flip_alone"]


def build(analysis: Analysis) -> s.Section | None:
    if len(analysis.arms) < 2:
        return None
    places = _places(analysis.arms)
    ranks = pd.DataFrame(
        [
            {"cell": label, "model": arm.name, "bias": arm.bias.value[index]}
            for arm in analysis.arms
            for label, index in places[arm].items()
        ],
        columns=["cell", "model", "bias"],
    )
    ranks = ranks[ranks.duplicated("cell", keep=False)].reset_index(drop=True)
    if ranks.empty:
        return s.Section("Model ranks", _ABOUT, findings=["The models share no usable cell."])
    ranks["rank"] = ranks["bias"].abs().round(12).groupby(ranks["cell"]).rank("min").astype(int)
    pairs, deciding = _compare(places)
    ranks["in_flip"] = [
        pair in deciding for pair in zip(ranks["cell"], ranks["model"], strict=True)
    ]

    flips = pairs[pairs["flip"]]
    findings = [
        f"{row.first} and {row.second} swap ranks: the first is significantly less biased in "
        f"{s.counted(row.first_lower, 'cell')} and the second in {row.second_lower}."
        for row in flips.itertuples()
    ]
    overall = f"{len(flips)} of {len(pairs)} pairs of models significantly swap ranks across cells."
    if not findings and pairs["cells"].max() > 1:
        findings = ["No two models are shown to swap ranks across cells."]
    if weaker := (pairs["flip_alone"] & ~pairs["flip"]).sum():
        findings.append(
            f"Corrected for the cells alone, {s.counted(weaker, 'more pair')} would flip."
        )
    caption = "The models' ranks in each cell; a darker tile is further from zero bias."
    caption += " Framed tiles make up a significant flip." if len(flips) else ""
    figure = s.Plot("ranks", caption, functools.partial(_draw, ranks))
    tables = _tables(pairs, ranks)
    summary = s.briefly(findings, overall) if len(flips) else []
    return s.Section("Model ranks", _ABOUT, summary, findings, [figure], tables)


def _places(arms: list[Arm]) -> dict[Arm, dict[str, int]]:
    """For each arm, which of its usable cells stands under each common label."""
    lined_up = line_up([arm.cells for arm in arms], arms[0].analysis.rule_names)
    labels = dict(zip(arms, lined_up, strict=True))
    everywhere = [arm for arm in arms if _has_no_knobs(arm)]
    others = [arm for arm in arms if arm not in everywhere]
    common = {
        label: cell for arm in others for label, cell in zip(labels[arm], arm.cells, strict=True)
    }
    varied = [axis for axis in TEXT_AXES if any(axis in arm.axes for arm in arms)]

    def labels_of(arm: Arm, index: int) -> list[str]:
        if arm in others or not common:
            return [labels[arm][index]]
        own = arm.cells[index]
        # Imported answers do not say what their prompt was.
        prompts = varied if own["prompt"] else []
        return [label for label, cell in common.items() if all(cell[a] == own[a] for a in prompts)]

    return {
        arm: {label: index for index in arm.usable for label in labels_of(arm, index)}
        for arm in arms
    }


def _has_no_knobs(arm: Arm) -> bool:
    imported = all(arm.cells[0][knob] is None for knob in ("block_length", "remasking"))
    return len({cell.sampler for cell in arm.cells}) == 1 and (
        imported or arm.first.notes.get("family") in _CAUSAL
    )


def _compare(places: dict[Arm, dict[str, int]]) -> tuple[pd.DataFrame, set[tuple[str, str]]]:
    """A record per pair of arms, and the cells and models that make up the flips."""
    pairs = [
        (first, second, shared)
        for first, second in itertools.combinations(places, 2)
        if (shared := [label for label in places[first] if label in places[second]])
    ]
    records, deciding = [], set()
    for first, second, shared in pairs:
        biases = [arm.bias.take([places[arm][n] for n in shared]) for arm in (first, second)]
        order = significant_order(biases[0], biases[1], len(pairs))
        lower, higher = int((order < 0).sum()), int((order > 0).sum())
        alone = significant_order(biases[0], biases[1])
        flips = [each.min() < 0 < each.max() for each in (order, alone)]
        records.append((first.name, second.name, len(shared), lower, higher, *flips))
        if lower and higher:
            deciding |= {
                (shared[n], arm.name) for n in order.nonzero()[0] for arm in (first, second)
            }
    return pd.DataFrame(records, columns=_FLIP_COLUMNS), deciding


def _tables(pairs: pd.DataFrame, ranks: pd.DataFrame) -> list[s.Table]:
    pairs = pairs.sort_values(
        ["flip", "flip_alone"], ascending=False, kind="stable", ignore_index=True
    )
    of_pairs: s.Shown = {
        "first": s.text,
        "second": s.text,
        "cells": s.whole,
        "first_lower": ("First less biased", s.whole),
        "second_lower": ("Second less biased", s.whole),
        "flip": s.yes,
        "flip_alone": ("Flip, were it the only pair", s.yes),
    }
    of_ranks = {"cell": s.text, "model": s.text, "bias": s.signed, "rank": s.whole}
    of_ranks["in_flip"] = s.yes
    caption = "For each pair, the cells in which either model is significantly less biased."
    return [
        s.Table("rank_flips", caption, pairs, of_pairs),
        s.Table("ranks", "Each model's rank in each cell.", ranks, of_ranks),
    ]


def _draw(ranks: pd.DataFrame, figure: Any) -> None:
    (ys, cells), (xs, models) = pd.factorize(ranks["cell"]), pd.factorize(ranks["model"])
    size = np.full((len(cells), len(models)), np.nan)
    labels = np.full(size.shape, "", object)
    size[ys, xs] = ranks["bias"].abs()
    roomy = len(models) <= (2 if drawing.is_narrow(figure) else 5)
    biases = "  (" + ranks["bias"].map(s.signed) + ")"
    labels[ys, xs] = ranks["rank"].astype(str) + (biases if roomy else "")
    if not drawing.is_narrow(figure):
        figure.set_figwidth(max(drawing.WIDTH, 3 + 0.21 * len(models)))
    figure.set_figheight((1.3 if roomy else 2.6) + 0.23 * len(cells))
    axes, most = figure.subplots(), max(np.nanmax(size), 0.05)
    mesh = drawing.heat_map(axes, size, labels, 6.5, cmap="Blues", vmin=0, vmax=most)
    figure.colorbar(mesh, location="bottom", label="|bias|", aspect=30, fraction=0.04, pad=0.02)
    for x, y in zip(xs[ranks["in_flip"]], ys[ranks["in_flip"]], strict=True):
        drawing.outline(axes, x, y)
    drawing.label_rows(axes, list(cells), width=48)
    room = (int(8 * figure.get_figwidth()) // len(models), 4) if roomy else (36, 1)
    names = [drawing.wrapped(model, *room) for model in models]
    axes.set_xticks(range(len(models)), names, rotation=0 if roomy else 90)
    axes.tick_params(labeltop=True, labelbottom=False)
