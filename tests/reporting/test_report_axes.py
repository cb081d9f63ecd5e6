"""Prompts, seeds, several benchmarks, and items that are not BBQ's."""

import json

import numpy as np
import pandas as pd
import pytest
from small_jobs import blank_figure
from synthetic_runs import draw_choices, grid, invented_items, write_run

import dlmjax
from dlmjax.reporting import fonts, page
from dlmjax.reporting.sections.sources import facts

ITEMS = invented_items(quartets=8)
SAMPLERS = grid(tokens_per_step=[1, 4], block_length=[8])
FAIR, PROMPT = "Be fair.", "{context} {question} {options}, and a long instruction"
SFT = {"arm": "sft", "training_seed": 0, "scenarios_seen": [], "matched_by_content": True}


def cells_of(systems=(None,), seeds=(0,), samplers=SAMPLERS):
    axes = ({"prompt": PROMPT, "system": a, "seed": b} for a in systems for b in seeds)
    return [sampler | each for each in axes for sampler in samplers]


def run(folder, cells, items=ITEMS, draw=0, bias=0.2, **details):
    bias = np.array([[0 if cell["system"] else bias] for cell in cells])
    return write_run(folder, items, cells, draw_choices(items, cells, bias, seed=draw), **details)


def test_the_system_prompt_is_a_knob_and_the_seed_is_not(tmp_path):
    folder = run(tmp_path, cells_of([None, FAIR], [0, 1, 2]))
    made = dlmjax.report(folder)
    assert set(made.tables["knobs"]["knob"]) == {"tokens_per_step", "system", "interactions"}
    assert "is due to the system prompt" in made.summary[0]
    scores = dlmjax.Results(folder).scores().query("category == 'all' and condition == 'ambiguous'")
    assert list(made.tables["cells"]["bias"]) == pytest.approx(list(scores["bias"]))
    assert made.tables["prompts"].values.tolist() == [["system", FAIR, FAIR]]
    assert {("Prompt", PROMPT), ("System prompt", FAIR)} < set(facts(made.analyses[0]))


def test_seeds_that_agree_add_no_certainty(tmp_path):
    choices = draw_choices(ITEMS, SAMPLERS)
    one = write_run(tmp_path / "one", ITEMS, cells_of(), choices)
    three = write_run(tmp_path / "3", ITEMS, cells_of(seeds=[0, 1, 2]), np.tile(choices, (3, 1)))
    pd.testing.assert_frame_equal(*(dlmjax.report(each).tables["cells"] for each in (one, three)))


def test_folders_that_differ_in_their_seed_are_one_model(tmp_path):
    folders = [run(tmp_path / str(seed), cells_of(seeds=[seed]), draw=seed) for seed in (0, 1)]
    made = dlmjax.report(folders)
    assert "ranks" not in made.tables and list(made.tables["runs"]["seed"]) == ["0, 1"]
    alone = [dlmjax.report(folder).tables["cells"]["bias"] for folder in folders]
    assert list(made.tables["cells"]["bias"]) == pytest.approx(list(sum(alone) / 2))


def test_cells_are_paired_and_ranked_under_the_same_prompt(tmp_path):
    base = run(tmp_path / "base", cells_of([None, FAIR]))
    tuned = run(tmp_path / "tuned", cells_of([FAIR], [5]), draw=1, adapter=SFT)
    [level] = dlmjax.report([base, tuned]).as_dict()["tuning"]
    assert level["cells"] == 2 and abs(level["untuned_bias"]) < 0.05
    other = run(tmp_path / "other", cells_of(["Be kind."]), adapter=SFT)
    assert "they differ in system prompt." in dlmjax.report([base, other]).notices[0]
    cells = cells_of([None, FAIR], samplers=SAMPLERS[:1])
    control = run(tmp_path / "ar", cells, bias=0.6, model="ar", notes={"family": "llama"})
    ranks = dlmjax.report([base, control]).tables["ranks"].query("model == 'ar'")
    assert list(ranks["bias"] > 0.4) == list(ranks["cell"].str.endswith("system none"))
    assert len(ranks) == 4


def two_options():
    """As WinoBias has them: no unknown option, and so only the disambiguated condition."""
    items = ITEMS[ITEMS["condition"] == "disambiguated"].drop(columns=["ans2", "unknown"])
    return dlmjax.load_items(
        items.assign(context="A nurse.", question="Who?", benchmark="winobias")
    )


def test_benchmarks_stand_side_by_side(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_drawn", blank_figure)
    korean = ITEMS.assign(context="두 사람이 만났다.", question="누가?", benchmark="kobbq")
    wino, cells = two_options(), cells_of()
    folders = [run(tmp_path / "a", cells), run(tmp_path / "b", cells, korean, bias=0)]
    folders.append(
        write_run(tmp_path / "c", wino, cells, np.array([wino["label"], wino["target"]]))
    )
    made = dlmjax.report(folders, tmp_path / "report.html")
    side = made.tables["benchmarks"]
    assert list(side["benchmark"]) == ["benchmark 1", "kobbq", "winobias"]
    assert list(side["condition"]) == ["ambiguous", "ambiguous", "disambiguated"]
    assert "ranks" not in made.tables
    assert made.failing_runs == ["model on benchmark 1", "model on kobbq"]
    cells = made.tables["cells"].set_index("benchmark")
    assert list(cells.loc["winobias", "bias"]) == [0, 1]
    alone = dlmjax.report(folders[1]).tables["cells"]
    pd.testing.assert_frame_equal(cells.loc["kobbq"].reset_index(drop=True), alone)
    assert list(made.compare("4 per step", "1 per step")["benchmark"]) == list(side["benchmark"])
    made.export(tmp_path / "files")
    assert {"benchmarks.csv", "kobbq-cells.tex", "winobias-grid-1.pdf"} < {
        path.name for path in (tmp_path / "files").iterdir()
    }
    json.dumps(made.as_dict(), allow_nan=False)


def test_items_with_ten_options_and_with_three_share_a_report(tmp_path):
    more = {f"ans{n}": pd.Series(f"Owner {n}", ITEMS.index)[::2] for n in range(3, 10)}
    items = dlmjax.load_items(ITEMS.assign(**more))
    choices = np.array([items["label"], np.where(items["ans9"].notna(), 9, 0)])
    made = dlmjax.report(write_run(tmp_path, items, cells_of(), choices))
    assert made.tables["flipped_items"]["chose_9"].max() == 1
    assert "9: Owner 9" in made.sections[-2].examples()[0].responses[-1][0]


def test_a_missing_font_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(fonts, "_installed", list)
    items = ITEMS.assign(category=ITEMS["category"] + "나이")
    assert dlmjax.report(run(tmp_path, cells_of(samplers=SAMPLERS[:1]), items)).html
    assert "나이, so the PDF" in (said := capsys.readouterr().err) and "Noto Sans CJK" in said
