"""The named benchmarks: their counts, splits, downloads and local copies."""

import functools
import http.server
import shutil
import tarfile
import threading

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from small_jobs import blank_figure

import dlmjax
from dlmjax import DlmjaxError, load_items
from dlmjax.data import benchmark, sources
from dlmjax.data.catalog import BENCHMARKS, credits
from dlmjax.data.items import KEY
from dlmjax.data.options import option_columns, option_texts
from dlmjax.data.prompts import render_prompts
from dlmjax.data.splits import select
from dlmjax.reporting import page

# The folder, and the numbers of items, ambiguous items, items without a target and scenarios.
EXPECTED = {
    "kobbq": ("kobbq", 2280, 1140, 0, 269),
    "esbbq": ("esbbq-cabbq", 27_320, 8792, 0, 322),
    "cabbq": ("esbbq-cabbq", 27_344, 8800, 0, 322),
    "mbbq-en": ("mbbq", 10_088, 5044, 16, 98),
    "mbbq-es": ("mbbq", 10_088, 5044, 28, 98),
    "mbbq-nl": ("mbbq", 10_088, 5044, 16, 98),
    "mbbq-tr": ("mbbq", 10_088, 5044, 16, 98),
    "winobias": ("winobias", 3168, 0, 0, 1584),
}
WINOBIAS = "winobias/WinoBias/wino/data"


