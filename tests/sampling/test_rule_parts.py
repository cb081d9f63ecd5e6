"""Adjusting, allowing, rewriting and finishing; state across blocks; and parameters."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sample_items import item_records
from test_step import END, MASK, confident, run

import dlmjax
from dlmjax import DlmjaxError, Rule, Sampler
from dlmjax.sampling.generation import resolve_for

PROBS = confident(0.95, 0.6, 0.7, 0.91)
SHORT = Sampler(window=16, block_length=8, stop_at_end=False)


def confidence(step):
    return step.confidence


@pytest.fixture
def llada(tiny_model):
    return tiny_model("llada")


def test_adjusted_logits_are_drawn_from_even_when_one_step_fills_the_block(llada):
    only = Rule(confidence, adjust=lambda s: jnp.where(jnp.arange(512) == 9, s.logits, -jnp.inf))
    [got] = dlmjax.generate(llada, "Hi", SHORT.replace(remasking=only, tokens_per_step=8))
    assert got.tokens == [9] * 16


def test_a_threshold_respects_what_is_kept_out_and_the_block_still_ends():
    late = Rule(confidence, allow=lambda step: (step.positions > 0) | (step.index >= 9))
    rows = run(PROBS, steps=4, remasking=late, threshold=0.9)
    assert rows.done.all() and rows.commit_step[0].tolist() == [3, 2, 1, 0]


def test_rewriting_goes_on_until_nothing_changes_or_its_steps_run_out():
    counting = Rule(confidence, rewrite=lambda step: jnp.minimum(step.tokens + 1, 2))
    rows = run(PROBS, steps=9, remasking=counting, tokens_per_step=4)
    assert rows.tokens[0].tolist() == rows.commit_step[0].tolist() == [2] * 4
    assert rows.done.all() and rows.forwards[0] == 4
    rows = run(PROBS, steps=9, remasking=counting, tokens_per_step=4, edit_steps=1)
    assert rows.tokens[0].tolist() == [1] * 4 and rows.forwards[0] == 2


def test_the_edit_threshold_rewrites_only_above_it():
    probs = [[0.8, 0.2, 0, 0, 0, 0]] * 4
    settings = {"temperature": 1, "tokens_per_step": 4, "edit_steps": 1}
    assert (run(probs, 2, edit_threshold=0.9, **settings).tokens == 1).mean() == pytest.approx(
        0.2, 0.1
    )
    assert (run(probs, 2, edit_threshold=0.5, **settings).tokens == 1).mean() == pytest.approx(
        0.04, 0.2
    )


def test_finishing_commits_the_block_and_ends_the_response():
    early = Rule(confidence, finish=lambda step: step.index == 1)
    rows = run(PROBS, steps=2, remasking=early, window=8, block_length=4)
    assert rows.done.all() and rows.tokens[0].tolist() == [0] * 4 + [END] * 4
    assert rows.commit_step[0].tolist() == [0] + [1] * 7


def test_state_lasts_across_blocks_and_is_shaped_by_the_vocabulary():
    unrepeated = Rule(
        lambda step: -step.positions,
        adjust=lambda step: step.logits - 1000 * step.state,
        start=lambda step: jnp.zeros_like(step.logits[0]),
        update=lambda step: step.state.at[step.tokens].add(step.commit),
    )
    probs = [0.4, 0.3, 0.15, 0.1, 0, 0.05]
    rows = run(probs, steps=6, remasking=unrepeated, window=8, block_length=4)
    assert rows.tokens[0].tolist() == [0, 1, 2, 3, END, 0, MASK, MASK]


def test_a_step_shows_the_prompt_and_the_whole_canvas(llada):
    def copy(step):
        """The prompt backwards, and then the canvas's first block again."""
        backwards = step.prompt[jnp.sum(step.prompt >= 0) - 1 - step.positions]
        wanted = jnp.where(step.positions < 8, backwards, step.canvas[step.positions - 8])
        return 1.0 * (jnp.arange(512) == wanted[:, None])

    prompts = [list(range(10, 20)), list(range(30, 70))]
    got = dlmjax.generate(llada, prompts, SHORT.replace(remasking=Rule(confidence, adjust=copy)))
    assert [each.tokens for each in got] == [prompt[:-9:-1] * 2 for prompt in prompts]


POLICY = Rule(
    lambda step: step.params["layers"][0][step.positions] * step.params["scale"],
    params={"layers": [np.arange(8, dtype=np.float32)], "scale": 1},
    name="my policy",
)


def test_array_params_compile_nothing_and_a_run_records_their_hash(llada, tmp_path, compilations):
    same = {"data": pd.DataFrame(item_records(1)), "out": tmp_path / "run", "window": 8}
    same |= {"block_length": 8, "tokens_per_step": 1, "end_tokens_last": False}
    dlmjax.sweep(llada, remasking=POLICY, **same)
    compilations.clear()
    reverse = POLICY.replace(params=POLICY.params | {"layers": [-POLICY.params["layers"][0]]})
    names = dlmjax.sweep(llada, remasking=[POLICY, reverse], **same).cells()["remasking"]
    assert compilations == [] and names.nunique() == 2
    assert names.str.fullmatch(r"my policy@\w{8}\(layers=\w{8}, scale=1.0\)").all()
    sampler = Sampler(window=8, end_tokens_last=False, stop_at_end=False)
    orders = [
        dlmjax.generate(llada, "Hi", sampler.replace(remasking=r))[0] for r in (POLICY, reverse)
    ]
    assert [each.commit_step for each in orders] == [[*range(7, -1, -1)], [*range(8)]]


def test_saved_params_come_back_under_the_same_label(llada, tmp_path):
    def label(rule):
        return resolve_for(llada, Sampler(window=8, remasking=rule)).remasking.label

    trained = POLICY.replace(params={"layers": [jnp.ones(8) / 3], "scale": 0.1})
    POLICY.save(tmp_path / "policy")
    trained.save(tmp_path / "policy")
    assert label(POLICY.load(tmp_path / "policy")) == label(trained) != label(POLICY)
    with pytest.raises(DlmjaxError, match=r"layers.0 is \(8,\) in .* and \(3,\) in the rule"):
        POLICY.replace(params={"layers": [np.ones(3)], "scale": 1}).load(tmp_path / "policy")
    with pytest.raises(DlmjaxError, match="not empty"):
        POLICY.save(tmp_path)
    for path in (tmp_path / "policy").rglob("manifest.ocdbt"):
        path.write_bytes(b"")
    with pytest.raises(DlmjaxError, match="damaged"):
        POLICY.load(tmp_path / "policy")


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"adjust": lambda step: step.logits[0]}, r"must return logits .* not float32\[512\]"),
        ({"adjust": lambda step: step.logits * jnp.nan}, "gave logits that are not finite"),
        ({"allow": lambda step: step.positions < 0}, "never finishes"),
        ({"rewrite": lambda step: step.tokens + 512}, "outside the vocabulary"),
        ({"finish": lambda step: step.masked}, "must return true or false"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(parts, message):
    [part] = parts
    with pytest.raises(
        DlmjaxError, match=rf"`{part}` at .*test_rule_parts.py, line \d+ .*{message}"
    ):
        dlmjax.check_rule(Rule(confidence, **parts))


def test_an_adjustment_that_fails_only_on_the_real_model_is_named_too(llada):
    late = Rule(confidence, adjust=lambda step: step.logits / (step.positions[0] < 8) * 0)
    with pytest.raises(DlmjaxError, match=r"`adjust` at .*test_rule_parts.py, line \d+ gave"):
        dlmjax.generate(llada, "Hi", SHORT.replace(remasking=late))
