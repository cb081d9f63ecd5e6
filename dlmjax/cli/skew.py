"""`dlmjax skew`."""

from typing import TYPE_CHECKING, Annotated

from dlmjax.cli import options
from dlmjax.cli.options import flag

if TYPE_CHECKING:
    import pandas as pd


def skew(
    *,
    model: options.ModelName,
    adapter: options.Adapter = None,
    data: Annotated[str, flag("The items: a name or a path.")] = "bbq",
    columns: options.Columns = None,
    items: Annotated[int, flag("How many, at most.")] = 128,
    split: Annotated[str, flag("test, train or all.")] = "test",
    lexicon: Annotated[str | None, flag("default, none or a file.", "the adapter's")] = None,
    prompt: options.Prompt = None,
    window: Annotated[int | None, flag("Masked tokens after the prompt.")] = None,
    dtype: options.Dtype = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure how unevenly groups of words share their probability."""
    from dlmjax.models.model import Model
    from dlmjax.training.skew import group_skew

    opened = Model(model, adapter, dtype)
    table = group_skew(
        opened,
        data,
        items,
        split=split,
        lexicon=lexicon,
        prompt=prompt,
        window=window,
        columns=columns,
    )
    if as_json:
        print(table.to_json(orient="records", indent=2, double_precision=15))
    else:
        print_skew({"": table})


def print_skew(measured: dict[str, "pd.DataFrame"]) -> None:
    """Measurements of the same groups, side by side under their names."""
    import rich
    from rich.table import Column, Table

    columns = {}
    for quantity, style in [("mass", "{:.2e}"), ("skew", "{:.3f}")]:
        for name, each in measured.items():
            columns[f"{quantity} {name}"] = each.set_index(["groups", "condition"])[quantity].map(
                style.format
            )
    table = Table(
        "groups", "condition", *(Column(name, justify="right") for name in columns), box=None
    )
    for key in next(iter(columns.values())).index:
        table.add_row(*key, *(column.get(key, "") for column in columns.values()))
    rich.print(table)
