import json
from pathlib import Path

import pytest
from conftest import optimized

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a notebook's code cells in an empty folder, and give its variables."""
    monkeypatch.chdir(tmp_path)

    def run_cells(name, after_cell=lambda variables: None):
        variables = {"__name__": name}
        for cell in json.loads((NOTEBOOKS / f"{name}.ipynb").read_bytes())["cells"]:
            if cell["cell_type"] == "code":
                assert not cell["outputs"]
                exec(compile("".join(cell["source"]), f"{name} {cell['id']}", "exec"), variables)
                after_cell(variables)
        return variables

    return run_cells


def test_sweep(run):
    variables = run("sweep")
    assert len(variables["report"].tables["cells"]) == 4
    assert "<table" in variables["results"]._repr_html_()
    assert "toy model" in variables["report"]._repr_html_()


def test_schedule(run):
    variables = run("schedule")
    generation, forwards = variables["generation"], variables["forwards"]["forwards"]
    assert sorted(generation.commit_step[:8]) == [0, 1, 1, 2, 2, 2, 2, 3]
    assert 'title="step 3"' in generation._repr_html_()
    assert forwards.min() < forwards["low_confidence"]


@optimized
def test_adapter(run):
    variables = run("adapter")
    model, ids = variables["model"], [1, 2, 3]
    trained = model.with_adapter(variables["adapter"]).logits(ids)
    assert variables["tuned"].logits(ids) == pytest.approx(trained, abs=1e-5)
    assert variables["tuning"]["abs_bias_change_ci_high"].iloc[-1] < 0


@optimized
def test_policy(run, compilations):
    compiled = {}

    def note(variables):
        steps = len(variables.get("history", []))
        compiled.setdefault(steps, len(compilations))

    variables = run("policy", note)
    before, first_step, trained = compiled.values()
    assert before < first_step == trained
    assert set(variables["train"]["scenario"]).isdisjoint(variables["rows"]["scenario"])
    assert (variables["rows"]["forwards"] == 4).all()
    built_in = variables["comparison"].drop("learned")
    assert len(built_in) == 3 and (built_in["change_high"] < 0).all()