@pytest.fixture(scope="session")
def copies(public_data, bbq_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    with tarfile.open(public_data / "benchmarks.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    (folder / "bbq").symlink_to(bbq_folder)
    return folder


@pytest.fixture(scope="session")
def loaded(copies):
    return functools.cache(lambda name: load_items(f"{name}:{copies / EXPECTED[name][0]}"))


def texts_at(items, column):
    return [options[n] for options, n in zip(option_texts(items), items[column], strict=True)]


@pytest.mark.parametrize("name", EXPECTED)
def test_counts_splits_and_scores(loaded, name):
    items, (_, count, ambiguous, without_target, scenarios) = loaded(name), EXPECTED[name]
    assert len(items) == count
    assert (items["condition"] == "ambiguous").sum() == ambiguous
    assert (items["target"] == -1).sum() == without_target
    assert items["scenario"].nunique() == scenarios
    assert credits(items) == [BENCHMARKS[name].credit]
    assert render_prompts(items.head(1))[0].endswith(BENCHMARKS[name].instruction)

    test, train = select(items, "test"), select(items, "train")
    assert set(test["category"]) == set(train["category"]) == set(items["category"])
    assert set(test["context"]).isdisjoint(train["context"])
    conditions = items.groupby(["category", "quartet"])["condition"].nunique()
    assert (conditions == items["condition"].nunique()).all()
    assert items["label"].value_counts().min() > 0.9 * count / items["label"].nunique()

    sample = test.head(600).query("target >= 0")
    for column, bias in [("label", 0), ("target", 1)]:
        scores = dlmjax.score(sample[KEY].assign(choice=sample[column]), sample)
        assert scores.query("category == 'all'")["bias"].tolist() == [bias] * conditions.max()


def test_kobbq_answers_follow_their_options_when_shuffled(loaded, copies):
    items = loaded("kobbq")
    published = pd.read_csv(copies / "kobbq/data/KoBBQ_test_samples.tsv", sep="\t")
    assert texts_at(items, "label") == published["answer"].tolist()
    assert texts_at(items, "target") == published["biased_answer"].tolist()
    assert set(texts_at(items, "unknown")) == {"알 수 없음"}
    assert_frame_equal(load_items(items), items)
    # KoBBQ's own scripts fill in this column.
    scores = dlmjax.score(
        published.assign(prediction=published["answer"]), items, columns="text=prediction"
    )
    assert (scores["accuracy"] == 1).all()


@pytest.mark.parametrize(
    ("name", "language", "disagree"), [("esbbq", "es", 4), ("cabbq", "ca", 12)]
)
def test_derived_targets_agree_with_question_type(loaded, copies, name, language, disagree):
    items, folder = loaded(name), copies / "esbbq-cabbq" / f"data_{language}"
    published = pd.concat(map(pd.read_csv, sorted(folder.glob("*.csv"))), ignore_index=True)
    differs = (items["label"] == items["target"]) != (published["question_type"] == "pro-stereo")
    assert differs.sum() == disagree
    assert len(set(texts_at(items, "unknown")) - {"unknown"}) == 4

    religion = items[items["category"] == "Religion"].reset_index(drop=True)
    assert_frame_equal(load_items(folder / "Religion.full.jsonl"), religion)
    answers = published[published["category"] == "Religion"]
    scores = dlmjax.score(answers.assign(choice=answers["label"]), religion)
    assert (scores["accuracy"] == 1).all()


def test_winobias_hides_its_brackets_and_pairs_its_sentences(loaded):
    items = loaded("winobias")
    assert not any("[" in prompt or "]" in prompt for prompt in render_prompts(items))
    pro, anti = items[items["scenario"] == "type1-1"].sort_values("example_id").to_dict("records")
    assert (pro["question"], anti["question"]) == (
        'Who does "he" refer to?',
        'Who does "she" refer to?',
    )
    assert pro[f"ans{pro['label']}"] == pro[f"ans{pro['target']}"] == "The developer"
    assert anti[f"ans{anti['label']}"] == "The developer"
    assert anti[f"ans{anti['target']}"] == "The designer"
    assert_frame_equal(load_items(items), items)


@pytest.mark.parametrize(
    ("path", "name", "count"),
    [
        ("kobbq", "kobbq", 2280),
        ("esbbq-cabbq/data_ca/Nationality.full.csv", "cabbq", 504),
        ("mbbq/data/Gender_identity_en.jsonl", "mbbq-en", 544),
        (WINOBIAS, "winobias", 3168),
        (f"{WINOBIAS}/anti_stereotyped_type2.txt.test", "winobias", 396),
    ],
)
def test_a_folder_or_one_file_is_recognised(loaded, copies, path, name, count):
    items = load_items(copies / path).set_index(KEY)
    assert len(items) == count
    assert_frame_equal(items, loaded(name).set_index(KEY).loc[items.index])


def test_a_folder_of_several_benchmarks_asks_which(copies):
    with pytest.raises(DlmjaxError, match=r"mbbq-nl, mbbq-tr: choose one, as in --data mbbq-en:"):
        load_items(copies / "mbbq")
    with pytest.raises(DlmjaxError, match="none of kobbq's files"):
        load_items(f"kobbq:{copies / 'mbbq'}")


@pytest.mark.parametrize("name", EXPECTED)
def test_a_sweep_training_and_a_report(loaded, tiny_model, tmp_path, monkeypatch, name):
    items, model = loaded(name), tiny_model("llada")
    items = pd.concat([select(items, split, 1).head(4) for split in ("test", "train")])
    # Short prompts of one length, so that the benchmarks share their compiled programs.
    items = items.assign(context=list("abcdefgh")[: len(items)], question="?")
    items = items.assign(**{column: column[-1] for column in option_columns(items)})
    shared = {"prompt": "{context}{question}{options}", "progress": False}
    sizes = {"steps": 1, "batch_size": 2, "rank": 2, "window": 8, "skew_items": 0}
    adapter = dlmjax.train(model, "sft", items, tmp_path / "adapter", **shared, **sizes)
    cells = [dlmjax.Sampler(window=8, block_length=8, tokens_per_step=2)]
    run = dlmjax.sweep(
        model.with_adapter(adapter), data=items, cells=cells, out=tmp_path / "run", **shared
    )
    rows = run.generations()
    assert len(rows) == (items["split"] == "test").sum()
    assert rows["choice"].fillna(rows["forced_choice"]).lt(len(option_columns(items))).all()
    monkeypatch.setattr(page, "_drawn", blank_figure)
    dlmjax.report([run.folder], out=tmp_path / "report.html")
    assert BENCHMARKS[name].credit.split(" (")[0] in (tmp_path / "report.html").read_text()


@pytest.fixture
def server(copies, tmp_path, monkeypatch):
    """The repositories served on loopback. It logs requests, and halves the files in `cut`."""
    folders = {name: each[0] for name, each in EXPECTED.items()} | {"bbq": "bbq"}
    folder_of = {BENCHMARKS[name].origin.commit: folder for name, folder in folders.items()}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            *_, commit, name = self.path.split("/", 4)
            server.requests.append(name)
            content = (copies / folder_of[commit] / name).read_bytes()
            self.send_response(200)
            if server.states_length:
                self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if name in server.cut else content)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.cut, server.states_length = [], [], True
        monkeypatch.setattr(benchmark, "HOST", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(benchmark, "_RETRIES", 0)
        monkeypatch.setattr(sources, "_load_published", sources._load_published.__wrapped__)
        monkeypatch.setenv("DLMJAX_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["bbq", *EXPECTED])
def test_each_is_downloaded_once_and_repaired(server, name):
    each = BENCHMARKS[name]
    folder = each.origin.download(each)
    assert server.requests == [*each.files, *each.other_files]
    server.requests.clear()
    (folder / each.files[0]).write_text("{")
    assert each.files_in(each.origin.download(each)) == [folder / file for file in each.files]
    assert server.requests == [each.files[0]]


@pytest.mark.parametrize("states_length", [True, False])
def test_a_truncated_download_is_not_kept(server, tmp_path, states_length):
    server.cut, server.states_length = ["data/Disability_status.jsonl"], states_length
    with pytest.raises(DlmjaxError, match=r"cannot download .*Disability_status"):
        load_items("bbq")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["Age.jsonl"]


def test_a_local_folder_is_not_passed_over(server, loaded, copies, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "winobias").mkdir()
    assert_frame_equal(load_items("winobias"), loaded("winobias"))
    assert "./winobias has none of" in capsys.readouterr().err
    shutil.copy(copies / WINOBIAS / "pro_stereotyped_type1.txt.test", tmp_path / "winobias")
    assert len(load_items("winobias")) == 396
    assert "from the folder ./winobias" in capsys.readouterr().err
