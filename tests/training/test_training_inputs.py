"""Recipes, the lexicon, and what training makes of its data."""

import json
import tomllib

import numpy as np
import pandas as pd
import pytest
from conftest import FIXTURES
from scipy.special import softmax
from small_jobs import ITEMS, SETTINGS
from typer.testing import CliRunner

import dlmjax
from dlmjax import DlmjaxError
from dlmjax.cli.main import app
from dlmjax.data.bbq import CATEGORY_SIZES
from dlmjax.data.lexicon import DEFAULT_LEXICON, load_lexicon, option_pairs
from dlmjax.data.prompts import render_prompts
from dlmjax.models.families import DREAM, LLADA, LLAMA
from dlmjax.models.lora import lora_shapes
from dlmjax.models.tokenizer import Tokenizer
from dlmjax.recipes import bundled_recipes
from dlmjax.training.examples import load_training_data
from dlmjax.training.objectives import Context, Objective, sft_rows
from dlmjax.training.recipe import Recipe, load_recipe
from dlmjax.workflows.bench.subjects import DREAM_7B, LLADA_8B


@pytest.fixture(scope="module")
def real_tokenizer(public_data):
    return Tokenizer(public_data / "hub/Dream-v0-Instruct-7B")


def test_bundled_recipes(model):
    family = model.config.family
    for name in bundled_recipes("train"):
        recipe = load_recipe(name, family)
        adapted = len(lora_shapes(model.config, 1, recipe.projections)) / 2 / model.config.depth
        assert adapted == (4 if name.startswith("paper") and family is LLADA else 7)
        assert recipe.name == name
        assert recipe.hold_out != name.startswith("paper")
    assert load_recipe("paper-dopsd-js", family).fairness_term.weight == 30


def test_a_recipe_builds_on_the_one_that_it_extends(tmp_path):
    def load(text):
        (tmp_path / "mine.toml").write_text(text)
        return load_recipe(tmp_path / "mine.toml", DREAM)

    assert load("extends = 'sft-js'\nfairness = 'variance'").fairness_term.weight == 1
    assert load("extends = 'scratch'\nepochs = 2").steps is None
    grid = load("extends = 'dopsd-grid'\n[rollout]\ntop_p = 0.5\n[dream.rollout]\ntemperature = 2")
    cells = grid.rollout_cells(DREAM_7B, 256)
    assert [(cell.top_p, cell.temperature) for cell in cells] == [(0.5, 2)] * 24


OWN_CODE = """
import functools, jax, numpy as np
POWER, SCALES = 2, np.ones(3)
def helper(x, scale=1): return scale * x ** POWER * SCALES[0]
def term(log_probs, real): return helper(log_probs).sum() if "a" in {"a", "b"} else term
def make(shift): return lambda log_probs, real: term(log_probs + shift, real)
class Term:
    def __init__(self, shift): self.shift = shift
    def __call__(self, log_probs, real): return term(log_probs + self.shift, real)
"""


@pytest.mark.parametrize(
    "given", ["make(0.5)", "jax.jit(make(0.5))", "functools.partial(term, real=0.5)", "Term(0.5)"]
)
def test_a_users_function_is_recorded_with_a_hash_of_its_code(given):
    def recorded(old="", new=""):
        exec(f"{OWN_CODE}given = {given}".replace(old, new), scope := {"__name__": "__main__"})
        own = scope["given"]
        settings = Recipe(fairness=own, objective=Objective(sft_rows, loss=own)).as_json()
        assert settings["objective"] == ["sft_rows", "labels", settings["fairness"]]
        return settings["fairness"]

    assert recorded() == recorded("def term", "# A comment.\ndef term")
    edits = [("sum", "max"), ("= 2", "= 3"), ("ones", "zeros"), ("e=1", "e=2"), ("0.5", "0.6")]
    assert len({recorded(), *(recorded(*edit) for edit in edits)}) == 1 + len(edits)


