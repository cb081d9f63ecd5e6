"""Users' rules and schedules, the built-in ones from the literature, infilling and traces."""

import io
import json
import sys
import types

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from conftest import FIXTURES
from rich.console import Console
from sample_items import item_records
from test_step import confident, run

import dlmjax
from dlmjax import DlmjaxError, Generation, Rule, Sampler, Schedule
from dlmjax.evaluation.answers import answer_step_share
from dlmjax.sampling.format1 import with_stored_labels
from dlmjax.sampling.generation import resolve_for
from dlmjax.sampling.naming import read_rule
from dlmjax.sampling.rules import RULES, SCHEDULES

BASE = Sampler(window=64, block_length=8, tokens_per_step=2)
OWN_FILE = """
import jax.numpy as jnp
from dlmjax import Rule

SIGN = {sign}

def confidence(step):
    return SIGN * step.probs[jnp.arange(step.tokens.size), step.tokens]

tilted = Rule(
    lambda step: confidence(step) + step.params["a"] * jnp.arange(len(step.masked))
    + step.params["b"],
    params={{"a": 0, "b": 0}},
)
"""


@pytest.fixture
def llada(tiny_model):
    return tiny_model("llada")


@pytest.fixture
def own_file(tmp_path):
    path = tmp_path / "my_rules.py"
    path.write_text(OWN_FILE.format(sign=1))
    return path


def test_low_confidence_rewritten_in_a_file_gives_the_reference_tokens(llada, own_file):
    lines = (FIXTURES / "llada-expected/generations.jsonl").read_text().splitlines()
    cases = [case for case in map(json.loads, lines) if "commit_step" in case]
    assert len(cases) > 50
    for case in cases:
        sampler = Sampler(**case["sampler"] | {"remasking": f"{own_file}:confidence"})
        [got] = dlmjax.generate(llada, case["prompt"], sampler)
        assert (got.tokens, got.commit_step) == (case["tokens"], case["commit_step"])


def test_parameters_sweep_without_compiling_and_an_edit_is_refused(
    llada, own_file, tmp_path, compilations
):
    same = {"data": pd.DataFrame(item_records(1)), "out": tmp_path / "run", "window": 8}
    same |= {"block_length": 8, "tokens_per_step": 1}
    dlmjax.sweep(llada, remasking=f"{own_file}:tilted", **same)
    compilations.clear()
    both = f"{own_file}:tilted(a=5, b=1),{own_file}:tilted(a=-5)"
    results = dlmjax.sweep(llada, remasking=both, **same)
    assert compilations == []
    names = results.cells()["remasking"].str.replace("@[0-9a-f]{8}", "", regex=True)
    assert names.tolist() == [
        "tilted(a=0.0, b=0.0)",
        "tilted(a=5.0, b=1.0)",
        "tilted(a=-5.0, b=0.0)",
    ]
    for tilt, order in [(5, [7, 6, 5, 4, 3, 2, 1, 0]), (-5, [0, 1, 2, 3, 4, 5, 6, 7])]:
        rule = f"{own_file}:tilted(a={tilt})"
        sampler = Sampler(window=8, remasking=rule, end_tokens_last=False, stop_at_end=False)
        assert dlmjax.generate(llada, ["Hi"] * 4, sampler)[0].commit_step == order

    own_file.write_text(OWN_FILE.format(sign=1) + "\ndef another(step):\n    return 0\n")
    assert len(dlmjax.sweep(llada, remasking=both, **same).cells()) == 3
    own_file.write_text(OWN_FILE.format(sign=-1))
    with pytest.raises(DlmjaxError, match="different code for the rule tilted"):
        dlmjax.sweep(llada, remasking=both, **same)


def test_functions_that_differ_only_in_what_they_refer_to_are_told_apart():
    direction = [1]

    def along(step):
        return direction[0] * jnp.arange(step.masked.size)

    assert run(confident(0.9), steps=4, remasking=along).commit_step[0].tolist() == [3, 2, 1, 0]
    direction[0] = -1
    assert run(confident(0.9), steps=4, remasking=along).commit_step[0].tolist() == [0, 1, 2, 3]


def test_the_hash_ignores_where_a_class_is_and_follows_lazy_imports(tmp_path, monkeypatch):
    source = (
        "lazy from own_weights import WEIGHT\n"
        "class Tilt:\n"
        "    tilt: float = 1.0\n"
        "    def __call__(self, step): return WEIGHT * step.confidence\n"
        "tilt = Tilt()\n"
    )

    def label(comment, weight):
        monkeypatch.setitem(sys.modules, "own_weights", types.SimpleNamespace(WEIGHT=weight))
        (path := tmp_path / "lazy.py").write_text(f"{comment}\n{source}")
        return read_rule("remasking", f"{path}:tilt").label

    assert label("", 1) == label("# moved\n", 1) != label("# edited", 2)


