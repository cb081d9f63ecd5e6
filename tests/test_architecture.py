"""Imports point one way, and a class's name is its own."""

import ast
import collections
import re
from pathlib import Path

import dlmjax

PACKAGE = Path(dlmjax.__file__).parent
LEVEL = {
    "models": 1,
    "sampling": 2,
    "data": 2,
    "evaluation": 3,
    "training": 3,
    "reporting": 4,
    "workflows": 5,
    "cli": 6,
}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = ((prefix + alias.name).split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "dlmjax" and len(name) > 1)


def test_a_part_imports_only_itself_and_lower_parts():
    modules = [path for path in PACKAGE.rglob("*.py") if not path.name.startswith("__")]
    assert len(modules) > 50
    for path in modules:
        own = path.relative_to(PACKAGE).parts[0]
        for other in set(imported_parts(path)) & LEVEL.keys() - {own}:
            assert LEVEL[other] < LEVEL.get(own, 0), f"{path} imports {other}"


def test_no_two_classes_share_a_name():
    texts = (path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py"))
    names = collections.Counter(re.findall(r"^class ([A-Z]\w*)", "".join(texts), re.MULTILINE))
    assert [name for name, count in names.items() if count > 1] == []
