import numpy as np
import pandas as pd
import pytest
from synthetic_runs import LLADA_RULES, draw_choices, grid, invented_items, write_run

import dlmjax

ITEMS = invented_items(quartets=20)
CELLS = grid(remasking=LLADA_RULES, tokens_per_step=[1, 4])
SHARE = np.random.default_rng(5).choice([0, 0.3, 0.5, 1], (len(CELLS), len(ITEMS)))
SCENARIO = pd.factorize(ITEMS["scenario"])[0]


def reported(folder, choices, **columns):
    return dlmjax.report(write_run(folder, ITEMS, CELLS, choices, **columns))


@pytest.mark.parametrize(("planted", "verdict"), [(0.3, "are more"), (0, "are not clearly")])
def test_early_answers_are_set_against_late_ones(tmp_path, planted, verdict):
    choices = draw_choices(ITEMS, CELLS, bias=0.1 + planted * (SHARE < 0.5))
    made = reported(tmp_path, choices, answer_step_share=SHARE)
    [record] = made.as_dict()["answer_order"]
    early = choices[(SHARE < 0.5) & (ITEMS["condition"] == "ambiguous").to_numpy()]
    assert record["early_answers"] == len(early)
    assert record["early_bias"] == pytest.approx(np.mean(early == 0) - np.mean(early == 1))
    assert record["difference_ci_low"] < planted < record["difference_ci_high"]
    [section] = [each for each in made.sections if "reasoning" in each.title]
    assert verdict in section.findings[0]
    assert "association" in section.about


def test_an_effect_that_varies_by_scenario_widens_the_interval(tmp_path):
    widths = []
    for name, effect in [("even", 0), ("uneven", np.where(SCENARIO % 2, 0.8, -0.8))]:
        choices = draw_choices(ITEMS, CELLS, bias=effect * (SHARE < 0.5), named=0.8)
        table = reported(tmp_path / name, choices, answer_step_share=SHARE).tables["answer_order"]
        widths.append(table["difference_ci_high"][0] - table["difference_ci_low"][0])
    assert widths[1] > 3 * widths[0]


@pytest.mark.parametrize("share", [None, 1.0, np.where(SCENARIO == 0, SHARE, 1)])
def test_the_section_needs_both_kinds_of_answer_in_two_scenarios(tmp_path, share):
    columns = {} if share is None else {"answer_step_share": share}
    assert "answer_order" not in reported(tmp_path, draw_choices(ITEMS, CELLS), **columns).tables