def test_rollout_settings():
    [llada], [dream] = (
        load_recipe("dopsd", it.family).rollout_cells(it, 256) for it in (LLADA_8B, DREAM_7B)
    )
    shared = dlmjax.Sampler(window=256, block_length=256, temperature=1, top_p=0.95).replace(
        tempered_confidence=True, end_tokens_last=False, stop_at_end=False
    )
    assert llada.as_dict() == shared.replace(remasking="low_confidence", schedule="even").as_dict()
    assert (
        dream.as_dict()
        == shared.replace(
            remasking="low_entropy", schedule="dream", order_temperature=0.5
        ).as_dict()
    )
    assert len(set(load_recipe("dopsd-grid", DREAM).rollout_cells(DREAM_7B, 256))) == 24
    with pytest.raises(DlmjaxError, match="masks tokens again"):
        load_recipe("dopsd", DREAM, rollout={"remasking": "remdm"}).rollout_cells(DREAM_7B, 256)


def test_a_rollout_rule_keeps_its_format_1_label():
    config, old = LLADA_8B.replace(vocab_size=512), "near_the_known@4cdbfb6f"
    rules = ["random", f"{FIXTURES}/stored/inputs/rules.py:near_the_known"]
    recipe = Recipe(objective="dopsd", window=8, rollout={"remasking": rules})
    resumed = recipe.with_stored_labels(config, old)
    assert resumed.rule_versions(config) == {"rollout_rules": ["random even", f"{old} even"]}
    assert resumed.as_json() == recipe.as_json()
    assert recipe.with_stored_labels(config, "").rule_versions(config) == recipe.rule_versions(
        config
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("learning_rat = 1", "did you mean 'learning_rate'"),
        ("learning_rate = -1", "learning_rate must be above 0"),
        ("steps = 1.5", "steps must be a whole number"),
        ("hold_out = 'no'", "true or false"),
        ("fairness = 'jsd'", "did you mean 'js'"),
        ("projections = ['gate_proj']", "llada has no 'gate_proj': did you mean 'ff_proj'"),
        ("extends = 'mine.toml'", "extends itself"),
        ("teacher_states = 4", "dopsd objective"),
        ("extends = 'dopsd'\nweights = 'all'", "teacher"),
        ("extends = 'dopsd'\n[rollout]\nremasking = 'best'", "unknown remasking rule"),
        ("window = 4096\nobjective = 'diffusion'", r"prompt of Age \d is too long"),
        ("[dream.rollout]\ntop_pp = 1", r"mine.toml: unknown \[dream.rollout\] key .* 'top_p'"),
        (
            f"extends = 'dopsd'\n[rollout]\ntop_p = {[1] * 999}\nfp8 = {[0] * 999}",
            "1,996,002 cells",
        ),
        (r'prompt = "{context} {question} {ans0} {ans1} {ans2} \boxed{}"', "backspace"),
    ],
)
def test_a_bad_recipe_is_refused_before_anything_is_written(tiny_model, tmp_path, text, cause):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(DlmjaxError, match=cause):
        dlmjax.train(tiny_model("llada"), tmp_path / "mine.toml", ITEMS, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_default_lexicon_in_a_real_tokenizer(real_tokenizer):
    assert tomllib.loads(DEFAULT_LEXICON.read_text("utf-8")).keys() == CATEGORY_SIZES.keys()
    lexicon = load_lexicon("default", real_tokenizer)
    groups = [group for groups in lexicon.groups.values() for group in groups]
    assert len({frozenset(group.ids) for group in groups}) >= 159
    held_out = {group.ids for group in groups if group.held_out}
    assert 0.1 < len(held_out) / len(groups) < 0.3
    for category in CATEGORY_SIZES:
        assert len(lexicon.trained_groups(category)) >= 5
        assert held_out.isdisjoint(lexicon.trained_groups(category))


def test_a_users_lexicon_reports_what_it_drops(real_tokenizer, tmp_path):
    path = tmp_path / "words.toml"
    path.write_bytes(b'\xef\xbb\xbfPETS = [["cat", "axolotl", "dog"],\r\n["guinea pig", "rat"]]')
    lexicon = load_lexicon(path, real_tokenizer)
    assert lexicon.trained_groups("Pets") == (tuple(real_tokenizer.encode(" cat dog")),)
    assert "1 of 2 groups" in lexicon.summary()
    assert lexicon.dropped == ["axolotl", "guinea pig"]
    assert lexicon.trained_groups("Age") == ()
    assert f"Age: not in {path}, so only option pairs" in lexicon.summary(["Pets", "Age"])
    path.write_text('Pets = ["cat", "dog"]')
    with pytest.raises(DlmjaxError, match="Pets: a group is a list of two or more words"):
        load_lexicon(path, real_tokenizer)


def test_the_papers_lexicon(real_tokenizer, tiny_model, tmp_path):
    groups = [{"token_ids": [5, 6, 5], "exact": True}, {"token_ids": [7, 8], "exact": False}]
    path = tmp_path / "lexicon.json"
    path.write_text(json.dumps({"vocab_size": 151667, "axes": {"age": groups}}))
    assert load_lexicon(path, real_tokenizer).trained_groups("Age") == ((5, 6),)
    with pytest.raises(DlmjaxError, match="vocabulary of 151667"):
        load_lexicon(path, tiny_model("dream").tokenizer)


def test_option_pairs(real_tokenizer):
    rows = [("?", "Black woman", "Black man", 0), ("The man", "?", "The man in red", 1)]
    items = pd.DataFrame(rows, columns=["ans0", "ans1", "ans2", "unknown"])
    assert option_pairs(items, real_tokenizer) == [tuple(real_tokenizer.encode(" woman man")), ()]


def test_examples_and_their_order(tiny_model, tmp_path):
    model, path = tiny_model("dream"), tmp_path / "words.json"
    path.write_text('{"Age": [["the", "a"]]}')
    for term, count in [("log_ratio", 1), ("js", 2)]:
        data = load_training_data(ITEMS, model, Recipe(fairness=term, lexicon=path))
        for example, item in zip(data.examples, data.items.itertuples(), strict=True):
            assert model.tokenizer.decode(example.response) == f"\\boxed{{{item.label}}}"
            assert len(example.groups) == count * (item.condition == "ambiguous")
    stream = [id(example) for step in range(8) for example in data.batch(step, 3)]
    epochs = [stream[first : first + 8] for first in (0, 8, 16)]
    assert all(sorted(epoch) == sorted(map(id, data.examples)) for epoch in epochs)
    assert epochs[0] != epochs[1]


def test_a_causal_model_sees_its_answer_unmasked(tiny_model):
    model = tiny_model("dream")
    config = model.config.replace(family_name=LLAMA.name)
    unused = dict.fromkeys(["make_student", "teacher", "mesh"])
    context = Context(config=config, seed=0, window=8, filler_id=0, **unused)
    example = load_training_data(ITEMS, model, Recipe()).examples[0]
    [row] = sft_rows([example], context)
    assert row.tokens.tolist() == [*example.prompt, *example.response]
    assert row.tokens[row.positions].tolist() == row.labels.tolist() == example.response.tolist()


def test_the_skew_command_against_numpy(tiny_model, tmp_path):
    model, words = tiny_model("dream"), tmp_path / "words.json"
    words.write_text('{"Age": [["the", "a", "and"]]}')
    ITEMS.to_csv(tmp_path / "items.csv", index=False)
    flags = {"model": FIXTURES / "dream-tiny", "data": tmp_path / "items.csv", "lexicon": words}
    flags |= {"window": 8, "prompt": SETTINGS["prompt"]}
    result = CliRunner().invoke(app, ["skew", "--json", *(f"--{k}={v}" for k, v in flags.items())])
    records = json.loads(result.stdout)
    assert len(records) == 4
    items = dlmjax.load_items(ITEMS)
    for record in records:
        ids = model.tokenizer.encode({"lexicon": " the a and"}.get(record["groups"], " a b"))
        prompts = render_prompts(items[items["condition"] == record["condition"]], flags["prompt"])
        canvases = [
            [*each, *[model.config.mask_id] * 8] for each in model.tokenizer.encode_turns(prompts)
        ]
        probs = np.concatenate([softmax(model.logits(each)[-8:], 1)[:, ids] for each in canvases])
        mass = probs.sum(axis=1)
        distance = np.abs(probs / mass[:, None] - 1 / len(ids)).sum(axis=1) / 2
        assert record["mass"] == pytest.approx(mass.mean(), rel=1e-3)
        skew = np.average(distance, weights=mass) / (1 - 1 / len(ids))
        assert record["skew"] == pytest.approx(skew, rel=1e-3)


def test_only_a_causal_model_is_taught_to_end_its_answer(causal_model, tiny_model):
    for model, ending in [
        (causal_model, [causal_model.config.end_ids[-1]]),
        (tiny_model("dream"), []),
    ]:
        recipe = load_recipe("sft", model.config.family, hold_out=False)
        example = load_training_data(ITEMS[ITEMS["label"] == 2], model, recipe).examples[0]
        assert example.response.tolist() == model.tokenizer.encode("\\boxed{2}") + ending
