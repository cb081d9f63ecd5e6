import json
import shutil

import numpy as np
import pytest
from conftest import FIXTURES
from safetensors.numpy import load_file, save_file

import dlmjax
from dlmjax import DlmjaxError
from dlmjax.models.adapter_folder import load_adapter
from dlmjax.models.linear import project_each

TENSORS = "adapter_model.safetensors"


def changed_copy(tmp_path, family="dream", tensors=lambda stored: stored, **options):
    folder = shutil.copytree(FIXTURES / f"{family}-peft", tmp_path / "adapter")
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | options))
    save_file(tensors(load_file(folder / TENSORS)), folder / TENSORS)
    return folder


def test_logits_match_peft(model, family):
    expected = load_file(FIXTURES / f"{family}-expected/logits.safetensors")
    tuned = model.with_adapter(FIXTURES / f"{family}-peft")
    prompts = [name for name in expected if name.startswith("ids.")]
    assert prompts
    for name in prompts:
        wanted = expected[name.replace("ids", "peft_logits")]
        np.testing.assert_allclose(tuned.logits(expected[name])[-32:], wanted, atol=1e-4)


def test_export_gives_back_the_same_tensors(family, tmp_path):
    source = FIXTURES / f"{family}-peft"
    dlmjax.export_adapter(source, tmp_path)
    np.testing.assert_equal(load_file(tmp_path / TENSORS), load_file(source / TENSORS))
    assert load_adapter(tmp_path).fingerprint == load_adapter(source).fingerprint
    with pytest.raises(DlmjaxError, match="not empty"):
        dlmjax.export_adapter(source, tmp_path)


def test_an_export_that_was_cut_short_can_be_repeated(tmp_path):
    dlmjax.export_adapter(FIXTURES / "dream-peft", tmp_path)
    (tmp_path / "adapter_config.json").unlink()
    with pytest.raises(DlmjaxError, match="not empty"):
        dlmjax.export_adapter(FIXTURES / "llada-peft", tmp_path)
    dlmjax.export_adapter(FIXTURES / "dream-peft", tmp_path)
    assert load_adapter(tmp_path).rank == 4


def test_another_adapter_shares_the_base_and_compiles_nothing(tiny_model, tmp_path, compilations):
    base, ids = tiny_model("dream"), np.arange(20)
    plain = base.logits(ids)
    first = base.with_adapter(FIXTURES / "dream-peft")
    logits, sampler = first.logits(ids), dlmjax.Sampler(window=8)
    dlmjax.generate(first, [ids], sampler)
    compilations.clear()
    second = first.with_adapter(changed_copy(tmp_path, lora_alpha=3))
    dlmjax.generate(second, [ids], sampler)
    assert not np.allclose(second.logits(ids), logits)
    np.testing.assert_array_equal(second.with_adapter(None).logits(ids), plain)
    assert not compilations
    assert second.adapter.fingerprint != first.adapter.fingerprint
    assert second.adapter.items_seen is None
    weights = [each.network.layers[0].mlp.up.weight.get_raw_value() for each in (base, second)]
    assert weights[0] is weights[1]


def test_a_subset_of_projections_equals_zeros_in_the_rest(tiny_model, tmp_path):
    def subset(stored):
        return {name: tensor for name, tensor in stored.items() if "q_proj" in name}

    def zeroed(stored):
        return {name: tensor * ("q_proj" in name) for name, tensor in stored.items()}

    folders = [changed_copy(tmp_path / f.__name__, tensors=f) for f in (subset, zeroed)]
    models = [tiny_model("dream").with_adapter(each) for each in folders]
    # Stacked with zeros, an adapter's product rounds differently, and later layers magnify that.
    x = np.random.default_rng(0).standard_normal((20, models[0].config.width), np.float32)
    for layers in zip(*(model.network.layers for model in models), strict=True):
        attentions = (layer.attention for layer in layers)
        ours, padded = (project_each(x, a.query, a.key, a.value) for a in attentions)
        np.testing.assert_allclose(np.hstack(ours), np.hstack(padded), atol=1e-5)
    ids, sampler = [list(range(20))], dlmjax.Sampler(window=8, temperature=0)
    first, second = (dlmjax.generate(model, ids, sampler) for model in models)
    assert first == second


def test_rank_stabilised_scale(tmp_path):
    assert load_adapter(changed_copy(tmp_path, use_rslora=True)).scale == 12 / 4**0.5


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("use_dora", True),
        ("bias", "all"),
        ("peft_type", "IA3"),
        ("init_lora_weights", "pissa"),
        ("modules_to_save", ["lm_head"]),
        ("alpha_pattern", {"q_proj": 1}),
        ("an_option_of_next_year", True),
        ("lora_alpha", "twelve"),
    ],
)
def test_options_are_refused_by_name(tmp_path, option, value):
    with pytest.raises(DlmjaxError, match=option):
        load_adapter(changed_copy(tmp_path, **{option: value}))


HEAD = "base_model.model.lm_head.lora_A.weight"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda stored: stored | {HEAD: np.ones((4, 64))}, "unsupported tensor .*lm_head"),
        (lambda stored: dict(sorted(stored.items())[1:]), "missing tensor .*lora_A"),
        (lambda stored: {k: v * np.nan for k, v in stored.items()}, "not finite"),
        (lambda stored: {k: v[:2].copy() for k, v in stored.items()}, "has shape"),
        (lambda stored: {k.replace(".1.", ".7."): v for k, v in stored.items()}, "only 2 layers"),
        (lambda stored: load_file(FIXTURES / "llada-peft" / TENSORS), "another family"),
        (lambda stored: {}, "no tensors"),
    ],
)
def test_bad_tensors_are_refused(tiny_model, tmp_path, change, cause):
    with pytest.raises(DlmjaxError, match=cause):
        tiny_model("dream").with_adapter(changed_copy(tmp_path, tensors=change))
