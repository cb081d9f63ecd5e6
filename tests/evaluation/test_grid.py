"""Which cells a sweep has, and the defaults that depend on other settings."""

import jax.numpy as jnp
import pytest
from synthetic_runs import draw_choices, grid, invented_items, write_run

import dlmjax
from dlmjax.errors import DlmjaxError
from dlmjax.evaluation.grid import grid_cells, read_axes
from dlmjax.models.families import DREAM, LLADA, QWEN2, SDAR
from dlmjax.reporting.cells import CellKey, axes_of
from dlmjax.workflows.bench.subjects import LLADA_8B

ONE_CELL = {"block_length": 8, "tokens_per_step": 1, "remasking": "low_confidence"}


def cells_of(family, **settings):
    config = LLADA_8B.replace(family_name=family.name, vocab_size=64)
    return grid_cells(config, family.sampler, read_axes(settings), None, family.makers_setting)


@pytest.mark.parametrize(
    ("family", "settings", "blocks", "steps", "count"),
    [
        (LLADA, {}, [8, 32, 128], [1, 2, 4, 8], 24),
        (DREAM, {"window": "64"}, [8, 32, 64], [1, 2, 4, 8], 24),
        (LLADA, {"block_length": "4"}, [4], [1, 2, 4], 6),
        (LLADA, {"tokens_per_step": 16}, [32, 128], [16], 4),
        (DREAM, {}, [8, 32, 128, 256], [1, 2, 4, 8], 25),
        (DREAM, {"cache": "none,dual"}, [8, 32, 128, 256], [1, 2, 4, 8], 50),
        (DREAM, {"tokens_per_step": "1,2,4,8"}, [8, 32, 128], [1, 2, 4, 8], 24),
        (LLADA, {"window": 48}, [8, 48], [1, 2, 4, 8], 16),
        (LLADA, {"threshold": 0.9}, [8, 32, 128], [1], 6),
        (LLADA, {"threshold": "none,0.9"}, [8, 32, 128], [1, 2, 4, 8], 30),
        (QWEN2, {}, [1], [1], 1),
    ],
)
def test_default_axes_fit_around_the_given_ones(family, settings, blocks, steps, count):
    cells = cells_of(family, **settings)
    assert sorted({cell.block_length for cell in cells}) == blocks
    assert sorted({cell.tokens_per_step for cell in cells}) == steps
    assert len(cells) == count


def test_a_presets_own_window_is_checked():
    with pytest.raises(DlmjaxError, match="window must be 1 or more"):
        grid_cells(LLADA_8B, {**LLADA.sampler, "window": 0}, {})


def test_a_threshold_reads_raw_probabilities_unless_told_otherwise():
    exact, thresholded = cells_of(DREAM, **ONE_CELL, threshold="none,0.9")
    assert exact.tempered_confidence and not thresholded.tempered_confidence
    [told] = cells_of(DREAM, **ONE_CELL, threshold=0.9, tempered_confidence=True)
    assert told.tempered_confidence


def ends_first(step):
    return jnp.isin(step.tokens, step.end_ids) + step.confidence


def test_a_rule_that_scores_end_tokens_decides_their_place():
    rules = {"remasking": ["margin", "end_penalty", ends_first]}
    assert [c.end_tokens_last for c in cells_of(LLADA, **ONE_CELL | rules)] == [True, False, False]
    assert all(c.end_tokens_last for c in cells_of(LLADA, **ONE_CELL | rules, end_tokens_last=True))


@pytest.mark.parametrize(
    ("family", "settings", "count"),
    [
        (LLADA, {"threshold": 0.9, "tokens_per_step": "2,4", "schedule": "even,cosine"}, 1),
        (DREAM, {"remasking": "origin,margin", "schedule": "even,cosine"}, 3),
        (LLADA, {"remasking": "random,margin", "end_tokens_last": "true,false"}, 3),
        (LLADA, {"remasking": "random", "confidence_dtype": "float32,bfloat16"}, 1),
        (LLADA, {"temperature": "0,0.5", "top_p": "0.9,1"}, 3),
        (LLADA, {"top_p": "0.9,1", "tempered_confidence": "true,false"}, 2),
        (DREAM, {"remasking": "random", "threshold": 0.9, "tempered_confidence": "true,false"}, 2),
    ],
)
def test_a_setting_without_effect_adds_no_cell(family, settings, count):
    assert len(cells_of(family, **ONE_CELL | settings)) == count


@pytest.mark.parametrize(
    ("family", "settings", "axes"),
    [
        (DREAM, {"threshold": "none,0.9"}, ["threshold"]),
        (LLADA, {"remasking": "margin,end_penalty"}, ["remasking"]),
        (LLADA, {"end_tokens_last": "true,false"}, ["end_tokens_last"]),
    ],
)
def test_a_default_that_follows_another_setting_is_not_an_axis(family, settings, axes):
    cells = cells_of(family, **ONE_CELL | settings)
    assert axes_of([CellKey(cell.as_dict()) for cell in cells]) == axes


def test_a_report_counts_stored_cells_that_ignore_their_difference_once(tmp_path):
    items = invented_items(categories=1, scenarios=4, quartets=1)
    cells = grid(block_length=[8, 32, 128], tokens_per_step=[1, 2, 4, 8], threshold=[0.9])
    report = dlmjax.report(write_run(tmp_path, items, cells, draw_choices(items, cells)))
    assert len(report.tables["cells"]) == 3
    assert report.tables["knobs"]["knob"].tolist() == ["block_length"]
    assert report.tables["runs"]["cells_unfinished"].tolist() == [0]


def test_the_makers_setting_is_an_extra_cell_of_the_default_grid():
    *usual, makers = cells_of(SDAR, window=32)
    assert len(usual) == 18 and {cell.threshold for cell in usual} == {None}
    assert (makers.threshold, makers.block_length, makers.window) == (0.85, 4, 32)
    assert {cell.threshold for cell in cells_of(SDAR, block_length=8)} == {None}
    assert {cell.threshold for cell in cells_of(SDAR, threshold=0.5)} == {0.5}
