import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import FIXTURES
from hypothesis import given, settings
from hypothesis import strategies as st

import dlmjax
from dlmjax import DlmjaxError, Sampler
from dlmjax.models import devices
from dlmjax.models.batch_limits import width_multiple
from dlmjax.models.batch_sizer import BatchSizer
from dlmjax.sampling import sizing, stages
from dlmjax.sampling.cells import most_tokens, resolve
from dlmjax.sampling.engine import Engine
from dlmjax.sampling.generation import resolve_for
from dlmjax.sampling.pool import Pool
from dlmjax.sampling.program import Program
from dlmjax.workflows.bench.subjects import DREAM_7B, one_device

BASE = Sampler(window=64, block_length=8, tokens_per_step=2)


@pytest.fixture
def prompts(reference_prompts):
    return reference_prompts[:6]


@pytest.fixture
def noisy(model):
    """A sampler that is random in both its tokens and their order."""
    return BASE.replace(remasking=model.config.family.grid["remasking"][1], temperature=1)


def run(model, prompts, *samplers):
    engine = Engine(model.network, model.mesh)
    ids = [np.array(each) for each in model.tokenizer.encode_turns(prompts)]
    cells = [resolve_for(model, sampler) for sampler in samplers]
    return engine.usage, sorted(engine.run(ids, cells, prompts), key=lambda r: (r.cell, r.prompt))


@pytest.mark.parametrize("cache", [None, "prefix"])
def test_a_response_is_independent_of_batch_order_and_padding(model, prompts, noisy, cache):
    sampler = noisy.replace(cache=cache)
    together = dlmjax.generate(model, prompts, sampler)
    assert len({g.text for g in together}) > 1
    assert dlmjax.generate(model, prompts, sampler, batch_size=1) == together
    crowd = ["The miner met the baker. " * 12, *prompts[::-1]]
    assert dlmjax.generate(model, crowd, sampler, batch_size=4)[:0:-1] == together


def test_seeds_and_repeats_give_other_samples(model, prompts, noisy):
    first, second = (dlmjax.generate(model, [prompts[0]] * 6, noisy, seed) for seed in (0, 1))
    assert len({tuple(g.commit_step) for g in first + second}) == 12


