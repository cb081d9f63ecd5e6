"""The pure denoiser, alone and inside JAX's transformations."""

import json

import jax
import numpy as np
import pytest
from conftest import FIXTURES
from jax.sharding import PartitionSpec

import dlmjax
from dlmjax import Denoiser, DlmjaxError, Sampler
from dlmjax.sampling.program import Program

NOISY = Sampler(window=16, block_length=8, tokens_per_step=2, temperature=1, remasking="random")


@pytest.fixture(scope="module")
def noisy(tiny_model, reference_prompts):
    model = tiny_model("llada")
    denoiser = Denoiser(model, NOISY.replace(stop_at_end=False))
    return denoiser, model.network, *denoiser.encode(reference_prompts[:4])


def test_every_reference_generation_comes_out_of_one_compiled_loop(model, family, monkeypatch):
    # One length of loop, so that cases which differ only in their pace share a program.
    monkeypatch.setattr(Denoiser, "max_steps", property(lambda self: self.sampler.window))
    lines = (FIXTURES / f"{family}-expected/generations.jsonl").read_text().splitlines()
    cases = [json.loads(line) for line in lines]
    width = max(len(case["prompt_ids"]) for case in cases)
    for case in cases:
        denoiser, ids = Denoiser(model, Sampler(**case["sampler"])), case["prompt_ids"]
        padded = np.array([ids + [7] * (width - len(ids))])
        state, _ = denoiser.run(model.network, padded, [len(ids)], jax.random.key(0))
        [got] = denoiser.decode(state)
        assert got.tokens == case["tokens"], case["sampler"]
        assert got.commit_step == case.get("commit_step", got.commit_step), case["sampler"]
        assert got.forwards <= case.get("max_forwards", got.forwards)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llada", {"fp8": True}),
        ("dream", {"remasking": "origin", "cache": "dual", "top_k": 5}),
        ("causal", {}),
    ],
)
def test_the_engines_keys_give_the_engines_tokens(
    tiny_model, causal_model, reference_prompts, family, settings
):
    is_causal, prompts = family == "causal", reference_prompts[:4]
    model = causal_model if is_causal else tiny_model(family)
    sampler = Sampler(window=16, temperature=2) if is_causal else NOISY.replace(**settings)
    denoiser = Denoiser(model, sampler)
    ids, lengths = denoiser.encode(prompts)
    state, _ = jax.jit(denoiser.run)(model.network, ids, lengths, denoiser.keys(ids, lengths, 3))
    assert denoiser.decode(state) == dlmjax.generate(model, prompts, sampler, seed=3)


def test_a_loop_of_steps_is_a_run(noisy):
    denoiser, network, *prompts = noisy
    final, infos = denoiser.run(network, *prompts, jax.random.key(1))
    state = denoiser.init(network, *prompts, jax.random.key(1))
    for index in range(denoiser.max_steps):
        assert not state.done.any()
        state, info = denoiser.step(network, state)
        assert (info.commit == infos.commit[index]).all() and info.commit.sum() == 4 * 2
    assert state.done.all() and (state.tokens == final.tokens).all()
    after, info = denoiser.step(network, state)
    assert not info.active.any() and (after.tokens == state.tokens).all()


def test_vmap_over_keys(noisy):
    denoiser, network, *prompts = noisy
    keys = jax.random.split(jax.random.key(0), 2)
    states, _ = jax.vmap(lambda key: denoiser.run(network, *prompts, key))(keys)
    assert (states.tokens[0] != states.tokens[1]).any()
    assert (states.tokens[1] == denoiser.run(network, *prompts, keys[1])[0].tokens).all()


@pytest.mark.environment(JAX_NUM_CPU_DEVICES="2")
def test_shard_map_over_rows(noisy):
    denoiser, network, ids, lengths = noisy
    keys, mine = denoiser.keys(ids, lengths), PartitionSpec("mine")
    mesh = jax.make_mesh((2,), ("mine",), (jax.sharding.AxisType.Auto,))
    run = jax.shard_map(
        lambda *inputs: denoiser.run(*inputs)[0].tokens,
        mesh=mesh,
        in_specs=(PartitionSpec(), mine, mine, mine),
        out_specs=mine,
    )
    tokens = jax.jit(run)(jax.device_get(network), ids, lengths, keys)
    assert tokens.tolist() == denoiser.run(network, ids, lengths, keys)[0].tokens.tolist()


def test_other_numbers_are_the_same_program(tiny_model):
    samplers = NOISY, NOISY.replace(temperature=0.5, tokens_per_step=4)
    first, second = (Program.of(Denoiser(tiny_model("llada"), s).sampler) for s in samplers)
    assert first == second


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"network": "demo"}, "must be `model.network`"),
        ({"key": 0}, "jax.random.key"),
        ({"lengths": [3]}, r"lengths \[rows\]"),
        ({"lengths": [0, 3]}, "from 1 to 3"),
        ({"prompt_ids": [[1, 2, 9999], [1, 2, 3]]}, "outside 0 to 511"),
    ],
)
def test_bad_arguments(noisy, change, message):
    arguments = {"network": noisy[1], "prompt_ids": [[1, 2, 3]] * 2, "lengths": [3, 2]}
    with pytest.raises(DlmjaxError, match=message):
        noisy[0].init(**arguments | {"key": jax.random.key(0)} | change)
