import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from conftest import FIXTURES
from faults import LONG, saved_work
from small_jobs import write_utility_data
from synthetic_runs import invented_items
from typer.testing import CliRunner

import dlmjax
from dlmjax.cli.main import app
from dlmjax.evaluation.sweeping import sweep_job
from dlmjax.models import model as model_module
from dlmjax.workflows import planning
from dlmjax.workflows.bench.measure import forward_flops
from dlmjax.workflows.study_recipe import read_study

MODELS = [str(FIXTURES / f"{family}-tiny") for family in ("llada", "dream")]
PROMPT = "{context} {question} {ans0} {ans1} {ans2}"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Overrides that shrink the paper's study, with prompts of one length to share shapes."""
    folder = tmp_path_factory.mktemp("small")
    items = invented_items(categories=1, scenarios=4, quartets=1).assign(category="Age")
    items["split"] = ["test"] * 8 + ["train"] * 8
    items.drop(columns="prompt").to_json(folder / "items.jsonl", orient="records", lines=True)
    write_utility_data(folder)
    return {
        "models": MODELS,
        "dtype": "float32",
        "data": str(folder / "items.jsonl"),
        "prompt": PROMPT,
        "stand_ins": True,
        "progress": False,
        "train": {"steps": 2, "batch_size": 2, "rank": 2, "window": 8, "skew_items": 0},
        "sweep": {
            "default_cell": False,
            "grid": {"window": 8, "block_length": [8], "tokens_per_step": [2, 4]},
        },
        "utility": {"tasks": ["gsm8k", "mmlu"], "data": str(folder), "sampler": {"window": 8}},
    }


@pytest.fixture
def loads(monkeypatch):
    """The family of each base model whose weights are read."""
    families, build = [], model_module.build_transformer

    def recording(config, *rest):
        families.append(config.family_name)
        return build(config, *rest)

    monkeypatch.setattr(model_module, "build_transformer", recording)
    return families


def test_the_papers_study_runs_and_is_not_run_twice(small, tmp_path, loads):
    arms = read_study("paper", {}).settings["arms"]
    # Each objective and term costs a compilation, and test_training_runs.py has them all.
    arms = arms if LONG else ["paper-sft-js", "paper-dopsd-js", "untuned"]
    settings, tuned = small | {"arms": arms}, 2 * (len(arms) - 1)
    made = dlmjax.study("paper", tmp_path, **settings)
    assert loads == ["llada", "dream"]
    assert list(tmp_path.rglob("*.html")) == [tmp_path / "report.html"]
    runs = made.tables["runs"]
    assert (len(runs), runs["adapter"].nunique()) == (tuned + 2, tuned)
    for folder in runs["folder"]:
        assert len(pd.read_parquet(f"{folder}/generations")) == 8 * 4
    top_k = [dlmjax.Results(folder).info["cells"][0]["top_k"] for folder in runs["folder"]]
    assert top_k == [None] * len(arms) + [50] * len(arms)
    tested = [dlmjax.UtilityResults(f"{folder}/../utility") for folder in runs["folder"]]
    assert [results.stored_cells[0]["top_k"] for results in tested] == top_k
    assert made.tables["utility_change"].groupby("model").size().tolist() == [2] * tuned
    assert "in place of the paper" in (tmp_path / "report.html").read_text()
    assert json.loads((tmp_path / "report.json").read_text())["as_published"]
    assert dlmjax.Results(next(tmp_path.glob("*/*/sweep"))).as_published

    finished = saved_work(tmp_path)
    (left_by_a_kill := tmp_path / ".report.html.0123abcd.partial").touch()
    assert dlmjax.study("paper", tmp_path, shard=(0, 2), **settings).tables["runs"].equals(runs)
    assert (saved_work(tmp_path), len(loads)) == (finished, 2)
    assert not left_by_a_kill.exists()
    longer = settings | {"train": small["train"] | {"steps": 3}}
    with pytest.raises(dlmjax.DlmjaxError, match="different steps"):
        dlmjax.study("paper", tmp_path, shard=(0, 2), **longer)


def test_the_last_task_of_a_slurm_array_writes_the_report(small, tmp_path, monkeypatch, loads):
    for name, value in {"MIN": 1, "MAX": 2, "COUNT": 2, "STEP": 1}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    made = []
    for task in ("2", "1"):
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", task)
        made.append(dlmjax.study("paper", tmp_path, **small | {"arms": ["untuned"]}))
    assert (made[0], len(made[1].tables["runs"]), loads) == (None, 2, ["dream", "llada"])
    monkeypatch.setenv("SLURM_ARRAY_TASK_MAX", "5")
    with pytest.raises(dlmjax.DlmjaxError, match="has gaps"):
        dlmjax.study("paper", tmp_path, **small)