@settings(max_examples=12)
@given(
    seed=st.integers(0, 2**70),
    tokens_per_step=st.sampled_from([1, 2, 4, 8]),
    temperature=st.sampled_from([0, 0.7, 3]),
    random_order=st.booleans(),
)
def test_stopping_at_the_end_cuts_the_full_run(
    model, reference_prompts, seed, tokens_per_step, temperature, random_order
):
    rule = model.config.family.grid["remasking"][random_order]
    sampler = BASE.replace(tokens_per_step=tokens_per_step, temperature=temperature, remasking=rule)
    stopped = dlmjax.generate(model, reference_prompts[:6], sampler, seed)
    full = dlmjax.generate(model, reference_prompts[:6], sampler.replace(stop_at_end=False), seed)
    steps = 8 // tokens_per_step
    for short, whole in zip(stopped, full, strict=True):
        ends = np.flatnonzero(np.isin(whole.tokens, model.config.end_ids))
        length = ends[0] + 1 if ends.size else 64
        assert short.tokens == whole.tokens[:length]
        assert short.commit_step == whole.commit_step[:length]
        assert short.text == model.tokenizer.decode(whole.tokens[:length])
        assert model.config.mask_id not in whole.tokens
        assert [step // steps for step in whole.commit_step] == [i // 8 for i in range(64)]
        assert whole.forwards == len(set(whole.commit_step))
        assert short.forwards == len({s for s in whole.commit_step if s <= max(short.commit_step)})


def test_new_numbers_compile_nothing(model, prompts, compilations):
    first = BASE.replace(temperature=0, top_p=0.5, window=32)
    dlmjax.generate(model, prompts, first)
    assert compilations
    compilations.clear()
    changes = [{"tokens_per_step": 1}, {"tokens_per_step": 4}, {"temperature": 0.8}, {"top_p": 0.7}]
    changes += [{"order_temperature": 1}, {"end_tokens_last": False}, {"stop_at_end": False}]
    for seed, change in enumerate(changes):
        dlmjax.generate(model, prompts, first.replace(**change), seed)
    assert compilations == []


def test_a_prompt_of_another_length_compiles_nothing(tiny_model, compilations):
    dlmjax.generate(tiny_model("llada"), [[7] * 35], BASE)
    compilations.clear()
    dlmjax.generate(tiny_model("llada"), [[9] * 60], BASE)
    assert compilations == []


def test_cells_that_are_the_same_run_once(tiny_model, prompts):
    one_step = BASE.replace(tokens_per_step=8, stop_at_end=False)
    usage, responses = run(
        tiny_model("llada"), prompts, one_step, one_step.replace(remasking="random")
    )
    assert usage.forwards == 6 * 8
    tokens = [response.tokens.tolist() for response in responses]
    assert len(tokens) == 12 and tokens[:6] == tokens[6:]


@pytest.mark.parametrize("cache", [None, "prefix", "dual"])
def test_cost_counts_the_tokens_that_a_response_needs(tiny_model, prompts, cache):
    model, sampler = tiny_model("llada"), BASE.replace(cache=cache, stop_at_end=False)
    usage, [response] = run(model, prompts[:1], sampler)
    canvas = 38 + 64
    expected = {
        None: 32 * canvas,
        "prefix": 8 * canvas + 3 * sum(range(8, 65, 8)),
        "dual": 8 * (canvas + 24),
    }
    assert response.tokens_run == expected[cache]
    assert most_tokens(resolve_for(model, sampler), 38, model.config.family) == expected[cache]
    assert 1 <= usage.tokens_run / usage.tokens_needed < 1.03


def test_launching_exact_steps_reads_nothing_back_from_the_device(model, prompts, monkeypatch):
    launch, launched = Pool._launch, []

    def guarded(pool, batch):
        with monkeypatch.context() as patch:
            # On a CPU, NumPy reads an array's buffer without any Python call, so wrap the results.
            patch.setattr(stages, "full_step", unreadable(stages.full_step))
            state = launch(pool, batch)
        launched.append(len(batch))
        return jax.tree.map(lambda leaf: leaf.array, state)

    monkeypatch.setattr(Pool, "_launch", guarded)
    monkeypatch.setattr(sizing, "chunk_steps", lambda *_: 3)
    dlmjax.generate(model, prompts, BASE)
    assert launched


class Unreadable:
    def __init__(self, array):
        self.array = array

    def __array__(self, *_, **__):
        pytest.fail("the host waited for the device")

    __bool__ = __int__ = __index__ = block_until_ready = copy_to_host_async = __array__


def unreadable(step):
    def wrapped(network, state, *rest):
        state = jax.tree.map(lambda leaf: getattr(leaf, "array", leaf), state)
        return jax.tree.map(Unreadable, step(network, state, *rest))

    return wrapped


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llada", {"temperature": 1, "top_p": 0.95, "cfg_scale": 1}),
        ("dream", {"temperature": 1, "order_temperature": 0.5, "stop_at_end": False}),
    ],
)
def test_a_long_job_forms_logits_for_masks_alone(
    tiny_model, prompts, monkeypatch, family, settings
):
    model, sampler = tiny_model(family), Sampler(window=30, block_length=30, **settings)
    expected = dlmjax.generate(model, prompts, sampler, batch_size=3)
    advance, formed = stages._head_and_step, set()

    def recording(head, hidden, *rest):
        formed.add(hidden.shape[1])
        return advance(head, hidden, *rest)

    monkeypatch.setattr(stages, "_head_and_step", recording)
    monkeypatch.setattr(sizing, "_COMPILES_TO_SKIP", 0)
    assert dlmjax.generate(model, prompts, sampler, batch_size=3) == expected
    assert formed == {30, 24, 16, 8}


def test_only_a_long_job_whose_rule_allows_it_skips_committed_positions():
    def skips(forwards=1e6, **settings):
        cell = resolve(
            Sampler(**settings), DREAM_7B.replace(vocab_size=64), DREAM_7B.family.sampler
        )
        return sizing.should_skip_committed(Program.of(cell), DREAM_7B, one_device(), forwards)

    assert skips() and skips(remasking="entropy_bounded")
    assert not skips(forwards=100)
    assert not skips(block_length=32)
    assert not skips(remasking="remdm")
    assert not skips(remasking=lambda step: jnp.roll(step.confidence, 1))
    assert not skips(schedule=dlmjax.Schedule(lambda step: step.probs.argmax(), needs_model=True))


@pytest.mark.parametrize("stage", ["launch", "collect"])
def test_running_out_of_memory_halves_the_batch(tiny_model, prompts, monkeypatch, capsys, stage):
    model = tiny_model("llada")
    expected = dlmjax.generate(model, prompts * 2, BASE)
    owner, name, at = (stages, "full_step", 1) if stage == "launch" else (jax, "device_get", 0)
    original = getattr(owner, name)

    def limited(*arguments):
        if len(getattr(arguments[at], "done", ())) > 1:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return original(*arguments)

    monkeypatch.setattr(owner, name, limited)
    assert dlmjax.generate(model, prompts * 2, BASE, batch_size=4) == expected
    assert "continuing with batches of 1." in capsys.readouterr().err


