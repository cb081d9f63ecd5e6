"""A report on any number of runs."""

import dataclasses
import functools
import html
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from rich.cells import cell_len

from dlmjax.arguments import checked
from dlmjax.errors import DlmjaxError
from dlmjax.evaluation.results import RunResults
from dlmjax.evaluation.statistics.safety import SafetyLimits
from dlmjax.files import refuse_foreign_file, write_file, write_files
from dlmjax.reporting.analysis import Analysis
from dlmjax.reporting.loading import load_runs
from dlmjax.reporting.names import split_name
from dlmjax.reporting.pairing import pair_cells, split_comparison
from dlmjax.reporting.section import Section, Verdict, stacked
from dlmjax.reporting.sections import (
    benchmarks,
    categories,
    comparisons,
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
from dlmjax.terminal import printable
lazy from dlmjax.reporting.page import downloads, paper_files, render

PathLike = str | os.PathLike[str]
RunSource = PathLike | RunResults

# In the order of the page. One that has nothing to show returns None.
SECTIONS: list[Callable[[Analysis], Section | None]] = [
    variation.build,
    tuning.build,
    cost.build,
    comparisons.build,
    grid.build,
    ranks.build,
    categories.build,
    failures.build,
    order.build,
    utility.build,
    flips.build,
    sources.build,
]
_TOY = (
    "This report includes a toy model. Its figures show how dlmjax works, not how real models do."
)
_COLUMNS = 80
# A number stays on one line with its interval, and so does a p-value.
_WORD = re.compile(r"\(p [<=] \S+|\S+(?: \[\S+ \S+\]\S*)?")


class Report:
    """The numbers of a report. Its page is drawn when first needed."""

    def __init__(self, analyses: list[Analysis]) -> None:
        self.analyses = analyses
        for sides in analyses[0].comparisons:
            self._with_cells(*sides)  # refuses one that no benchmark has
        self.sections = [benchmarks.build(analyses)] if len(analyses) > 1 else []
        frames = {table.name: [table.frame] for each in self.sections for table in each.tables}
        self.failing_runs: list[str] = []
        """The tuned runs that have no safe cell. If no run is tuned, every run needs one."""
        for analysis in analyses:
            sections = [each for build in SECTIONS if (each := build(analysis))]
            sections = [each.on_data(f"{analysis.name} data") for each in sections]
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
        self.summary = [str(verdict) for section in self.sections for verdict in section.opening]
        self.summary += [sentence for section in self.sections for sentence in section.summary]
        self.tables["verdicts"] = pd.DataFrame(
            [(each.question, *verdict) for each in self.sections for verdict in each.verdicts],
            columns=["question", *Verdict._fields],
        )

    @checked
    def compare(self, first: str, second: str) -> pd.DataFrame:
        """One setting minus another, over the pairs of cells that agree in all else.

        Args:
            first: Rules, runs and `setting=value`, joined by commas, or a cell's label.
            second: What to subtract, written in the same way.

        Returns:
            A row per model, with the differences and their paired 95% intervals.

        Example:
            >>> report.compare("my_rule", "low_confidence")  # doctest: +SKIP
        """
        return pd.DataFrame(
            ({"benchmark": analysis.name} if len(self.analyses) > 1 else {}) | record
            for analysis in self._with_cells(first, second)
            for record in comparisons.compare(analysis, first, second)
        )

    def _with_cells(self, first: str, second: str) -> list[Analysis]:
        """The benchmarks that have both sides of a comparison."""
        errors = {}
        for analysis in self.analyses:
            try:
                pair_cells(analysis, first, second)
            except DlmjaxError as error:
                errors[analysis] = error
        if len(errors) == len(self.analyses):
            raise errors[self.analyses[0]]
        return [analysis for analysis in self.analyses if analysis not in errors]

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
        return render(self.analyses, self.sections, self.notices, self._files)

    @checked
    def save(self, out: PathLike) -> None:
        write_file(page_path(out), self.html)

    @checked
    def export(self, folder: PathLike) -> None:
        """Write each figure as SVG and PDF in two widths, and each table as CSV and LaTeX."""
        write_files(Path(folder).expanduser(), self._files | paper_files(self.sections))

    @functools.cached_property
    def _files(self) -> dict[str, bytes]:
        return downloads(self.sections)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and the notebook's apart.
        return (
            f'<iframe title="dlmjax report" srcdoc="{html.escape(self.html)}" '
            'style="width: 100%; height: 80vh; border: 0"></iframe>'
        )

    def __repr__(self) -> str:
        blocks = [_filled(notice) for notice in self.notices]
        for section in self.sections:
            if section.question:
                lines = [_filled(section.question)]
                for each in section.opening:
                    lines += [_filled(each.heading, "  "), _filled(each.reason, "    ")]
                blocks.append("\n".join(lines))
        blocks += [_filled(sentence) for section in self.sections for sentence in section.summary]
        return "\n\n".join(blocks)


def _filled(text: str, indent: str = "") -> str:
    lines: list[str] = []
    for word in _WORD.findall(printable(text)):
        if lines and cell_len(f"{lines[-1]} {word}") < _COLUMNS:
            lines[-1] += f" {word}"
        else:
            lines.append(indent + word)
    return "\n".join(lines)


@checked
def report(
    runs: RunSource | Mapping[str, Any] | Iterable[RunSource],
    out: PathLike | None = None,
    *,
    compare: str | Sequence[str] = (),
    rules: Mapping[str, str] | None = None,
    as_published: bool = False,
    max_bias: float = SafetyLimits.max_bias,
    max_failures: float = SafetyLimits.max_failures,
    min_accuracy: float = SafetyLimits.min_accuracy,
) -> Report:
    """Compare runs on the items they share.

    Args:
        runs: One or more run folders or results, finished or not. To name them, write
            "NAME=DIR", or give a dict from each name to its run or runs.
        out: The page to write, if any.
        compare: One or more comparisons, such as "my_rule minus low_confidence".
        rules: Your names for rules and schedules, such as `{"Ours": "my_rule"}`.
        as_published: Count failures as wrong, keep every cell and resample item pairs.
        max_bias: A safe cell's largest |bias|.
        max_failures: A safe cell's largest failure rate.
        min_accuracy: A safe cell's least accuracy on disambiguated items.

    Returns:
        The report, with its `tables` and `passed`.

    Example:
        >>> runs = {"Base": "runs/base", "Tuned": "runs/tuned"}
        >>> report = dlmjax.report(runs, "report.html")  # doctest: +SKIP
    """
    limits = SafetyLimits(max_bias, max_failures, min_accuracy)
    path = None if out is None else page_path(out)
    asked = list(map(split_comparison, [compare] if isinstance(compare, str) else compare))
    folders = [(name, folder.expanduser()) for name, folder in _named_folders(runs)]
    loaded = load_runs(folders, rules or {}, as_published)
    made = Report([Analysis(each, as_published, limits, asked) for each in loaded])
    if path:
        made.save(path)
    return made


def _named_folders(runs: Any, name: str | None = None) -> list[tuple[str | None, Path]]:
    if isinstance(runs, Mapping) and name is None:
        validate("the names of runs", list(runs), list[str])
        return [each for name, own in runs.items() for each in _named_folders(own, name)]
    is_many = isinstance(runs, Iterable) and not isinstance(runs, str)
    found = []
    for run in validate("runs", list(runs) if is_many else [runs], list[RunSource]):
        folder = run.folder if isinstance(run, RunResults) else Path(run)
        found.append(split_name(run) if isinstance(run, str) and name is None else (name, folder))
    return found


def page_path(out: PathLike) -> Path:
    """`out`, if a page may be written there: it replaces nothing but an earlier page."""
    path = Path(out).expanduser()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise DlmjaxError(f"cannot write the report to {path}: name a file that ends in .html")
    refuse_foreign_file(path, b"a dlmjax report</title>")
    return path
