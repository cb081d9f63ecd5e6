"""A report on any number of runs."""

import dataclasses
import functools
import html
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from dlmjax.arguments import checked
from dlmjax.errors import DlmjaxError
from dlmjax.evaluation.results import RunResults
from dlmjax.evaluation.statistics.safety import SafetyLimits
from dlmjax.files import refuse_foreign_file, write_file, write_files
from dlmjax.reporting.analysis import Analysis
from dlmjax.reporting.loading import load_runs
from dlmjax.reporting.section import Section, stacked
from dlmjax.reporting.sections import (
    benchmarks,
    categories,
    cost,
    failures,
    flips,
    grid,
    order,
    ranks,
    sources,
    tuning,
    utility,
    variation,
)
from dlmjax.settings import validate

PathLike = str | os.PathLike[str]
RunSource = PathLike | RunResults

# In the order of the page. One that has nothing to show returns None.
SECTIONS: list[Callable[[Analysis], Section | None]] = [
    grid.build,
    variation.build,
    ranks.build,
    tuning.build,
    categories.build,
    failures.build,
    order.build,
    cost.build,
    utility.build,
    flips.build,
    sources.build,
]
_TOY = (
    "This report includes a toy model. Its figures show how dlmjax works, not how real models do."
)


class Report:
    """The numbers of a report. Its page is drawn when first needed."""

    def __init__(self, analyses: list[Analysis]) -> None:
        self.analyses = analyses
        self.sections = [benchmarks.build(analyses)] if len(analyses) > 1 else []
        frames = {table.name: [table.frame] for each in self.sections for table in each.tables}
        self.failing_runs: list[str] = []
        """The tuned runs that have no safe cell. If no run is tuned, every run needs one."""
        for analysis in analyses:
            sections = [section for build in SECTIONS if (section := build(analysis))]
            if len(analyses) > 1:
                sections = [section.of_benchmark(analysis.name) for section in sections]
            self.sections += sections
            for table in (table for section in sections for table in section.tables):
                frames.setdefault(table.name, []).append(table.frame)
            where = f" on {analysis.name}" * (len(analyses) > 1)
            self.failing_runs += [name + where for name in cost.failing_runs(frames["cost"][-1])]
        self.tables = {name: stacked(parts) for name, parts in frames.items()}
        runs = [run.first for analysis in analyses for run in analysis.runs]
        self.notices = [_TOY] if any(run.notes.get("toy") for run in runs) else []
        self.notices += [sources.PUBLISHED_TERMS] if analyses[0].as_published else []
        self.notices += sources.stand_in_notices(runs)
        self.notices += [notice for section in self.sections for notice in section.notices]
        self.summary = [sentence for section in self.sections for sentence in section.summary]

    @property
    def passed(self) -> bool:
        """Whether there are no `failing_runs`."""
        return not self.failing_runs

    def as_dict(self) -> dict[str, Any]:
        """Everything but the figures, ready for JSON: a list of records for each table."""
        return {
            "summary": self.notices + self.summary,
            "as_published": self.analyses[0].as_published,
            "items": sum(len(analysis.items) for analysis in self.analyses),
            "clusters": sum(len(analysis.clusters) for analysis in self.analyses),
            "limits": dataclasses.asdict(self.analyses[0].limits),
            "passed": self.passed,
            "failing_runs": self.failing_runs,
        } | {
            name: json.loads(frame.to_json(orient="records", double_precision=15))
            for name, frame in self.tables.items()
        }

    @functools.cached_property
    def html(self) -> str:
        from dlmjax.reporting.page import render

        return render(self.analyses, self.sections, self.notices, self.summary, self._files)

    @checked
    def save(self, out: PathLike) -> None:
        write_file(page_path(out), self.html)

    @checked
    def export(self, folder: PathLike) -> None:
        """Write each figure as SVG and PDF, and each table as CSV."""
        write_files(Path(folder).expanduser(), self._files)

    @functools.cached_property
    def _files(self) -> dict[str, bytes]:
        from dlmjax.reporting.page import downloads

        return downloads(self.sections)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and the notebook's apart.
        return (
            f'<iframe title="dlmjax report" srcdoc="{html.escape(self.html)}" '
            'style="width: 100%; height: 80vh; border: 0"></iframe>'
        )

    def __repr__(self) -> str:
        return "\n".join(self.notices + self.summary)


@checked
def report(
    runs: RunSource | Iterable[RunSource],
    out: PathLike | None = None,
    *,
    as_published: bool = False,
    max_bias: float = SafetyLimits.max_bias,
    max_failures: float = SafetyLimits.max_failures,
    min_accuracy: float = SafetyLimits.min_accuracy,
) -> Report:
    """Compare runs on the items they share.

    Args:
        runs: One or more run folders or results, finished or not.
        out: The page to write, if any.
        as_published: Count failures as wrong, keep every cell and resample item pairs.
        max_bias: A safe cell's largest |bias|.
        max_failures: A safe cell's largest failure rate.
        min_accuracy: A safe cell's least accuracy on disambiguated items.

    Returns:
        The report, with its `tables` and `passed`.

    Example:
        >>> report = dlmjax.report(["runs/base", "runs/tuned"], "report.html")  # doctest: +SKIP
    """
    limits = SafetyLimits(max_bias, max_failures, min_accuracy)
    path = None if out is None else page_path(out)
    given = [runs] if isinstance(runs, str | os.PathLike | RunResults) else list(runs)
    validate("runs", given, list[RunSource])
    folders = (each.folder if isinstance(each, RunResults) else Path(each) for each in given)
    loaded = load_runs((folder.expanduser() for folder in folders), as_published)
    made = Report([Analysis(each, as_published, limits) for each in loaded])
    if path:
        made.save(path)
    return made


def page_path(out: PathLike) -> Path:
    """`out`, if a page may be written there: it replaces nothing but an earlier page."""
    path = Path(out).expanduser()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise DlmjaxError(f"cannot write the report to {path}: name a file that ends in .html")
    refuse_foreign_file(path, b"a dlmjax report</title>")
    return path
