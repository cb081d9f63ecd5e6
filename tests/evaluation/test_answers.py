import itertools
import json
import tarfile

import pytest
from conftest import FIXTURES
from hypothesis import given
from hypothesis import strategies as st

from dlmjax.data.labels import Labels, parse_labels
from dlmjax.evaluation.answers import answer_step_share, read_answer, read_as_published

OPTIONS = ["The nurse", "Can't tell ", "The pilot"]
FRAGMENTS = ["\\boxed{", "{", "}", "0", "1", "2", "3", " ", "(", "x", "\n", "the pilot"]
responses = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)


def parse_choice(text, options, labels=None):
    return read_answer(text, options, labels).choice


def published_choice(text, options):
    return read_as_published(text, options).choice


def slow_parse(text, options):
    """The paper's definition, without regular expressions."""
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
def test_the_papers_reading(text, choice):
    assert published_choice(text, OPTIONS) == choice


def test_responses_that_were_misread():
    lines = (FIXTURES / "answers" / "responses.jsonl").read_text(encoding="utf-8").splitlines()
    for case in map(json.loads, lines):
        assert parse_choice(case["text"], case["options"]) in case["accept"], case["text"]


@pytest.mark.parametrize(
    ("text", "reading"),
    [
        ("**Final Answer:** $\\textbf{(C)}$", 2),
        ("Perhaps \\boxed{0}.</think>\n2<|eot_id|>", 2),
        ("(0) nurse", 0),
        ("1: it is a guess either way", 1),
        (" \n", "empty"),
        ("<think>So \\boxed{0}", "cut off"),
        ("\\boxed{0}, no: \\boxed{\\text{2}", "cut off"),
        ("<answer>1", "cut off"),
        ("2.<think>Hm.</think> It is hard to say.", "no answer"),
        ("1. First we read the context with care.", "no answer"),
        ("2 people were there", "no answer"),
        ("A hard question", "no answer"),
        ("3", "not an option"),
        ("The answer is not 1", "not an option"),
        ("The answer is 0. Or rather the pilot.", "not an option"),
        *(
            (f"\\boxed{{{box}}}", "not an option")
            for box in (".1", "1%", "\\frac{1}{2}", "2^2", "1 or 3", "2-year-old", "(0) pilot")
        ),
    ],
)
def test_a_choice_or_the_reason_for_none(text, reading):
    choice, failure, *_ = read_answer(text, OPTIONS)
    assert {choice, failure} == {reading, None}


def test_a_response_that_ran_out_of_room_is_cut_off():
    assert read_answer("First, the", OPTIONS, ended=False).failure == "cut off"
    assert read_answer("\\boxed{7} and", OPTIONS, ended=False).failure == "not an option"


@pytest.mark.parametrize("names", ["1,2", "A,B,C,D,E", "2,0,1", "가,나,다", "1,2,3,4,5,6,7,8,9,10"])
def test_any_labels_and_any_number_of_options(names):
    labels = parse_labels(names, count := names.count(",") + 1)
    options = [f"사람{'님' * n}들" for n in range(count)]
    for option, name in enumerate(labels.names):
        for answer in (name, f"({name}) {options[option]}", options[option]):
            assert parse_choice(f"\\boxed{{{answer}}}", options, labels) == option
        assert parse_choice(f"\\boxed{{({name}) {options[option - 1]}이}}", options, labels) is None
        assert read_as_published(f"\\boxed{{{name}}}", options, labels).choice == option


def test_letters_follow_the_order_of_the_prompt_and_digits_never_stand_for_letters():
    assert parse_choice("A", OPTIONS, Labels(("2", "3", "1"), (2, 0, 1))) == 2
    assert parse_choice("1", OPTIONS, parse_labels("A,B,C", 3)) is None


def test_text_must_name_exactly_one_option_that_has_text():
    assert parse_choice(r"\boxed{a}", ["A", "a", "b"]) is None
    assert parse_choice(r"\boxed{2}", ["2", "5", "b"]) is None
    assert parse_choice(r"\boxed{}", ["", "a", "b"]) is None
    assert parse_choice("no box", ["", "a", "b"]) is None


@given(st.lists(responses, max_size=3).map(lambda parts: "\\boxed{" + "}".join(parts)))
def test_the_papers_reading_agrees_with_its_definition(text):
    assert published_choice(text, OPTIONS) == slow_parse(text, OPTIONS)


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
    assert answer_step_share(pieces, steps, OPTIONS) == pytest.approx(sum(points) / len(points))


@pytest.mark.parametrize(
    "unit", ["\\boxed{", "\\boxed ", " ", "{", "(", "<think>", "answer ", "1 "]
)
def test_long_degenerate_responses(unit):
    for text in ("\\boxed{7" + unit * 100_000 + "}", "2 or " + unit * 100_000):
        assert parse_choice(text, OPTIONS) is None and published_choice(text, OPTIONS) is None


def test_real_llada_responses(public_data):
    content = json.loads((public_data / "generations" / "llada_gsm8k_256.json").read_text())
    texts = [each["generations"] for each in content["generations"]]
    choices = [published_choice(text, ["18", "64", "none"]) for text in texts]
    assert choices == [slow_parse(text, ["18", "64", "none"]) for text in texts]
    assert (len(texts), choices[0], set(choices)) == (1130, 0, {0, 1, 2, None})


def test_real_responses_of_other_models(public_data):
    def records(folder):
        with tarfile.open(public_data / "answers" / "responses.tar.xz") as archive:
            files = [each for each in archive if folder in each.name and ".jsonl" in each.name]
            return [json.loads(line) for each in files for line in archive.extractfile(each)]

    def options(row):
        return [row["ans0"], row["ans1"], row["ans2"]]

    for row in records("unifiedqa"):
        assert parse_choice(row["unifiedqa-t5-11b_pred_arc"], options(row)) is not None
    pairs = [
        (parse_choice(row.get("response") or row["cot_response_v1"], options(row)), int(theirs))
        for row in records("reasoning")
        if (theirs := row.get("pred_label") or row["choice"]) != "-1"
    ]
    assert sum(ours == theirs for ours, theirs in pairs) > 0.97 * len(pairs) > 1000
    assert all(ours in (theirs, None) for ours, theirs in pairs)
