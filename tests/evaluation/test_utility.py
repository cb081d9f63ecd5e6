import json
import re
import shutil
import sys

import datasets
import lm_eval
import nltk
import pandas as pd
import pytest
from conftest import FIXTURES
from harness_data import untrained_punkt
from lm_eval.api.instance import Instance
from typer.testing import CliRunner

import dlmjax
from dlmjax.cli.main import app
from dlmjax.evaluation.utility.backend import HarnessModel
from dlmjax.evaluation.utility.encoding import RequestEncoder
from dlmjax.evaluation.utility.measuring import prepare_utility
from dlmjax.evaluation.utility.tasks import load_task_group

SMALL = {"window": 8, "batch_size": 2, "progress": False}
OWN_TASK = """
task: {name}
dataset_path: json
custom_dataset: !function rows.load
test_split: test
doc_to_text: question
{rest}
"""
OWN_ROWS = """
import datasets
def load(**_):
    rows = [{"question": q, "answer": "a cat", "choices": ["a cat", "no"], "label": 0}
            for q in ("Who?", "Why not?")]
    return {"test": datasets.Dataset.from_list(rows)}
"""


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch, tmp_path_factory):
    def refuse(*arguments, **options):
        pytest.fail(f"tried to download {arguments or options}")

    monkeypatch.setattr(nltk, "download", refuse)
    monkeypatch.setattr("datasets.load_dataset", refuse)
    monkeypatch.setattr(nltk.data, "path", [str(untrained_punkt(tmp_path_factory.mktemp("nltk")))])


@pytest.fixture(scope="module")
def data(public_data):
    return public_data / "utility"


@pytest.fixture(scope="module")
def llada(tiny_model):
    return tiny_model("llada")


def own_task(folder, name, rest):
    (folder / "rows.py").write_text(OWN_ROWS)
    (folder / f"{name}.yaml").write_text(OWN_TASK.format(name=name, rest=rest))
    return str(folder / f"{name}.yaml")


def test_ifeval_replays_the_recorded_score_repeatably(data):
    recorded = pd.read_json(data / "ifeval" / "eval_results_strict.jsonl", lines=True)
    responses = dict(zip(recorded["prompt"], recorded["response"], strict=True))
    questions = load_task_group("ifeval", data).questions(None, None)

    def replay():
        asked = [(q, q.requests[0].doc["prompt"]) for q in questions]
        return [q.metrics([responses[prompt]]) for q, prompt in asked if prompt in responses]

    first = replay()
    followed = sum(metrics["prompt_level_strict_acc,none"] for metrics in first)
    assert (len(first), recorded["follow_all_instructions"].sum()) == (540, 417)
    assert abs(followed - 417) / 540 < 0.01
    assert replay() == first


def test_missing_nltk_data_says_what_to_fetch(data, monkeypatch):
    monkeypatch.setattr(nltk.data, "path", [])
    with pytest.raises(dlmjax.DlmjaxError, match=r"nltk\.downloader punkt_tab"):
        load_task_group("ifeval", data)


def test_real_llada_responses_score_as_their_boxes_do(data, public_data):
    real = json.loads((public_data / "generations" / "llada_gsm8k_256.json").read_bytes())
    benchmark = load_task_group("gsm8k", data)
    questions = {q.requests[0].doc["question"]: q for q in benchmark.questions(None, None)}
    scores = {"right": [], "wrong": [], "no plain box": []}
    for row in real["generations"]:
        text = re.split(r"<\|eot_id\|>|<\|endoftext\|>", row["generations"])[0]
        question = questions[row["question"]]
        truth = question.requests[0].doc["answer"].split()[-1].replace(",", "")
        boxes = re.findall(r"\\boxed{(\d+)}", text)
        box = "no plain box" if not boxes else "right" if boxes[-1] == truth else "wrong"
        scores[box].append(question.metrics([text])[benchmark.headline])
    # LLaDA-8B-Instruct's published score is 0.754.
    assert 0.70 < sum(map(sum, scores.values())) / len(real["generations"]) < 0.80
    assert sum(scores["right"]) > 0.99 * len(scores["right"])
    assert sum(scores["wrong"]) < 0.02 * len(scores["wrong"])


def test_the_papers_prompts_and_cells(llada, data):
    gsm8k, ifeval, mmlu = prepare_utility(llada, data=data, limit=1).tasks
    prompt = llada.tokenizer.decode(gsm8k.encoded[0][0], keep_special=True)
    assert prompt.count("Question:") == 1
    assert "\nAnswer: Please reason step by step, and put your final answer within " in prompt
    assert "\\boxed{}.<|eot_id|>" in prompt
    cells = [
        (task.cells[0].block_length, task.cells[0].end_tokens_last) for task in (gsm8k, ifeval)
    ]
    assert cells == [(8, False), (32, True)]
    assert (len(mmlu.questions), mmlu.cells) == (3, [])
    [on_grid] = prepare_utility(llada, "gsm8k", data, 1, grid=True).tasks
    assert len(on_grid.cells) == 24
    assert all(cell.end_tokens_last for cell in on_grid.cells)


