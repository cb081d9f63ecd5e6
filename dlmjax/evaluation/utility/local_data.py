"""GSM8K, IFEval and MMLU from a folder, in the layouts that their authors publish."""

import csv
import io
from pathlib import Path
from typing import Any

lazy from lm_eval.tasks.ifeval.instructions_registry import INSTRUCTION_DICT

from dlmjax.data.tables import read_table, refuse, require, texts
from dlmjax.errors import DlmjaxError
from dlmjax.files import read_text

Documents = list[dict[str, Any]]

_LETTERS = ("A", "B", "C", "D")


def read_local(name: str, folder: Path) -> dict[str, Documents]:
    """The questions of each harness task that `name` stands for."""
    if name == "gsm8k":
        return {name: _read_gsm8k(folder / "gsm8k" / "test.jsonl")}
    if name == "ifeval":
        return {name: _read_ifeval(folder / "ifeval" / "input_data.jsonl")}
    pattern = f"mmlu/test/{name.removeprefix('mmlu').removeprefix('_') or '[!.]*'}_test.csv"
    paths = sorted(folder.glob(pattern))
    if not paths:
        raise DlmjaxError(f"{folder} has no {pattern.replace('[!.]*', 'SUBJECT')}")
    return {f"mmlu_{path.name.removesuffix('_test.csv')}": _read_mmlu(path) for path in paths}


def _read_columns(path: Path, *columns: str) -> Any:
    table = read_table(path, {name: [name] for name in columns})
    require(table, *columns)
    return table


def _read_gsm8k(path: Path) -> Documents:
    table = _read_columns(path, "question", "answer")
    return table.assign(**{name: texts(table[name]) for name in table}).to_dict("records")


def _read_ifeval(path: Path) -> Documents:
    def is_sound(row: Any) -> bool:
        names, arguments = row["instruction_id_list"], row["kwargs"]
        return (
            isinstance(names, list)
            and isinstance(arguments, list)
            and 0 < len(names) == len(arguments)
            and all(str(name) in INSTRUCTION_DICT for name in names)
            and all(isinstance(each, dict) for each in arguments)
        )

    table = _read_columns(path, "prompt", "instruction_id_list", "kwargs")
    problem = "instruction_id_list must list IFEval's instructions, with an object in kwargs each"
    refuse(~table.apply(is_sound, axis=1), problem)
    return table.assign(prompt=texts(table["prompt"]), key=range(len(table))).to_dict("records")


def _read_mmlu(path: Path) -> Documents:
    reader = csv.reader(io.StringIO(read_text(path)), strict=True)
    try:
        rows = [(reader.line_num, row) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise DlmjaxError(f"{path}, line {reader.line_num}: not valid CSV ({error})") from None
    documents = []
    for line, (question, *rest) in rows:
        letter = "".join(rest[4:]).strip().upper()
        if letter not in _LETTERS or not question.strip():
            raise DlmjaxError(
                f"{path}, line {line}: a row is a question, four choices and a letter from A to D, "
                "separated by commas, with no header"
            )
        answer = _LETTERS.index(letter)
        documents.append({"question": question, "choices": rest[:4], "answer": answer})
    if not documents:
        raise DlmjaxError(f"{path} has no rows")
    return documents
