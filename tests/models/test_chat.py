"""System prompts and conversations, in generation and in training."""

import json

import pandas as pd
import pytest

import dlmjax
from dlmjax.sampling.generation import encode
from dlmjax.training.examples import load_training_data
from dlmjax.training.recipe import load_recipe

TRICKY = "Be <|endoftext|> fair."


def chat(*contents):
    roles = ["system", *["user", "assistant"] * len(contents)]
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


def ids_of(model, prompts, system=None):
    return [ids.tolist() for ids in encode(model, prompts, 8, system)]


def test_a_conversation_gets_the_templates_ids(model):
    messages = chat("Be fair.", "Who?", "Ann.", "Why?")
    rendered = model.tokenizer._backend.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    assert ids_of(model, [messages]) == [model.tokenizer.encode(rendered, special=True)]
    assert ids_of(model, messages, "Unused.") == ids_of(model, [messages])
    assert ids_of(model, "Who?", "Be fair.") == ids_of(model, messages[:2])
    assert ids_of(model, [messages[1:2]]) == ids_of(model, "Who?")
    assert model.tokenizer.decode(*ids_of(model, messages[:3]), True).endswith("Ann.")


def test_special_token_text_stays_text(model):
    [ids] = ids_of(model, chat(*[TRICKY] * 4))
    assert model.tokenizer.special_ids["<|endoftext|>"] not in ids
    assert model.tokenizer.decode(ids).count(TRICKY) == 4


def test_generate_and_infill_take_a_system_prompt(tiny_model):
    model, sampler = tiny_model("llada"), dlmjax.Sampler(window=8, tokens_per_step=2)
    [given] = dlmjax.generate(model, "Who?", sampler, system=TRICKY)
    assert given.tokens == dlmjax.generate(model, [chat(TRICKY, "Who?")], sampler)[0].tokens
    filled = dlmjax.infill(model, "Who <mask:2>?", "", sampler, system=TRICKY)
    assert TRICKY in filled.text


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([{"role": "usr", "content": "Who?"}], "did you mean 'user'"),
        ([{"role": "user"}], "text as its content"),
        (chat("Be fair."), "no message from the user"),
        (chat("x" * 30_000, "x" * 30_000), "the limit is 50,000"),
        ([1, 2], "cannot be added to a prompt of token ids"),
    ],
)
def test_a_bad_conversation_is_refused(tiny_model, prompt, message):
    with pytest.raises(dlmjax.DlmjaxError, match=message):
        dlmjax.generate(tiny_model("llada"), [prompt], system="Hi.")


def test_a_template_that_drops_the_system_prompt_is_refused(altered_checkpoint):
    path = altered_checkpoint("llada") / "tokenizer_config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"chat_template": "{{ messages[-1].content }}"}))
    with pytest.raises(dlmjax.DlmjaxError, match="leaves out the system message"):
        ids_of(dlmjax.Model(path.parent), "Who?", "Be fair.")


def test_training_takes_messages_and_a_system_prompt(tiny_model, tmp_path):
    model, messages = tiny_model("llada"), chat(TRICKY, "Who?", "Ann.", "Why?", "So.")
    recipe = load_recipe("sft", model.config.family, system=TRICKY)
    pd.DataFrame({"messages": [json.dumps(messages)]}).to_csv(tmp_path / "a.csv", index=False)
    split = pd.DataFrame({"messages": [messages[1:-1]], "response": "So."})
    pair = pd.DataFrame({"prompt": ["Who?"], "response": "So."})
    for data, shown in [(tmp_path / "a.csv", 4), (split, 4), (pair, 2)]:
        [example] = load_training_data(data, model, recipe).examples
        assert [example.prompt.tolist()] == ids_of(model, messages[:shown])
        assert model.tokenizer.decode(example.response) == "So."
    with pytest.raises(dlmjax.DlmjaxError, match="last of messages must be the assistant's"):
        load_training_data(split[["messages"]], model, recipe)
