"""The families with experts, QK-norm or block-causal attention, against their makers' code."""

import json
import math
import tarfile

import numpy as np
import pytest
from conftest import FIXTURES
from safetensors.numpy import load_file

import dlmjax
from dlmjax.models import model as model_module
from dlmjax.models.checkpoint import Checkpoint
from dlmjax.models.config import read_config
from dlmjax.models.families import QWEN3
from dlmjax.models.tokenizer import Tokenizer
from dlmjax.models.weights import parameter_shapes, stored_tensors


@pytest.fixture(scope="module")
def real_files(public_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    with tarfile.open(public_data / "hub/block-diffusion.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize("name", ["sdar", "sdar-moe", "llada2", "llada-moe", "qwen3", "llama3"])
def test_logits_and_prompts_are_the_makers(tiny_model, name):
    model, expected = tiny_model(name), load_file(FIXTURES / f"{name}-expected/logits.safetensors")
    prompts = [expected[f"ids.{number}"] for number in range(len(expected) // 2)]
    lengths = [len(ids) for ids in prompts]
    batch = model.logits([np.pad(ids, (0, max(lengths) - len(ids))) for ids in prompts], lengths)
    for number, (logits, length) in enumerate(zip(np.asarray(batch), lengths, strict=True)):
        np.testing.assert_allclose(logits[:length][-32:], expected[f"logits.{number}"], atol=1e-4)
    lines = (FIXTURES / f"{name}-expected/generations.jsonl").read_text().splitlines()
    cases = list(map(json.loads, lines))
    encoded = model.tokenizer.encode_turns([case["prompt"] for case in cases])
    assert encoded == [case["prompt_ids"] for case in cases]


@pytest.mark.parametrize(
    "name", ["SDAR-4B-Chat", "SDAR-8B-Chat", "SDAR-30B-A3B-Chat", "LLaDA2.0-mini", "LLaDA2.1-mini"]
)
def test_every_real_tensor_has_a_parameter(real_files, name):
    config = read_config(json.loads((real_files / name / "config.json").read_text()))
    index = json.loads((real_files / name / "model.safetensors.index.json").read_text())
    shapes = {}
    for parameter, shape in parameter_shapes(config).items():
        shapes |= stored_tensors(config, parameter, shape)
    assert shapes.keys() == index["weight_map"].keys()
    # LLaDA2.1 stores its routers' biases in float32.
    biases = 19 * 256 if name == "LLaDA2.1-mini" else 0
    assert 2 * (sum(map(math.prod, shapes.values())) + biases) == index["metadata"]["total_size"]
    assert config.weights == sum(math.prod(shape) for shape in shapes.values() if len(shape) > 1)


def test_arithmetic_counts_only_the_chosen_experts(real_files):
    config = read_config(json.loads((real_files / "SDAR-30B-A3B-Chat/config.json").read_text()))
    unchosen = 48 * (128 - 8) * 3 * 768 * 2048
    assert config.token_flops == 2 * (config.weights - unchosen - 2 * 151936 * 2048)


def test_sdars_real_tokenizer_keeps_mask_text_as_text(real_files):
    model = dlmjax.Model(real_files / "SDAR-4B-Chat", for_planning=True)
    tokenizer, text = model.tokenizer, "a <|MASK|> b"
    assert tokenizer.mask_id == model.config.mask_id == 151669
    assert model.config.end_ids == (151643, 151645)
    for ids in (tokenizer.encode(text), *tokenizer.encode_turns([text])):
        assert 151669 not in ids
        assert text in tokenizer.decode(ids)


def test_qwen3_is_asked_not_to_think(real_files):
    """SDAR has Qwen3's chat template."""
    folder = real_files / "SDAR-4B-Chat"
    qwen, sdar = (
        Tokenizer(folder, each).render([{"role": "user", "content": "Hi"}])
        for each in (QWEN3, None)
    )
    assert qwen == sdar + "<think>\n\n</think>\n\n"


def test_the_mask_is_the_tokenizers_and_the_block_the_configs(altered_checkpoint):
    model = dlmjax.Model(altered_checkpoint("sdar", mask_token_id=None, block_size=16))
    assert model.config.mask_id == 430
    assert model.config.block_length == model.sampler_defaults["block_length"] == 16


def test_a_hub_id_gets_its_presets_setting(monkeypatch):
    monkeypatch.setattr(model_module, "Checkpoint", lambda *_: Checkpoint(FIXTURES / "sdar-tiny"))
    names = ["sdar-4b", "trado-4b", "Gen-Verse/TraDo-4B-Instruct"]
    assert [dlmjax.Model(name).makers_setting["threshold"] for name in names] == [0.85, 0.9, 0.9]


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("llada2", {"expert_capacity": 48}, "expert_capacity"),
        ("llada2", {"score_function": "softmax"}, "score_function"),
        ("llada2", {"n_group": 5}, "of 5 groups"),
        ("llada2", {"num_experts": 16}, "missing tensor .*experts.12"),
        ("llada-moe", {"moe_layer_freq": [0, 1]}, "moe_layer_freq"),
        ("sdar-moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3", {"model_type": "qwen3_moe"}, "qwen3_moe"),
        ("llama3", {"auto_map": {"AutoModel": "modeling.StableDiffcoder"}}, "auto_map"),
        ("llama3", {"rope_scaling": {"rope_type": "llama3"}}, "factor"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(altered_checkpoint, name, change, named):
    with pytest.raises(dlmjax.DlmjaxError, match=named):
        dlmjax.load(altered_checkpoint(name, **change))