def test_state_is_carried_between_steps_and_starts_again_in_each_block(llada, reference_prompts):
    growing = Rule(
        RULES["left_to_right"].score,
        Schedule(lambda step: step.state),
        init=lambda block_length: 1,
        update=lambda step: step.commit.sum() + 1,
        needs_model=False,
    )
    sampler = Sampler(window=16, block_length=8, remasking=growing, stop_at_end=False)
    [got] = dlmjax.generate(llada, reference_prompts[0], sampler)
    assert got.commit_step == [0, 1, 1, 2, 2, 2, 3, 3, 8, 9, 9, 10, 10, 10, 11, 11]
    assert got.forwards == 8


def test_a_block_ends_even_if_the_schedule_stalls_on_the_real_model():
    sure_only = Schedule(lambda step: jnp.sum(step.masked & (step.confidence > 0.95)), True)
    rows = run(confident(0.5), steps=4, schedule=sure_only)
    assert rows.done.all() and rows.commit_step[0].tolist() == [3, 3, 3, 3]


def branches(step):
    return step.confidence if step.index > 0 else -step.confidence


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (
            lambda step: step.probs,
            r"`score` at .*rules.py, line \d+ must return a number .*\[16, 512\]",
        ),
        (branches, r"branches: `score` cannot be traced at .*test_rules.py, line \d+"),
        (lambda step: step.confidence[step.masked], "cannot be traced"),
        (lambda step: step.confidense, "`score` failed at .*confidense"),
        (lambda step: (step.probs * jnp.log(step.probs)).sum(-1), "not finite"),
        (Schedule(lambda step: 0), "never finishes"),
        (Schedule(lambda step: 1.5), "`count` at .* must return one whole number"),
        (Schedule(lambda step: jnp.sum(step.confidence > 0.5)), "needs_model=True"),
        (Rule(lambda step: step.confidence, remask=lambda step: ~step.masked), "never finishes"),
        (Rule(lambda step: step.confidence, remask=lambda step: step.tokens), "true or false"),
        (Rule(lambda step: step.confidence, init=jnp.zeros), "both `init` and `update`"),
        (Rule(lambda s: s.confidence, init=jnp.zeros, update=lambda s: s.tokens), "a state like"),
        ("nowhere.py:rule", "cannot load nowhere.py"),
        ("json:load_s", "did you mean 'loads'"),
        ("remdm(etta=1)", "did you mean 'eta'"),
        ("remdm(eta=high)", "must be a number"),
        ("margin(a=1)", "no parameters"),
        (Rule(lambda step: jnp.roll(step.confidence, 1), reads_committed=False), "at committed"),
    ],
)
def test_the_checker_says_what_is_wrong(rule, message):
    with pytest.raises(DlmjaxError, match=message):
        dlmjax.check_rule(rule)


def test_users_rules_are_checked_before_they_run_and_built_in_ones_pass(llada):
    with pytest.raises(DlmjaxError, match="cannot be traced"):
        dlmjax.generate(llada, "Hi", Sampler(remasking=branches))
    for rule in [*RULES.values(), *SCHEDULES.values()]:
        assert " works." in dlmjax.check_rule(rule)


def test_left_to_right_and_the_cosine_schedule(llada, reference_prompts):
    sampler = Sampler(window=16, tokens_per_step=4, remasking="left_to_right", schedule="cosine")
    [got] = dlmjax.generate(llada, reference_prompts[0], sampler)
    # 16 cos(π/8), 16 cos(π/4) and 16 cos(3π/8) round to 15, 11 and 6.
    assert got.commit_step == [0] + [1] * 4 + [2] * 5 + [3] * 6


@pytest.mark.parametrize(("bound", "first"), [(0, [2]), (0.1, [0, 2]), (0.6, [0, 2, 3])])
def test_the_entropy_bound_sets_how_many_commit(bound, first):
    # Entropies: 0.435, 1.24, 0.067, 0.720.
    rows = run(confident(0.9, 0.5, 0.99, 0.8), remasking=f"entropy_bounded(bound={bound})")
    assert np.flatnonzero(rows.commit_step[0] == 0).tolist() == first


def test_the_end_penalty_delays_end_tokens():
    probs = [[0.1, 0, 0, 0, 0, 0.9], *confident(0.8, 0.6, 0.3)]
    assert run(probs, steps=4, remasking="end_penalty").commit_step[0].tolist() == [2, 0, 1, 3]


