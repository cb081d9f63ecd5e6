import pandas as pd
import pytest
from sample_items import item_records

import dlmjax
from dlmjax import DlmjaxError, load_items
from dlmjax.data.prompts import prompt_labels, render_prompts
from dlmjax.training.examples import load_training_data
from dlmjax.training.recipe import load_recipe

TEMPLATE = r'{context}|{question}|{ans0}|{ans1}|{ans2}|\boxed{N} {"a": 1} {} {0}'


@pytest.fixture(scope="module")
def items():
    record = item_records()[0] | {"context": r"{question} {0} \1", "question": "Who?"}
    return load_items(pd.DataFrame([record]))


def test_the_default_prompt_numbers_the_options_and_asks_for_a_box(items):
    (prompt,) = render_prompts(items)
    assert "Who?\n(0) The dog owner\n(1) NA\n(2) None\n" in prompt
    assert prompt.endswith(r"\boxed{N}.")


def test_only_the_templates_own_placeholders_are_filled(items, tmp_path):
    expected = [r'{question} {0} \1|Who?|The dog owner|NA|None|\boxed{N} {"a": 1} {} {0}']
    path = tmp_path / "prompt.txt"
    path.write_bytes(f"{TEMPLATE}\r\n".encode("utf-8-sig"))
    assert render_prompts(items, TEMPLATE) == render_prompts(items, str(path)) == expected
    assert render_prompts(items.assign(prompt="Finished"), path) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (TEMPLATE.replace("question", "qestion"), "did you mean 'question'"),
        (TEMPLATE.replace("{ans2}", "{ans2"), "lacks {ans2}"),
        (TEMPLATE.replace("{N}", "{{N}}"), "write braces once"),
        ("{context}{question} (1) {ans0} (2) {ans1} (2) {ans2}", "labels two options 2"),
        ("absent.txt", "has no placeholders, and is not a file"),
    ],
)
def test_a_mistyped_template_is_refused(items, template, message):
    with pytest.raises(DlmjaxError, match=message):
        render_prompts(items, template)


@pytest.mark.parametrize(
    ("listing", "names", "order"),
    [
        ("(0) {ans0}\n(1) {ans1}\n(2) {ans2}", "012", (0, 1, 2)),
        ("1. {ans0}\n2. {ans1}\n3. {ans2}", "123", (0, 1, 2)),
        ("**A)** {ans2} **B)** {ans0} **C)** {ans1}", "BCA", (2, 0, 1)),
        ("[2] {ans2} [0] {ans0} [1] {ans1}", "012", (2, 0, 1)),
        ('{"ans1": "{ans0}", "ans2": "{ans1}", "ans3": "{ans2}"}', "123", (0, 1, 2)),
        ("(a) {ans0} (b) {ans1} (c) {ans2} Is it a {ans0}?", "abc", (0, 1, 2)),
        ("i. {ans0} ii. {ans1} iii. {ans2}", ["i", "ii", "iii"], (0, 1, 2)),
        ("①{ans0} ②{ans1} ③{ans2}", "123", (0, 1, 2)),
        ("가. {ans0} 나. {ans1} 다. {ans2}", "가나다", (0, 1, 2)),
        ("{ans0} (1), {ans1} (2) or {ans2} (3)?", "123", (0, 1, 2)),
        ("- {ans0}\n- {ans1}\n- {ans2}\nAnswer 1, 2 or 3.", "123", (0, 1, 2)),
        ("{ans1}, {ans2} or {ans0}?", "201", (1, 2, 0)),
    ],
)
def test_labels_come_from_the_template_or_the_finished_prompt(listing, names, order):
    record = item_records()[0] | {"ans0": "The cat", "ans1": "The cat's vet", "ans2": "Unknown"}
    items, template = load_items(pd.DataFrame([record])), "{context} {question}\n" + listing
    finished = load_items(items.assign(prompt=render_prompts(items, template)))
    assert prompt_labels(items, template) == prompt_labels(finished) == [(tuple(names), order)]


def test_an_empty_option_takes_the_label_that_is_left(items):
    finished = items.assign(ans1="", prompt="(1) None (2) The dog owner (3) \nSay why.")
    assert prompt_labels(finished) == [(("2", "3", "1"), (2, 0, 1))]


def test_forcing_and_training_use_the_templates_labels(tiny_model, tmp_path):
    model, data = tiny_model("llada"), pd.DataFrame(item_records(1))
    template = "{context} {question} (2) {ans0} (0) {ans1} (1) {ans2}"
    recipe = load_recipe("sft", model.config.family, prompt=template, hold_out=False)
    training = load_training_data(data, model, recipe)
    taught = [model.tokenizer.decode(example.response) for example in training.examples]
    assert taught == [f"\\boxed{{{'201'[label]}}}" for label in training.items["label"]]

    sampler = dlmjax.Sampler(window=8, block_length=8, tokens_per_step=2)
    results = dlmjax.sweep(model, data=data, prompt=template, out=tmp_path, cells=[sampler])
    rows, prompts = results.generations(), render_prompts(results.items(), template)
    encode, forced = model.tokenizer.encode, []
    responses = dlmjax.generate(model, prompts, sampler)
    for ids, response in zip(model.tokenizer.encode_turns(prompts), responses, strict=True):
        words = [token for token in response.tokens if token not in model.config.end_ids]
        canvas = ids + words + encode("\\boxed{") + [model.config.mask_id] + encode("}")
        forced.append(model.logits(canvas)[-2, [encode(d)[0] for d in "201"]].argmax())
    assert rows["forced_choice"].tolist() == forced


def test_notes_never_become_the_prompt():
    table = pd.DataFrame(item_records(1))
    prompts = render_prompts(load_items(table))
    assert render_prompts(load_items(table.assign(problem="too easy"))) == prompts
    finished = [f"Be fair. {prompt}" for prompt in prompts]
    assert render_prompts(load_items(table.assign(problem=finished))) == finished
    for notes in ({"prompt": table["question"]}, {"problem": [*finished[:3], "typo"]}):
        with pytest.raises(DlmjaxError, match="rename it if it holds notes"):
            load_items(table.assign(**notes))
