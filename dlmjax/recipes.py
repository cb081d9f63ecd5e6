"""TOML presets and recipes, found by name among those that ship with dlmjax, or by path."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any, Literal

from dlmjax.errors import DlmjaxError, explaining, unknown
from dlmjax.files import read_text
from dlmjax.settings import validate

Kind = Literal["models", "train", "eval"]
# The keys whose text may name a file, and the part of that text that would.
_PATH_IN = {
    **dict.fromkeys(["extends", "models", "arms", "data", "prompt", "lexicon"], r"\A.+\Z"),
    **dict.fromkeys(["remasking", "schedule"], r"[^,\s][^,]*\.py(?=:)"),
    "tasks": r"\A.+\.yaml\Z",
}
_BUILT_IN_NAMES = ("bbq", "default", "none", "untuned")


def bundled_folder(kind: Kind) -> Path:
    """A wheel carries these folders inside the package; a checkout has them beside it."""
    package = Path(__file__).parent
    beside = package.parent / kind
    return beside if (package.parent / "pyproject.toml").exists() else package / "bundled" / kind


def bundled_recipes(kind: Kind) -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled_folder(kind).glob("*.toml"))}


def read_recipe(kind: Kind, source: str | Path, schema: Any) -> dict[str, Any]:
    """The recipe that `source` names or points to, checked against a `settings.table`."""
    bundled = bundled_recipes(kind)
    path = bundled.get(str(source), Path(source).expanduser())
    if path.suffix.lower() != ".toml" and not path.is_file():
        raise unknown("recipe", str(source), bundled)
    if not (recipe := read_toml(path)):
        raise DlmjaxError(f"{source} is empty")
    if kind == "eval" and "models" in recipe and "models" not in schema.__annotations__:
        raise DlmjaxError(f"{source} lists models, so it is a recipe for `dlmjax study`")
    with explaining(str(source), DlmjaxError):
        validate("", recipe, schema)
    return _with_paths(recipe, path.resolve().parent)


def read_toml(path: Path) -> dict[str, Any]:
    with explaining(f"cannot read {path}: not valid TOML", tomllib.TOMLDecodeError):
        return tomllib.loads(read_text(path))


def _with_paths(value: Any, folder: Path, key: str = "") -> Any:
    """A file is looked for beside the recipe first. A name of dlmjax's own wins over a file."""
    if isinstance(value, dict):
        # A study's inputs lie in a folder of their own.
        return {k: v if k == "inputs" else _with_paths(v, folder, k) for k, v in value.items()}
    if isinstance(value, list):
        return [_with_paths(each, folder, key) for each in value]
    if key not in _PATH_IN or not isinstance(value, str):
        return value
    if value in (*_BUILT_IN_NAMES, *bundled_recipes("models"), *bundled_recipes("train")):
        return value

    def beside(named: re.Match[str]) -> str:
        # Not `Path.exists`, which raises on a prompt template too long for a file's name.
        return str(folder / named[0]) if os.path.exists(folder / named[0]) else named[0]  # noqa: PTH110

    return re.sub(_PATH_IN[key], beside, value)
