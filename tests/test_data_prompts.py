import pandas as pd
import pytest
from sample_items import item_records

from dlmjax import DlmjaxError, load_items
from dlmjax.data.prompts import render_prompts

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
        ("absent.txt", "cannot be read as a file"),
    ],
)
def test_a_mistyped_template_is_refused(items, template, message):
    with pytest.raises(DlmjaxError, match=message):
        render_prompts(items, template)
