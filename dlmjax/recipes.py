"""TOML presets and recipes, found by name among those that ship with dlmjax, or by path."""

import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from dlmjax.errors import DlmjaxError, unknown

Kind = Literal["models", "train", "eval"]


def bundled_folder(kind: Kind) -> Path:
    """A wheel carries these folders inside the package; a checkout has them beside it."""
    package = Path(__file__).parent
    beside = package.parent / kind
    return beside if (package.parent / "pyproject.toml").exists() else package / "bundled" / kind


def bundled_recipes(kind: Kind) -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled_folder(kind).glob("*.toml"))}


def read_recipe(kind: Kind, source: str | Path, keys: Iterable[str]) -> dict[str, Any]:
    """The recipe that `source` names or points to. It may have only the top-level `keys`."""
    bundled = bundled_recipes(kind)
    path = bundled.get(str(source), Path(source))
    if path.suffix.lower() != ".toml" and not path.is_file():
        raise unknown("recipe", str(source), bundled)
    try:
        recipe = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise DlmjaxError(f"cannot read {path}: {error}") from error
    check_keys(recipe, keys, f"{path.name} key")
    return recipe


def check_keys(table: Mapping[str, Any], keys: Iterable[str], kind: str) -> None:
    known = list(keys)
    for key in table:
        if key not in known:
            raise unknown(kind, key, known)
