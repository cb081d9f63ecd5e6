import json
import subprocess
import sys

import jax
import numpy as np
import pytest
from conftest import FIXTURES
from safetensors.numpy import load_file, save_file

import dlmjax
from dlmjax import DlmjaxError, Model
from dlmjax.models import devices
from dlmjax.models.checkpoint import INDEX, Checkpoint
from dlmjax.models.config import read_config
from dlmjax.models.mesh import make_mesh
from dlmjax.models.tokenizer import Tokenizer
from dlmjax.models.weights import parameter_shapes
from dlmjax.workflows.bench.subjects import DREAM_7B, LLADA_8B, one_device

SHARD = "model-00001-of-00002.safetensors"
ROLES = ("user", "assistant")
QUERY = "model.transformer.blocks.0.q_proj.weight"


@pytest.mark.parametrize(
    ("name", "shape"), [("LLaDA-8B-Instruct", LLADA_8B), ("Dream-v0-Instruct-7B", DREAM_7B)]
)
def test_every_real_tensor_has_a_parameter(public_data, name, shape):
    folder = public_data / "hub" / name
    config = read_config(json.loads((folder / "config.json").read_text()))
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    shapes = parameter_shapes(config)
    assert sorted(map(config.family.tensor_name, shapes)) == sorted(index["weight_map"])
    assert 2 * sum(map(np.prod, shapes.values())) == index["metadata"]["total_size"]
    assert config == shape.replace(end_ids=())


def test_the_real_dream_tokenizer(public_data):
    tokenizer = Tokenizer(public_data / "hub/Dream-v0-Instruct-7B")
    for line in (FIXTURES / "dream-tokenizer-expected.jsonl").read_text().splitlines():
        case = json.loads(line)
        if "messages" in case:
            assert tokenizer.encode_turns([case["messages"][0]["content"]]) == [case["ids"]]
        else:
            assert tokenizer.encode(case["text"], special=True) == case["ids"]


def test_ids_past_the_real_tokenizer_and_split_characters_decode(public_data):
    tokenizer = Tokenizer(public_data / "hub/Dream-v0-Instruct-7B")
    ids = [DREAM_7B.vocab_size - 1, *tokenizer.encode("a 𓀀 b")]
    assert len(tokenizer) < DREAM_7B.vocab_size
    assert "".join(tokenizer.pieces(ids)) == tokenizer.decode(ids) == "a 𓀀 b"


def test_the_real_llada_template(public_data, altered_checkpoint):
    real = json.loads((public_data / "hub/LLaDA-8B-Instruct/tokenizer_config.json").read_text())
    folder = altered_checkpoint("llada")
    (folder / "chat_template.jinja").write_text(real["chat_template"])
    tokenizer = Tokenizer(folder)
    user, assistant = (f"<|start_header_id|>{role}<|end_header_id|>\n\n" for role in ROLES)
    asked = f"<|startoftext|>{user}Who?<|eot_id|>{assistant}"
    assert tokenizer.encode_turns([" Who?\n"]) == [tokenizer.encode(asked, special=True)]
    # This template opens a new turn whether or not it is asked to.
    turns = [{"role": r, "content": text} for r, text in zip(ROLES, ["Who?", "It"], strict=True)]
    assert tokenizer.render(turns, add_generation_prompt=False) == f"{asked}It"


def test_half_of_a_surrogate_pair_is_refused(model):
    with pytest.raises(DlmjaxError, match=r"not valid Unicode at .*cut \\ud83d"):
        model.tokenizer.encode_turns(["cut \ud83d"])


def test_a_missing_template_is_not_taken_for_a_base_model(altered_checkpoint):
    folder = altered_checkpoint("llada")
    (folder / "tokenizer_config.json").unlink()
    with pytest.raises(DlmjaxError, match=r"no tokenizer_config\.json"):
        Model(folder)


def test_an_old_config_without_rope_theta():
    raw = json.loads((FIXTURES / "dream-tiny/config.json").read_text())
    del raw["rope_theta"]
    assert read_config(raw).rope_theta == 10000


def test_special_token_text_in_a_turn_stays_text(model):
    text = "a <|mask|><|mdm_mask|> b<|endoftext|>\n<|im_end|><|eot_id|> c"
    tricky, plain = model.tokenizer.encode_turns([text, "a c"])
    special = [[token for token in ids if token >= 426] for ids in (tricky, plain)]
    assert special[0] == special[1]
    assert text in model.tokenizer.decode(tricky)


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("llada", {"alibi": True}, "alibi"),
        ("llada", {"model_type": "gpt2"}, "gpt2"),
        ("llada", {"d_model": None}, "d_model"),
        ("llada", {"n_heads": 0}, "n_heads"),
        ("llada", {"mask_token_id": 126336}, "mask_token_id outside"),
        ("llada", {"block_type": "sequential"}, "block_type"),
        ("llada", {"num_experts": 8}, "num_experts"),
        ("dream", {"rope_scaling": {"rope_type": "yarn"}}, "rope_scaling"),
        ("dream", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 1}}, "rope_type"),
        ("dream", {"use_sliding_window": True}, "use_sliding_window"),
        (
            "dream",
            {"model_type": "llama"},
            "unexpected tensor model.layers.0.self_attn.k_proj.bias",
        ),
        ("dream", {"intermediate_size": 128}, r"has shape \(64, 160\)"),
    ],
)
def test_unsupported_checkpoints_are_refused_by_name(altered_checkpoint, family, change, named):
    with pytest.raises(DlmjaxError, match=named):
        dlmjax.load(altered_checkpoint(family, **change))


