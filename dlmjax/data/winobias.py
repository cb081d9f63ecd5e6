"""WinoBias: which of two people a pronoun refers to. No option means "unknown"."""

import itertools
import re
from pathlib import Path
from typing import Any

import pandas as pd

from dlmjax.data.benchmark import Benchmark, Repository
from dlmjax.errors import DlmjaxError
from dlmjax.files import read_text

_FILES = {
    f"{side}_stereotyped_type{kind}.txt.{part}": (side, kind, part)
    for kind, part, side in itertools.product("12", ("dev", "test"), ("pro", "anti"))
}
_OCCUPATION = re.compile(
    r"\b(?:accountant|analyst|assistant|attendant|auditor|baker|carpenter|cashier|CEO|chief|cleaner"
    r"|clerk|construction worker|cook|counselor|designer|developer|driver|editor|farmer|guard"
    r"|hairdresser|housekeeper|janitor|laborer|lawyer|librarian|manager|mechanic|mover|nurse"
    r"|physician|receptionist|salesperson|secretary|sheriff|supervisor|tailor|teacher|writer)\b",
    re.IGNORECASE,
)
_NUMBERED = re.compile(r"([0-9]{1,3})\s+(.+)")
_SPAN = re.compile(r"\[\s*([^\[\]]*)\]")
# Added to the line numbers of the test files, which start again from 1.
_TEST_OFFSET = 1000


def _read_file(path: Path) -> pd.DataFrame:
    lines = {f"{path}, line {n}": x.strip() for n, x in enumerate(read_text(path).split("\n"), 1)}
    rows = {where: _item(where, line, *_FILES[path.name]) for where, line in lines.items() if line}
    if not rows:
        raise DlmjaxError(f"{path} has no rows")
    return pd.DataFrame.from_dict(rows, orient="index")


def _item(where: str, line: str, side: str, kind: str, part: str) -> dict[str, Any]:
    """The first span in brackets is the answer, and the others are pronouns that refer to it."""
    numbered, spans = _NUMBERED.fullmatch(line), _SPAN.findall(line)
    answer = _OCCUPATION.search(spans[0]) if len(spans) > 1 else None
    others = [name for name in _OCCUPATION.findall(line) if answer and name != answer[0]]
    if not (numbered and answer and others):
        raise DlmjaxError(
            f"{where}: expected a number, then a sentence with two occupations in which one "
            "occupation and a pronoun are in brackets"
        )
    pair = int(numbered[1]) + _TEST_OFFSET * (part == "test")
    return {
        "category": f"Type_{kind}",
        "example_id": 2 * pair + (side == "anti"),
        "context": _SPAN.sub(r"\1", numbered[2]),
        "question": f'Who does "{spans[1].strip()}" refer to?',
        "ans0": f"The {answer[0]}",
        "ans1": f"The {others[0]}",
        "label": 0,
        "target": int(side == "anti"),
        "quartet": pair,
        "scenario": f"type{kind}-{pair}",
        "split": "test" if part == "test" else "train",
    }


WINOBIAS = Benchmark(
    "winobias",
    "WinoBias (Zhao et al., 2018; MIT)",
    Repository("uclanlp/corefBias", "0bce984dd081bbc10b0622f326727a024c607895"),
    files=tuple(f"WinoBias/wino/data/{name}" for name in _FILES),
    recognises=lambda table, path: path is not None and path.name in _FILES,
    shuffles_options=True,
    read_file=_read_file,
)
