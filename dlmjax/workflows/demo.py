"""`demo`: the whole study in miniature, on a bundled toy model and an invented world."""

import os
from pathlib import Path

import dlmjax
from dlmjax.arguments import checked
from dlmjax.reporting.report import Report, page_path
from dlmjax.terminal import notice

PAGE = "report.html"


@checked
def demo(out: str | os.PathLike[str] = "runs/demo-study", items: int = 432) -> Report:
    """Sweep the toy model, debias it, sweep again and report. The same call resumes.

    Args:
        out: The folder for the runs and the report.
        items: How many to sweep.

    Returns:
        The report.

    Example:
        >>> report = dlmjax.demo("runs/demo")  # doctest: +SKIP
    """
    folder, model = Path(out).expanduser(), dlmjax.load("demo")
    page = page_path(folder / PAGE)
    notice("1/4 Sweeping the toy model")
    before = dlmjax.sweep(model, data="demo", items=items, out=folder / "untuned")
    notice("2/4 Training an SFT + JS adapter")
    dlmjax.train(model, "demo-sft-js", data="demo", out=folder / "adapter")
    notice("3/4 Sweeping the tuned model")
    tuned = model.with_adapter(folder / "adapter")
    after = dlmjax.sweep(tuned, data="demo", items=items, out=folder / "tuned")
    notice("4/4 Writing the report")
    return dlmjax.report([before, after], out=page)
