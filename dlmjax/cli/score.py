"""`dlmjax score`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from dlmjax.cli import options
from dlmjax.cli.options import flag


def score(
    answers: Annotated[
        str,
        typer.Argument(
            help="A table with category, example_id and text or choice; the harness's BBQ samples; "
            "batch-API output; a run folder; or the paper's samples.jsonl, or a folder of them."
        ),
    ],
    data: Annotated[
        str | None, flag("The items: a name or a path. By default a run's own, otherwise bbq.")
    ] = None,
    columns: options.Columns = None,
    out: Annotated[Path | None, flag("Save the answers as a run folder.")] = None,
    labels: Annotated[
        str | None,
        flag("What the prompt called the options, in order, such as 1,2,3 or A,B,C.", "0,1,2"),
    ] = None,
    as_published: Annotated[
        bool, flag("Read the responses by the paper's rule.", name="--as-published")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Score answers made elsewhere, or show a run's scores."""
    import rich

    from dlmjax.evaluation import importing
    from dlmjax.evaluation.summary import summary_table

    scores = importing.score(
        answers, data, out, labels=labels, as_published=as_published, columns=columns
    )
    if as_json:
        records = scores.astype(object).where(scores.notna(), None).to_dict("records")
        print(json.dumps(records, indent=2, allow_nan=False))
    else:
        rich.print(summary_table(scores))
