"""Decoding with an exact cache: block-causal models, and the causal controls."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import FIXTURES

import dlmjax
from dlmjax import Denoiser, DlmjaxError, Rule, Sampler
from dlmjax.models import batch_limits
from dlmjax.sampling import stages
from dlmjax.sampling.engine import Engine
from dlmjax.sampling.generation import resolve_for

NOISY = Sampler(window=16, block_length=4, tokens_per_step=2, temperature=1.5)


def cases_of(family):
    lines = (FIXTURES / f"{family}-expected/generations.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


@pytest.fixture
def sdar(tiny_model):
    return tiny_model("sdar")


@pytest.fixture
def prompts():
    """Their lengths leave every tail that a block of four can have."""
    ids = cases_of("sdar")[0]["prompt_ids"]
    return [ids[start:] for start in range(7)]


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("family", ["sdar", "sdar-moe", "llada2", "llada-moe", "qwen3", "llama3"])
def test_the_makers_generations_alone_and_in_mixed_batches(tiny_model, family, batch_size):
    model, cases = tiny_model(family), cases_of(family)
    prompts = [np.array(case["prompt_ids"]) for case in cases]
    assert model.tokenizer.encode_turns([c["prompt"] for c in cases]) == [*map(list, prompts)]
    cells = [resolve_for(model, Sampler(**case["sampler"])) for case in cases]
    engine = Engine(model.network, model.mesh, batch_size, forwards=1)
    responses = list(engine.run(prompts, cells, [""] * len(cases), 0, np.eye(len(cases)) > 0))
    assert len(responses) == len(cases)
    for got in responses:
        case, steps = cases[got.prompt], got.commit_step.tolist()
        assert got.tokens.tolist() == case["tokens"], case["sampler"]
        assert steps == case.get("commit_step", steps), case["sampler"]


def test_the_compiled_loop_gives_the_makers_edited_generation(tiny_model):
    model = tiny_model("llada2")
    case = next(case for case in cases_of("llada2") if "edit_threshold" in case["sampler"])
    denoiser = Denoiser(model, Sampler(**case["sampler"]))
    state, _ = denoiser.run(model.network, *denoiser.encode(case["prompt"]), jax.random.key(0))
    [got] = denoiser.decode(state)
    assert (got.tokens, got.commit_step) == (case["tokens"], case["commit_step"])


def test_refilled_rows_equal_the_compiled_loops(sdar, prompts, monkeypatch):
    denoiser = Denoiser(sdar, NOISY)
    ids, lengths = denoiser.encode(prompts)
    state, _ = denoiser.run(sdar.network, ids, lengths, denoiser.keys(ids, lengths))
    assert denoiser.decode(state) == dlmjax.generate(sdar, prompts, NOISY, batch_size=3)
    monkeypatch.setattr(batch_limits, "CPU_LIMITS", batch_limits.GPU_LIMITS)
    assert denoiser.decode(state) == dlmjax.generate(sdar, prompts, NOISY, batch_size=3)


def test_experts_skip_committed_tokens_only_if_the_rule_never_reads_them(tiny_model, prompts):
    def beside_doubt(step):
        return jnp.roll(step.entropy, 1)

    model = tiny_model("llada2")
    for sampler in (NOISY, NOISY.replace(remasking=beside_doubt)):
        denoiser = Denoiser(model, sampler)
        ids, lengths = denoiser.encode(prompts)
        state, _ = denoiser.run(model.network, ids, lengths, denoiser.keys(ids, lengths))
        assert denoiser.decode(state) == dlmjax.generate(model, prompts, sampler, batch_size=3)


def test_a_row_that_ends_early_gives_up_its_slot(sdar, prompts):
    cells = [resolve_for(sdar, NOISY.replace(tokens_per_step=n, stop_at_end=False)) for n in (1, 4)]
    engine, ids = Engine(sdar.network, sdar.mesh, 3, forwards=1), [np.array(prompts[0])] * 8
    forwards = [got.forwards for got in engine.run(ids, cells, list("abcdefgh"))]
    prefills = len(forwards) * 64
    steps = (engine.usage.tokens_run - prefills) / (3 * 4)
    assert min(forwards) < max(forwards) / 2 and steps < 16 / 3 * max(forwards) * 1.1


def test_running_out_of_memory_starts_the_rows_again(sdar, prompts, monkeypatch):
    expected, step = dlmjax.generate(sdar, prompts, NOISY, batch_size=3), stages.cached_step

    def limited(network, state, *rest):
        if len(state.done) > 1 and state.forwards.any():
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return step(network, state, *rest)

    monkeypatch.setattr(stages, "cached_step", limited)
    assert dlmjax.generate(sdar, prompts, NOISY, batch_size=3) == expected


@pytest.mark.parametrize("cfg_scale", [0, 1])
def test_infilling_reads_the_models_logits_without_a_cache(sdar, cfg_scale):
    sampler = Sampler(block_length=4, temperature=0, cfg_scale=cfg_scale)
    template = "<mask:2> and so it follows that the answer is \\boxed{<mask:1>}. That is all of it."
    got = dlmjax.infill(sdar, "Who was late?", template, sampler)
    [prompt] = sdar.tokenizer.encode_turns(["Who was late?"])
    tokens, steps, mask = np.array(got.tokens), np.array(got.commit_step), sdar.config.mask_id
    assert sorted(steps[steps >= 0]) == [0, 1, 2]
    for at in np.flatnonzero(steps >= 0):
        response = np.where(steps >= steps[at], mask, tokens).tolist()
        given, hidden = (sdar.logits(ids + response) for ids in (prompt, [mask] * len(prompt)))
        assert (given + cfg_scale * (given - hidden))[len(prompt) + at].argmax() == tokens[at]


def test_a_rule_sees_positions_and_a_canvas_of_the_window_alone(sdar, prompts):
    def next_number(step):
        wanted = jnp.where(step.positions < 4, 20 + step.positions, step.canvas[step.positions - 4])
        return 100.0 * (jnp.arange(step.logits.shape[1]) == wanted[:, None])

    sampler = NOISY.replace(remasking=Rule(lambda step: step.confidence, adjust=next_number))
    for got in dlmjax.generate(sdar, prompts, sampler, batch_size=3):
        assert got.tokens == [20, 21, 22, 23] * 4


def test_an_approximate_cache_is_refused(sdar):
    with pytest.raises(DlmjaxError, match="exact and always on"):
        dlmjax.generate(sdar, "Hi", Sampler(cache="dual"))


def test_rows_stepped_in_turn_give_the_same_tokens(sdar, prompts, monkeypatch):
    expected = dlmjax.generate(sdar, prompts, NOISY, batch_size=3)
    monkeypatch.setattr(stages, "_MANY_LOGITS", 0)
    assert dlmjax.generate(sdar, prompts, NOISY, batch_size=5) == expected