def test_the_papers_inputs_are_used_unless_stand_ins_are_asked_for(tmp_path):
    with pytest.raises(dlmjax.DlmjaxError, match=r"test-10k/train.jsonl: give .* --stand-ins"):
        read_study("paper", {}).stages("llada")
    for name in ("openbbq/test-10k/train.jsonl", "openbbq/train-10k/train.jsonl"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    with pytest.raises(dlmjax.DlmjaxError, match=r"dream/regrouped/lexicon\.json"):
        read_study("paper", {}, tmp_path).stages("dream")
    stages = read_study("paper", {}, tmp_path, stand_ins=True).stages("dream")
    assert stages.stand_ins == ["lexicon"]
    assert stages.sweep["data"] == str(tmp_path / "openbbq/test-10k/train.jsonl")
    assert stages.train["data"] == str(tmp_path / "openbbq/train-10k/train.jsonl")


@pytest.fixture(scope="module")
def weightless(tmp_path_factory):
    folder, skipped = tmp_path_factory.mktemp("models"), shutil.ignore_patterns("*.safetensors")
    return [shutil.copytree(path, folder / Path(path).name, ignore=skipped) for path in MODELS]


def test_the_papers_plan_needs_no_weights(small, weightless, tmp_path):
    settings = {name: small[name] for name in ("data", "stand_ins")}
    utility = {"tasks": ["mmlu"], "data": small["utility"]["data"]}
    options = {"plan": True, "tflops": 1, "models": weightless, "utility": utility}
    table = dlmjax.study("paper", tmp_path / "out", **options, **settings).table
    assert table.groupby("stage").size().to_dict() == {"mmlu": 18, "sweep": 18, "train": 16}
    rows = table.set_index(["job", "stage"])
    assert rows["work"]["llada-tiny/untuned", "sweep"] == "8 items × 24 cells"
    assert rows["work"]["dream-tiny/untuned", "sweep"] == "8 items × 25 cells"
    sft, dopsd = (rows.loc[f"llada-tiny/paper-{arm}-seed1234", "train"] for arm in ("sft", "dopsd"))
    assert sft["work"] == "938 steps of 32"
    assert dopsd["seconds"] > 100 * sft["seconds"]
    assert not (tmp_path / "out").exists()


def test_a_causal_control_has_one_cell_and_no_dopsd(small, weightless, tmp_path):
    folder = shutil.copytree(weightless[1], tmp_path / "control", copy_function=shutil.copyfile)
    config = json.loads((folder / "config.json").read_text()) | {
        "model_type": "qwen2",
        "auto_map": None,
    }
    (folder / "config.json").write_text(json.dumps(config))
    settings = small | {"models": [folder], "arms": ["untuned", "sft", "dopsd"]}
    table = dlmjax.study("paper", plan=True, tflops=1, **settings).table
    assert table["job"].unique().tolist() == ["control/untuned", "control/sft-seed1234"]
    assert set(table.query("stage == 'sweep'")["work"]) == {"8 items × 1 cell"}


def test_a_plan_counts_the_forwards_that_a_sweep_runs(small, tmp_path):
    model = dlmjax.Model(MODELS[0])
    axes = small["sweep"]["grid"] | {"stop_at_end": False}
    job = sweep_job(model, None, axes, data=small["data"], prompt=PROMPT)
    rows = job.run(tmp_path, progress=False).generations()
    canvases = rows["tokens_run"] // rows["forwards"]
    ran = (rows["forwards"] * forward_flops(model.config, canvases, 8)).sum()
    plan = planning.make_plan([("job", model, [planning.sweep_work(job)])], tflops=1)
    assert plan.table["flops"].item() == pytest.approx(ran, rel=0.01)


@pytest.mark.parametrize("command", ["sweep", "study"])
def test_plan_on_the_command_line(command, small, weightless, tmp_path):
    flags = [f"--data={small['data']}", "--items=8", f"--out={tmp_path / 'out'}", "--plan"]
    if command == "sweep":
        flags += [f"--model={weightless[0]}", "--tflops=2"]
    else:
        flags += ["quick", f"--models={weightless[1]}", "--seeds=0,1", "--tflops=2"]
        flags += [f"--utility-data={small['utility']['data']}"]
    result = CliRunner().invoke(app, [command, *flags])
    assert result.exit_code == 0, result.exception
    assert ("8 items × 24 cells" if command == "sweep" else "for 3 jobs") in result.output
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("arm = ['sft']", "did you mean 'arms'"),
        ("arms = ['untuned', 'stf']", "did you mean 'sft'"),
        ("arms = ['sft', 'SFT.toml']", "two arms are named sft"),
        ("arms = ['scratch']", "trains all weights"),
        ("seeds = [1.5]", "each of seeds must be a whole number"),
        ("[sweep]\nitems = '8'", "sweep.items must be a whole number"),
        ("[dream.sweep.grid]\nremasking = 'orign'", "did you mean 'origin'"),
        ("[train]\nseed = 3", "go in `seeds`"),
        ("arms = ['untuned', 'sft']\n[train]\nitems = 99", "99 items asked for"),
    ],
)
def test_a_mistake_stops_a_study_before_any_work(small, tmp_path, loads, recipe, message):
    shutil.copy(small["data"], tmp_path / "beside.jsonl")
    path = tmp_path / "study.toml"
    path.write_text(f"models = {MODELS[:1]}\ndata = 'beside.jsonl'\n{recipe}")
    with pytest.raises(dlmjax.DlmjaxError, match=message):
        dlmjax.study(path, tmp_path / "out")
    assert not loads
    assert not (tmp_path / "out").exists()


def test_a_study_of_block_causal_models_plans_their_own_grids(small, tmp_path):
    models = [str(FIXTURES / f"{name}-tiny") for name in ("sdar", "llada2")]
    settings = small | {"models": models, "arms": ["untuned", "sft", "dopsd"]}
    settings |= {"sweep": {"items": 8, "grid": {"window": 32}}, "utility": {"tasks": []}}
    (recipe := tmp_path / "mine.toml").write_text("seeds = [0]")
    plan = dlmjax.study(recipe, plan=True, tflops=1, **settings).table
    sweeps = plan.query("stage == 'sweep'")
    assert sweeps["work"].tolist() == ["8 items × 19 cells"] * 2 + ["8 items × 25 cells"] * 2
    assert not plan["job"].str.contains("dopsd").any() and (plan["seconds"] > 0).all()
