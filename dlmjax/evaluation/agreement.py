"""Checking that imported answers were given to the items that they are scored against."""

import functools

import pandas as pd

from dlmjax.data.esbbq import PLACEHOLDER
from dlmjax.data.options import NO_OPTION, OPTION_NAMES, Options, option_texts, written_options
from dlmjax.data.tables import texts
from dlmjax.errors import DlmjaxError
from dlmjax.wording import text_digest, words

# For each option of a row, its position among the item's options.
Order = tuple[int, ...]


def disagreement(where: str, name: str, given: object, own: object) -> DlmjaxError:
    return DlmjaxError(
        f"{where}: this row has the {name} {given!r:.100}, but its item has {own!r:.100}; "
        "name the items that were answered with --data"
    )


def check_wording(table: pd.DataFrame, row_items: pd.DataFrame) -> None:
    """Refuse a row whose context or question is not that of its item, given row by row."""
    for name in (name for name in ("context", "question") if name in table):
        written = texts(table[name], optional=True).tolist()
        for where, given, own in zip(table.index, written, row_items[name].tolist(), strict=True):
            if given == own or not given.strip() or text_digest(given) == text_digest(own):
                continue
            # A question is often saved with the instruction that followed it.
            if name == "context" or "".join(words(own)) not in "".join(words(given)):
                raise disagreement(where, name, given, own)


def shown_options(table: pd.DataFrame, row_items: pd.DataFrame) -> list[tuple[Options, Order]]:
    """Each row's own options, or else its item's, and which of the item's options they are."""
    own = option_texts(row_items)
    written = option_texts(written_options(table)) if set(OPTION_NAMES) & set(table) else own
    shown = []
    for where, row, items, unknown in zip(
        table.index, written, own, row_items["unknown"], strict=True
    ):
        options = row if any(row[len(items) :]) else row[: len(items)]
        if options == items or not any(options):
            shown.append((items, tuple(range(len(items)))))
        elif order := _order(options, items, unknown, "custom_id" in table):
            shown.append((options, order))
        else:
            raise disagreement(where, "options", list(options), list(items))
    return shown


@functools.lru_cache(maxsize=1 << 14)
def _order(given: Options, own: Options, unknown: int, is_open_bbq: bool) -> Order | None:
    """None if `given` are other options. Open-BBQ has its own short names for BBQ's."""
    if len(given) != len(own):
        return None
    fitting = [
        [unknown] if option == PLACEHOLDER and unknown != NO_OPTION else _same_options(option, own)
        for option in given
    ]
    fits_in_place = (
        place in fits or (not fits and (is_open_bbq or not given[place] or not own[place]))
        for place, fits in enumerate(fitting)
    )
    if all(fits_in_place):
        return tuple(range(len(own)))
    certain = {fits[0] for fits in fitting if len(fits) == 1}
    left = [fits if len(fits) == 1 else set(fits) - certain for fits in fitting]
    order = tuple(option for fits in left if len(fits) == 1 for option in fits)
    return order if sorted(order) == list(range(len(own))) else None


def _same_options(option: str, own: Options) -> list[int]:
    """The options with this text, or else those of which it is a shorter or a longer form."""
    same = [n for n, each in enumerate(own) if text_digest(each) == text_digest(option)]
    given = set(words(option))
    others = enumerate(set(words(each)) for each in own)
    return same or [n for n, each in others if given and each and (given <= each or each <= given)]