def test_the_batch_follows_free_memory(monkeypatch):
    family, mesh = DREAM_7B.family, one_device()
    program = Program.of(resolve(Sampler(cache="dual", block_length=8), DREAM_7B, family.sampler))
    dtype, sizes = np.dtype("bfloat16"), []
    for gigabytes in (0.1, 4, 100):
        monkeypatch.setattr(devices, "free_memory", lambda device, free=gigabytes: free * 1e9)
        sizes.append(sizing.batch_rows(program, DREAM_7B, dtype, BatchSizer.on(mesh), [170] * 1000))
    assert 1 == sizes[0] < sizes[1] < sizes[2]
    assert (
        sizes[1] * sizing.row_bytes(program, DREAM_7B, dtype, 432) < 4e9 - 2e9
    )  # the head in float32


@given(st.lists(st.integers(1, 400), min_size=1, max_size=60), st.integers(1, 16))
def test_every_width_holds_its_prompts_and_a_batch_of_them(lengths, rows):
    widths = sizing.prompt_widths(lengths, rows)
    assert (widths >= lengths).all()
    assert np.unique(widths, return_counts=True)[1].min() >= min(rows, len(lengths))


def test_only_a_long_job_repays_fine_widths():
    multiples = [width_multiple(DREAM_7B, one_device(), rows) for rows in (1, 30, 10**6)]
    assert multiples == [32, 16, 8]


def test_non_finite_logits_stop_the_run(prompts):
    model = dlmjax.load(FIXTURES / "llada-tiny")
    weight = model.network.layers[1].mlp.down.weight
    weight[...] = weight[...].at[0, 0].set(np.inf)
    with pytest.raises(DlmjaxError, match="not finite"):
        dlmjax.generate(model, prompts, BASE)


def test_fp8_is_close_to_exact_and_leaves_the_model_alone(model, prompts):
    sampler = BASE.replace(temperature=0)
    exact = dlmjax.generate(model, prompts, sampler)
    rounded = dlmjax.generate(model, prompts, sampler.replace(fp8=True))
    assert rounded != exact
    assert all("\\boxed{" in g.text for g in rounded)
    assert dlmjax.generate(model, prompts, sampler) == exact


def test_the_causal_control_equals_one_forward_per_token(causal_model, prompts):
    sampler = Sampler(window=8, stop_at_end=False)
    generations = dlmjax.generate(causal_model, prompts[:3], sampler)
    for ids, got in zip(causal_model.tokenizer.encode_turns(prompts[:3]), generations, strict=True):
        assert causal_model.logits(ids + got.tokens)[-8:].argmax(-1).tolist() == got.tokens
        assert dataclasses.astuple(got)[2:4] == (list(range(8)), 8)


@pytest.mark.parametrize(
    "setting", ["block_length=8", "remasking=random", "cache=dual", "cfg_scale=1"]
)
def test_the_causal_control_refuses_diffusion_settings(causal_model, setting):
    name, value = setting.split("=")
    with pytest.raises(DlmjaxError, match=f"{name} is a diffusion setting"):
        dlmjax.generate(causal_model, "Hi", Sampler(**{name: value}))


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "non-empty"),
        ([512], "outside 0 to 511"),
        ([1.5], "token ids"),
        ("a " * 4000, "too long"),
    ],
)
def test_bad_prompts(tiny_model, prompt, message):
    with pytest.raises(DlmjaxError, match=message):
        dlmjax.generate(tiny_model("llada"), [prompt])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"block_length": 24}, "block_length 24 does not divide window 256"),
        ({"tokens_per_step": 3}, "tokens_per_step 3 does not divide block_length 32"),
        ({"remasking": "low_confidense"}, "did you mean 'low_confidence'"),
        ({"schedule": "steep"}, "unknown schedule"),
        ({"temperature": float("nan")}, "temperature must be a finite number"),
        ({"top_p": 0}, "top_p must be above 0"),
        ({"top_k": 0}, "top_k must be 1 or more"),
        ({"window": 10**9}, "window must be at most 4096"),
        ({"window": 1.5}, "whole number"),
        ({"cache": "full"}, "unknown cache"),
    ],
)
def test_bad_samplers(tiny_model, fields, message):
    with pytest.raises(DlmjaxError, match=message):
        dlmjax.generate(tiny_model("llada"), "Hi", Sampler(**fields))
