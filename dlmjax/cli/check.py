"""`dlmjax check`."""

from typing import Annotated

import typer

from dlmjax.cli.options import flag


def check(
    rule: Annotated[str, typer.Argument(help="FILE.py:NAME, MODULE:NAME or a built-in rule.")],
    schedule: Annotated[bool, flag("It is a schedule.", name="--schedule")] = False,
    vocab_size: Annotated[int, typer.Option(help="Tokens in the vocabulary.", min=8)] = 512,
) -> None:
    """Try your own remasking rule or schedule without a model."""
    from dlmjax.errors import DlmjaxError
    from dlmjax.sampling.checking import check_rule
    from dlmjax.terminal import printable

    try:
        print(printable(check_rule(rule, vocab_size, "schedule" if schedule else "remasking")))
    except DlmjaxError as error:
        try:
            check_rule(rule, vocab_size, "schedule")
        except DlmjaxError:
            raise error from None
        raise DlmjaxError(f"{rule} is a schedule, not a remasking rule: add --schedule") from None
