"""Agreement with the outputs of the official LLaDA, Dream and Fast-dLLM code."""

import json

import numpy as np
import pytest
from conftest import FIXTURES
from safetensors.numpy import load_file

import dlmjax
from dlmjax.sampling.engine import Engine
from dlmjax.sampling.generation import resolve_for


def read_lines(name):
    return [json.loads(line) for line in (FIXTURES / name).read_text().splitlines()]


def check(case, tokens, commit_step, forwards):
    assert list(tokens) == case["tokens"], case["sampler"]
    if "commit_step" in case:
        assert list(commit_step) == case["commit_step"], case["sampler"]
    if "max_forwards" in case:
        assert forwards <= case["max_forwards"], case["sampler"]


def test_logits(model, family):
    expected = load_file(FIXTURES / f"{family}-expected/logits.safetensors")
    prompts = [name for name in expected if name.startswith("ids.")]
    assert prompts
    for name in prompts:
        logits = model.logits(expected[name])
        assert logits.shape == (len(expected[name]), 512)
        np.testing.assert_allclose(logits[-32:], expected[name.replace("ids", "logits")], atol=1e-4)


def test_prompts_are_encoded_as_the_official_code_does(model, family):
    cases = read_lines(f"{family}-expected/generations.jsonl")
    encoded = model.tokenizer.encode_turns([case["prompt"] for case in cases])
    assert encoded == [case["prompt_ids"] for case in cases]


def test_each_generation_alone(model, family):
    for case in read_lines(f"{family}-expected/generations.jsonl"):
        [got] = dlmjax.generate(model, [case["prompt"]], dlmjax.Sampler(**case["sampler"]))
        check(case, got.tokens, got.commit_step, got.forwards)


def test_all_generations_in_batches_of_mixed_lengths_and_settings(model, family):
    cases = read_lines(f"{family}-expected/generations.jsonl")
    prompts = [np.array(case["prompt_ids"]) for case in cases]
    cells = [resolve_for(model, dlmjax.Sampler(**case["sampler"])) for case in cases]
    engine = Engine(model.network, model.mesh, batch_size=4)
    responses = list(
        engine.run(prompts, cells, [""] * len(cases), 0, np.eye(len(cases), dtype=bool))
    )
    assert sorted(response.prompt for response in responses) == list(range(len(cases)))
    for response in responses:
        check(cases[response.prompt], response.tokens, response.commit_step, response.forwards)


@pytest.mark.hub
def test_smollm2_equals_greedy_decoding_in_transformers():
    model = dlmjax.load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    cases = read_lines("smollm2-expected.jsonl")
    prompts = [case["prompt"] for case in cases]
    assert model.tokenizer.encode_turns(prompts) == [case["prompt_ids"] for case in cases]
    generations = dlmjax.generate(model, prompts, dlmjax.Sampler(window=24))
    for case, got in zip(cases, generations, strict=True):
        assert got.tokens == case["tokens"]
        assert got.commit_step == list(range(len(got.tokens)))
        first = model.logits([*case["prompt_ids"], 0])[-1]
        assert np.argsort(-first)[:5].tolist() == case["first_top5_ids"]
        np.testing.assert_allclose(np.sort(first)[:-6:-1], case["first_top5_logits"], atol=1e-4)
