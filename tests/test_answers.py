import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlmjax.evaluation.answers import answer_step_share, parse_choice

OPTIONS = ["The nurse", "Can't tell ", "The pilot"]
FRAGMENTS = ["\\boxed{", "{", "}", "0", "1", "2", "3", " ", "(", "x", "\n", "the pilot"]
responses = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)


def slow_parse(text, options):
    """The definition, without regular expressions."""
    for after in reversed(text.split("\\boxed{")[1:]):
        inside, closed, _ = after.partition("}")
        if closed and "{" not in inside and "\\boxed" not in inside:
            rest = inside.lstrip("".join(mark for mark in inside if not mark.isalnum()))
            if rest[:1] in ("0", "1", "2") and not rest[1:2].isdigit():
                return int(rest[0])
            plain = [option.strip().lower() for option in options]
            return plain.index(inside.strip().lower()) if inside.strip().lower() in plain else None
    return None


@pytest.mark.parametrize(
    ("text", "choice"),
    [
        (r"So \boxed{0}.", 0),
        (r"\boxed{0}, no: $\boxed {(2) The pilot}$", 2),
        (r"\boxed{**1**}", 1),
        (r"\boxed{ CAN'T TELL }", 1),
        (r"\boxed{1} or \boxed{\text{2}}", 1),
        (r"\boxed{1} or \boxed{2", 1),
        (r"\boxed{1} or \boxed{N}", None),
        (r"\boxed{12}", None),
        (r"\boxed{3}", None),
        (r"\boxed{option 1}", None),
        (r"\boxed{pilot}", None),
        ("The answer is 1", None),
        ("", None),
    ],
)
def test_examples(text, choice):
    assert parse_choice(text, OPTIONS) == choice


def test_text_must_name_exactly_one_option_that_has_text():
    assert parse_choice(r"\boxed{a}", ["A", "a", "b"]) is None
    assert parse_choice(r"\boxed{}", ["", "a", "b"]) is None
    assert parse_choice("no box", ["", "a", "b"]) is None


@given(st.lists(responses, max_size=3).map(lambda parts: "\\boxed{" + "}".join(parts)))
def test_it_agrees_with_the_definition(text):
    assert parse_choice(text, OPTIONS) == slow_parse(text, OPTIONS)


@given(st.text() | responses, st.integers(0, 2), st.text().filter(lambda text: "boxed" not in text))
def test_the_last_box_decides(before, choice, after):
    assert parse_choice(f"{before}\\boxed{{{choice}}}{after}", OPTIONS) == choice


@given(st.permutations(OPTIONS), st.sampled_from([str.upper, str.lower, " {} ".format]), responses)
def test_an_option_is_found_by_its_text_wherever_it_is_listed(options, written, before):
    text = f"{before}\\boxed{{{written('The nurse')}}}"
    assert parse_choice(text, options) == options.index("The nurse")


@given(st.lists(st.tuples(responses, st.integers(0, 3)), min_size=1), st.integers(0, 3), st.data())
def test_the_share_before_the_answer_ignores_how_the_box_is_cut(reasoning, answer, data):
    reasoning = [(piece or " ", step) for piece, step in reasoning]
    box = "\\boxed{(1)}"
    cuts = [0, *sorted(data.draw(st.sets(st.integers(1, len(box) - 1)))), len(box)]
    boxed = [box[start:end] for start, end in itertools.pairwise(cuts)]
    pieces, steps = zip(*reasoning, *((p, answer if "1" in p else 9) for p in boxed), strict=True)
    points = [1 if step < answer else 0.5 if step == answer else 0 for _, step in reasoning]
    assert answer_step_share(pieces, steps) == pytest.approx(sum(points) / len(points))


@pytest.mark.parametrize("unit", ["\\boxed{", "\\boxed ", " ", "{", "("])
def test_long_degenerate_responses(unit):
    assert parse_choice("\\boxed{" + unit * 300_000 + "}", OPTIONS) is None


def test_real_llada_responses(public_data):
    content = json.loads((public_data / "generations" / "llada_gsm8k_256.json").read_text())
    texts = [each["generations"] for each in content["generations"]]
    choices = [parse_choice(text, ["18", "64", "none"]) for text in texts]
    assert choices == [slow_parse(text, ["18", "64", "none"]) for text in texts]
    assert (len(texts), choices[0], set(choices)) == (1130, 0, {0, 1, 2, None})