def test_remdm_masks_again_at_its_rate_and_keeps_pace():
    rows = run(confident(0.9, 0.8, 0.7, 0.6), steps=2, remasking="remdm(eta=0.3)")
    assert ((rows.commit_step >= 0).sum(1) == 2).all()
    undone = rows.commit_step[:, 0] < 0
    assert abs(undone.mean() - 0.3) < 0.025 and (rows.tokens[undone, 0] == 4).all()
    assert run(confident(0.9), steps=4, remasking="remdm(eta=1)").done.all()


@pytest.mark.parametrize("cache", [None, "dual"])
def test_stopping_early_stays_exact_when_tokens_are_masked_again(llada, reference_prompts, cache):
    sampler = BASE.replace(
        remasking="remdm(eta=0.5)", temperature=2, end_tokens_last=False, cache=cache
    )
    short = dlmjax.generate(llada, reference_prompts[:6], sampler)
    full = dlmjax.generate(llada, reference_prompts[:6], sampler.replace(stop_at_end=False))
    assert sum(g.forwards for g in short) < sum(g.forwards for g in full)
    for cut, whole in zip(short, full, strict=True):
        assert cut.tokens == whole.tokens[: len(cut.tokens)]
        assert cut.commit_step == whole.commit_step[: len(cut.tokens)]
    with pytest.raises(DlmjaxError, match="might never end"):
        resolve_for(llada, sampler.replace(threshold=0.9))


def test_infilling_a_window_of_masks_is_generating(model, reference_prompts):
    sampler = BASE.replace(temperature=0)
    [expected] = dlmjax.generate(model, reference_prompts[0], sampler)
    assert dlmjax.infill(model, reference_prompts[0], sampler=sampler) == expected


def test_spans_in_a_prompt_and_a_response_are_filled_from_the_models_logits(model):
    prompt, response = (
        "The<mask:1> met the baker.",
        "<mask:2> that the answer is \\boxed{<mask:1>}.",
    )
    sampler = Sampler(block_length=8, temperature=0, schedule="even")
    got = dlmjax.infill(model, prompt, response, sampler)
    tokens, steps = np.array(got.tokens), np.array(got.commit_step)
    assert (steps >= 0).sum() == got.forwards == 4
    assert " met the baker." in got.text and got.text.endswith("}.")
    for position in np.flatnonzero(steps >= 0):
        canvas = np.where(steps >= steps[position], model.config.mask_id, tokens)
        assert model.logits(canvas)[position].argmax() == tokens[position]


@pytest.mark.parametrize(
    ("response", "message"), [("No spans.", "nothing to fill"), ("<mask:999999>", "the limit is")]
)
def test_bad_templates(llada, response, message):
    with pytest.raises(DlmjaxError, match=message):
        dlmjax.infill(llada, "Hi", response)


def test_a_trace_shows_each_step_and_keeps_text_as_text():
    generation = Generation("", [1, 2, 3], [3, -1, 0], 2, ["<b>", "[red]", "\x1b[2J"])
    console = Console(file=io.StringIO(), markup=False)
    generation.replay(console)
    assert console.file.getvalue() == "   0 ░[red]\\x1b[2J\n   3 <b>[red]\\x1b[2J\n"
    page = generation._repr_html_()
    assert 'title="step 3"' in page and "&lt;b&gt;" in page and "<b>" not in page


@pytest.mark.parametrize(
    ("steps", "share"),
    [([0, 1, 2, 3, 4, 5], 1), ([5, 4, 3, 2, 0, 1], 0), ([0, 3, 9, 9, 3, 9], 0.75)],
)
def test_when_the_answer_was_committed(steps, share):
    assert answer_step_share(["So", " it", " \\boxed", "{(", "1", ")}"], steps, "xyz") == share
    assert answer_step_share(["\\boxed{", "1", "}"], steps[:3], "xyz") is None


@pytest.mark.parametrize(
    ("field", "name", "old"),
    [
        ("remasking", "near_the_known", "near_the_known@4cdbfb6f"),
        ("remasking", "stable_first(bonus=2)", "stable_first@165d57b9(bonus=2.0)"),
        ("remasking", "undoing", "undoing@26c1c5a6"),
        ("schedule", "doubling", "doubling@3028c62f"),
    ],
)
def test_a_rule_keeps_the_label_that_version_0_1_stored(llada, field, name, old):
    cell = resolve_for(llada, Sampler(**{field: f"{FIXTURES}/stored/inputs/rules.py:{name}"}))
    assert with_stored_labels(cell, json.dumps([old]), 512).as_dict()[field] == old
    assert with_stored_labels(cell, json.dumps([old.replace("@", "@0")]), 512) == cell