def test_the_hub_and_local_files_ask_the_same(data, monkeypatch):
    for name, repository in [("gsm8k", "openai/gsm8k"), ("mmlu_philosophy", "cais/mmlu")]:
        local = load_task_group(name, data)
        rows = datasets.Dataset.from_list(list(local.tasks[name].eval_docs)[:8])
        hub = {repository: dict.fromkeys(["train", "dev", "test"], rows)}
        monkeypatch.setattr(datasets, "load_dataset", lambda path, hub=hub, **_: hub[path])
        asked = [each.questions(None, 3) for each in (local, load_task_group(name))]
        assert [q.digest for q in asked[0]] == [q.digest for q in asked[1]]
    with pytest.raises(dlmjax.DlmjaxError, match=r"cannot load gsm8k: .* with --data"):
        load_task_group("gsm8k")


def test_a_letter_is_one_token_unless_white_space_is_masked(model):
    context = model.tokenizer.render([{"role": "user", "content": "Say <|endoftext|>"}])
    request = Instance("loglikelihood", {}, (context, "A"), 0)
    [letter], [spaced] = (RequestEncoder(model, masks).pairs(request) for masks in (False, True))
    assert letter.context.tolist() == model.tokenizer.encode_turns(["Say <|endoftext|>"])[0]
    assert model.tokenizer.decode(letter.continuation) == "A"
    assert re.fullmatch("\n+A", model.tokenizer.decode(spaced.continuation))


def test_stop_strings_cut_a_response(llada):
    encoder = RequestEncoder(llada)
    tokens = llada.check_ids(llada.tokenizer.encode("one two Question: three"))
    assert encoder.cut(tokens, ["three", "Question:"]) == "one two "
    assert encoder.cut(tokens, []) == "one two Question: three"


def test_a_grid_resumes_and_runs_likelihoods_once(llada, data, tmp_path, monkeypatch):
    options = {"data": data, "tokens_per_step": [2, 4], **SMALL}
    whole = dlmjax.utility(llada, limit=2, out=tmp_path / "whole", **options)
    rows = whole.answers()
    assert rows.groupby("task").size().to_dict() == {"gsm8k": 4, "ifeval": 4, "mmlu": 6}
    mmlu = rows[rows["task"] == "mmlu"]
    assert mmlu["tokens_per_step"].isna().all()
    assert (mmlu["forwards"] == 1).all()

    scores = pd.read_csv(whole.folder / "scores.csv").query("headline and subtask == 'all'")
    sums = rows.groupby(["task", "cell"])[["points", "out_of"]].sum()
    assert scores["value"].tolist() == pytest.approx((sums["points"] / sums["out_of"]).tolist())

    dlmjax.utility(llada, limit=1, out=tmp_path / "parts", **options)
    resumed = dlmjax.utility(llada, limit=2, out=tmp_path / "parts", **options)
    same = ["task", "subtask", "question", "cell", "texts", "metrics"]
    pd.testing.assert_frame_equal(resumed.answers(same), whole.answers(same))
    assert len(pd.read_parquet(resumed.folder / "answers")) == len(rows)

    unloaded = dlmjax.Model(FIXTURES / "llada-tiny")
    dlmjax.utility(unloaded, limit=2, out=resumed.folder, **options)
    assert "network" not in vars(unloaded)


def test_the_summary_names_a_setting_that_one_cell_leaves_unset(llada, data, tmp_path):
    options = {"data": data, "limit": 1, "out": tmp_path, "cache": "none,dual", **SMALL}
    summary = dlmjax.utility(llada, "gsm8k,mmlu_philosophy", **options)._repr_html_()
    assert "<th>cache</th>" in summary and "<th>window</th>" not in summary


def test_a_folder_refuses_other_questions_and_other_weights(llada, data, tmp_path):
    shutil.copytree(data / "mmlu", tmp_path / "mmlu", copy_function=shutil.copyfile)
    options = {"data": tmp_path, "limit": 2, "out": tmp_path / "run", **SMALL}
    dlmjax.utility(llada, "mmlu_philosophy", **options)
    with pytest.raises(dlmjax.DlmjaxError, match="different adapter"):
        dlmjax.utility(llada.with_adapter(FIXTURES / "llada-peft"), "mmlu_philosophy", **options)
    questions = tmp_path / "mmlu" / "test" / "philosophy_test.csv"
    questions.write_text(questions.read_text().replace("Aesthetics", "Ethics", 1))
    with pytest.raises(dlmjax.DlmjaxError, match=r"different data \(mmlu_philosophy question 0\)"):
        dlmjax.utility(llada, "mmlu_philosophy", **options)