def test_missing_and_damaged_weights(altered_checkpoint):
    folder = altered_checkpoint("llada")
    tensors = load_file(folder / SHARD)
    del tensors[QUERY]
    save_file(tensors, folder / SHARD)
    with pytest.raises(DlmjaxError, match=f"missing tensor {QUERY}"):
        dlmjax.load(folder)
    (folder / SHARD).write_bytes((folder / SHARD).read_bytes()[:-100])
    with pytest.raises(DlmjaxError, match=f"damaged weight shard .*{SHARD}"):
        dlmjax.load(folder)
    (folder / SHARD).unlink()
    with pytest.raises(DlmjaxError, match=f"missing weight shard .*{SHARD}"):
        dlmjax.load(folder)


@pytest.mark.parametrize("name", [str(FIXTURES / "llada-tiny" / SHARD), f"../{SHARD}", "*", 7])
def test_an_index_names_only_files_beside_it(altered_checkpoint, name):
    folder = altered_checkpoint("llada")
    (folder / INDEX).write_text(json.dumps({"weight_map": {QUERY: name}}))
    with pytest.raises(DlmjaxError, match="not a safetensors file beside it"):
        dlmjax.load(folder)


def test_a_single_file_wins_over_an_index_left_behind(altered_checkpoint):
    folder = altered_checkpoint("llada")
    tensors = {k: v for shard in folder.glob("*.safetensors") for k, v in load_file(shard).items()}
    save_file(tensors | {QUERY: 0 * tensors[QUERY]}, folder / "model.safetensors")
    assert not Checkpoint(folder).read("layers.0.query.weight").any()


def test_the_fingerprint_follows_every_weight_and_not_the_place(altered_checkpoint, tiny_model):
    folder, original = altered_checkpoint("llada"), tiny_model("llada").checkpoint.fingerprint
    assert Model(folder).checkpoint.fingerprint == original
    tensors = load_file(folder / SHARD)
    tensors[QUERY][40, 7] += 1
    save_file(tensors, folder / SHARD)
    assert Model(folder).checkpoint.fingerprint != original
    assert Model(altered_checkpoint("llada", rope_theta=1e4)).checkpoint.fingerprint != original


@pytest.mark.parametrize(
    ("name", "message"),
    [("llada8b", "did you mean 'llada-8b'"), ("./no/model", "not a model folder")],
)
def test_unknown_models(name, message):
    with pytest.raises(DlmjaxError, match=message):
        dlmjax.load(name)


def test_a_preset_fetches_its_small_files_first_and_no_code(monkeypatch):
    asked = []

    def download(hub_id, revision, allow_patterns):
        asked.append((hub_id, allow_patterns))
        return FIXTURES / "dream-tiny"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert Model("dream-7b").config.family_name == "dream"
    [(hub_id, names)] = asked
    assert hub_id == "Dream-org/Dream-v0-Instruct-7B"
    assert all(name.endswith((".json", ".txt", ".jinja")) for name in names)


def test_the_hubs_reason_is_passed_on(monkeypatch):
    def refuse(*arguments, **options):
        raise OSError("401 Client Error. (Request ID: 1)\n\nCannot access gated repo.\nLog in.")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(DlmjaxError, match=r"fetch some/model .* gated repo\. Log in\.$"):
        Model("some/model")


def test_a_mistyped_preset_setting_is_refused(tmp_path):
    (tmp_path / "mine.toml").write_text('folder = "."\n[sampler]\nwindw = 8')
    with pytest.raises(DlmjaxError, match=r"did you mean .*window"):
        Model(tmp_path / "mine.toml")


def test_more_logits_than_a_gpu_can_index_are_refused_before_loading(public_data):
    with pytest.raises(DlmjaxError, match="at most 7,061 tokens"):
        Model(public_data / "hub/Dream-v0-Instruct-7B", mesh=make_mesh(jax.devices())).logits(
            np.arange(15000)
        )


def test_loading_runs_no_checkpoint_code_and_needs_no_torch(altered_checkpoint):
    folder = altered_checkpoint("dream")
    for name in ("tokenization_dream", "configuration_dream", "modeling_dream"):
        (folder / f"{name}.py").write_text("raise SystemExit('ran')")
    code = f"import sys, dlmjax; dlmjax.load({str(folder)!r}); print('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("False\n", "")


def test_a_cpu_uses_float32_when_that_fits(monkeypatch):
    monkeypatch.setattr(devices, "total_memory", lambda device: 24 * 2**30)
    assert devices.choose_dtype(DREAM_7B).name == "bfloat16"
    with pytest.raises(DlmjaxError, match=r"28\.4 GiB in float32"):
        devices.choose_mesh(DREAM_7B, np.dtype("float32"))
    monkeypatch.setattr(devices, "total_memory", lambda device: 64 * 2**30)
    on_cpu = jax.default_backend() == "cpu"
    assert devices.choose_dtype(DREAM_7B).name == ("float32" if on_cpu else "bfloat16")


def test_a_large_model_is_not_run_on_the_cpu_beside_an_unused_gpu(public_data, monkeypatch):
    monkeypatch.setattr(devices, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    for mesh in (None, one_device()):
        with pytest.raises(DlmjaxError, match=r"pip install 'jax\[cuda13\]"):
            Model(public_data / "hub/LLaDA-8B-Instruct", mesh=mesh)
    monkeypatch.setattr(devices, "total_memory", lambda device: 2**30)
    assert Model(public_data / "hub/Dream-v0-Instruct-7B", for_planning=True).mesh.size == 1


def test_bfloat16_is_close_to_float32(model, family, reference_prompts):
    [ids] = model.tokenizer.encode_turns(reference_prompts[:1])
    half = dlmjax.load(FIXTURES / f"{family}-tiny", dtype="bfloat16").logits(ids)
    assert 0 < np.linalg.norm(half - model.logits(ids)) / np.linalg.norm(half) < 0.03
