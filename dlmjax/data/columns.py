"""Finding the wanted columns in a table, under their usual names or those of `--columns`."""

import difflib
from collections.abc import Iterable, Mapping, Sequence

import pandas as pd

from dlmjax.data.nested import field
from dlmjax.data.table_files import plain_name
from dlmjax.errors import DlmjaxError, unknown

# Each column to read, with the names it may go by. The first name found wins.
type Names = Mapping[str, Sequence[str]]
# The user's name for some of those columns, as {"ours": "theirs"} or "ours=theirs,...".
type Columns = str | Mapping[str, str] | None

_MAX_LISTED = 40


def parse_columns(columns: Columns, ours: Iterable[str]) -> dict[str, str]:
    if columns and isinstance(columns, str):
        pairs = [each.partition("=")[::2] for each in columns.split(",")]
    else:
        pairs = list(dict(columns or {}).items())
    parsed, known = {}, list(ours)
    for name, theirs in pairs:
        if not theirs.strip():
            raise DlmjaxError(f"columns are given as ours=theirs, such as label=gold, not {name!r}")
        if (name := plain_name(name)) not in known:
            raise unknown("column on the left of ours=theirs", name, known)
        if name in parsed:
            raise DlmjaxError(f"columns names {name} twice")
        parsed[name] = theirs.strip()
    return parsed


def with_user_names(names: Names, columns: Mapping[str, str]) -> Names:
    """A column that the user has named is read for that purpose alone."""
    taken = {plain_name(columns[ours]) for ours in columns if ours in names}
    usual = {ours: [name for name in names[ours] if name not in taken] for ours in names}
    return usual | {ours: [columns[ours], *usual[ours]] for ours in columns if ours in names}


def pick_columns(raw: pd.DataFrame, names: Names, origin: str, has_flag: bool) -> pd.DataFrame:
    """The columns of `names` that `raw` has.

    For error messages, `attrs` keeps its own names and whether the command has `--columns`.
    """
    plain = [plain_name(name) for name in raw.columns]
    picked, used = {}, set()
    for ours, aliases in names.items():
        for alias in aliases:
            name, *path = [alias] if plain_name(alias) in plain else alias.split(".")
            if (name := plain_name(name)) not in plain:
                continue
            if plain.count(name) > 1:
                raise DlmjaxError(f"{origin} has more than one column named {name}")
            column = raw.iloc[:, plain.index(name)].astype(object)
            if path:
                column = pd.Series(
                    [field(cell, path) for cell in column.tolist()], raw.index, object
                )
            if not path or column.notna().any():
                picked[ours] = column
                used |= {name, plain_name(alias)}
                break
    table = pd.DataFrame(picked, index=raw.index)
    table.attrs = {"found": tuple(map(str, raw.columns)), "used": frozenset(used), "flag": has_flag}
    return table


def require(table: pd.DataFrame, *columns: str) -> None:
    if not (absent := [column for column in columns if column not in table]):
        return
    message = f"{table.index[0]}: no column named {', '.join(absent)}; {_found(table)}"
    if table.attrs.get("flag"):
        ours, used = absent[0].split()[0], table.attrs["used"]
        unused = [name for name in table.attrs["found"] if name and plain_name(name) not in used]
        theirs = difflib.get_close_matches(ours, unused, 1) or unused[-1:] or ["NAME"]
        message += f". Say which column is which, as in --columns {ours}={theirs[0]}"
    raise DlmjaxError(message)


def user_names_absent(table: pd.DataFrame, columns: Mapping[str, str]) -> dict[str, str]:
    """The entries of `columns` that `table` lacks."""
    used = table.attrs.get("used", ())
    return {ours: theirs for ours, theirs in columns.items() if plain_name(theirs) not in used}


def require_user_names(table: pd.DataFrame, columns: Mapping[str, str]) -> None:
    for ours, theirs in user_names_absent(table, columns).items():
        raise DlmjaxError(
            f"{table.index[0]}: no column named {theirs}, as given in --columns {ours}={theirs}; "
            + _found(table)
        )


def _found(table: pd.DataFrame) -> str:
    found = [name[:60] for name in table.attrs.get("found", table.columns) if name]
    more = ", ..." if len(found) > _MAX_LISTED else ""
    return f"its columns are {', '.join(found[:_MAX_LISTED])}{more}"