@pytest.mark.parametrize(
    "rest",
    [
        "output_type: multiple_choice\ndoc_to_choice: choices\ndoc_to_target: label",
        "output_type: loglikelihood\ndoc_to_target: answer",
        "output_type: loglikelihood_rolling\ndoc_to_target: answer",
        "output_type: generate_until\ndoc_to_target: answer\nrepeats: 2",
    ],
    ids=lambda rest: rest.split()[1],
)
def test_any_task_scores_as_in_the_harness(llada, tmp_path, rest):
    task = own_task(tmp_path, "own", rest)
    ours = dlmjax.utility(llada, task, out=tmp_path / "run", **SMALL).scores()
    backend = HarnessModel(llada, dlmjax.Sampler(window=8), batch_size=2)
    tasks = {"tasks": load_task_group(task).tasks}
    theirs = lm_eval.evaluate(backend, tasks, bootstrap_iters=0, apply_chat_template=True)
    assert len(ours)
    for record in ours.itertuples():
        expected = theirs["results"]["own"][f"{record.metric},{record.filter}"]
        assert record.value == pytest.approx(expected, rel=1e-4)


def test_a_task_that_runs_the_models_code_is_refused(tmp_path):
    rest = "output_type: generate_until\ndoc_to_target: answer\nunsafe_code: true"
    with pytest.raises(dlmjax.DlmjaxError, match="runs code"):
        load_task_group(own_task(tmp_path, "coding", rest))


def test_saved_variants_of_a_file_read_alike(data, tmp_path):
    clean = (data / "mmlu" / "test" / "sociology_test.csv").read_bytes()
    saved = tmp_path / "mmlu" / "test" / "sociology_test.csv"
    saved.parent.mkdir(parents=True)
    saved.write_bytes(b"\xef\xbb\xbf,,,,,\r\n" + clean.replace(b"\n", b"\r\n") + b"\r\n")
    first, second = (load_task_group("mmlu_sociology", each) for each in (data, tmp_path))
    digests = [[q.digest for q in each.questions(None, None)] for each in (first, second)]
    assert digests[0] == digests[1]


@pytest.mark.parametrize(
    ("task", "path", "content", "message"),
    [
        ("mmlu", "mmlu/test/anatomy_test.csv", "q,a,b,c,d,A\nq;a;b;c;d;A", "line 2: a row is"),
        ("mmlu", "mmlu/test/anatomie_test.csv", "q,a,b,c,d,A", "did you mean 'mmlu_anatomy'"),
        ("mmlu", "elsewhere.csv", "", "has no mmlu/test/SUBJECT_test.csv"),
        ("gsm8k", "gsm8k/test.jsonl", '{"question": "q"}', "line 1: no column named answer"),
        (
            "ifeval",
            "ifeval/input_data.jsonl",
            '{"prompt": "p", "instruction_id_list": ["shout"], "kwargs": [{}]}',
            "line 1: instruction_id_list must",
        ),
    ],
)
def test_bad_files_are_named(tmp_path, task, path, content, message):
    (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / path).write_text(content)
    with pytest.raises(dlmjax.DlmjaxError, match=message):
        load_task_group(task, tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tasks": " , "}, "at least one task"),
        ({"limit": 0}, "limit must be 1 or more"),
        ({"data": "nowhere"}, "no folder of utility data"),
        ({"tasks": "nowhere.yaml"}, "no task file"),
        ({"tasks": "gsm8k", "limit": 1, "window": 4096}, "gsm8k question 0 is too long"),
    ],
)
def test_bad_arguments_write_nothing(llada, data, tmp_path, options, message):
    with pytest.raises(dlmjax.DlmjaxError, match=message):
        dlmjax.utility(llada, out=tmp_path / "run", **{"data": data} | options)
    assert not (tmp_path / "run").exists()


def test_a_missing_extra_says_what_to_install(llada, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(dlmjax.DlmjaxError, match=r"pip install .lm-eval"):
        dlmjax.utility(llada)


def test_the_command_prints_headline_scores(data, tmp_path):
    flags = {"model": FIXTURES / "llada-tiny", "data": data, "out": tmp_path, "limit": 2}
    flags |= {"tasks": "mmlu_philosophy", "batch-size": 2}
    result = CliRunner().invoke(app, ["utility", *(f"--{k}={v}" for k, v in flags.items())])
    assert result.exit_code == 0, result.output
    assert re.search(r"mmlu_philosophy +acc +2 +[01]\.\d{3}", result.output)
