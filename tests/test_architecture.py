"""Imports point one way."""

import ast
from pathlib import Path

import pytest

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


@pytest.mark.parametrize("name", dlmjax.__all__)
def test_every_public_name_imports_and_is_documented(name):
    assert getattr(dlmjax, name).__doc__
    assert f"dlmjax.{name}" in (Path(__file__).parents[1] / "docs/python.md").read_text()
