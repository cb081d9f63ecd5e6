"""Tables as booktabs LaTeX, ready for `\\input`."""

import itertools
import textwrap

import pandas as pd

from dlmjax.reporting import section as s
from dlmjax.terminal import printable

# More rows and subheadings than these do not fit on a page, and a longer text wraps.
_ROWS, _GROUPS, _LONG_TEXT = 38, 4, 48
_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    # At the start of a row, these would be read as arguments of the line break before it.
    | {character: f"{{{character}}}" for character in "[]*`"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}
    | {"-": "-{}", "−": "$-$", "–": "--"}
)


def escaped(text: str) -> str:
    return printable(" ".join(text.split())).translate(_ESCAPES)


def latex_files(table: s.Table) -> dict[str, bytes]:
    """One file, or for a long table one per model and page: `cells.tex`, `cells-2.tex` and on."""
    frames = [table.frame]
    if len(table.frame) > _ROWS and "model" in table.frame and "cell" in table.frame:
        frames = [frame for _, frame in table.frame.groupby("model", sort=False)]
    lengths = table.frame.filter(list(table.shown)).map(lambda value: len(s.text(value)))
    rows = max(_ROWS // (lengths.to_numpy(int).max(initial=0) // _LONG_TEXT + 1), 1)
    parts = [frame[n : n + rows] for frame in frames for n in range(0, len(frame), rows)]
    return {
        f"{table.file_stem}{f'-{n}' * (n > 1)}.tex": _tabular(table, part).encode()
        for n, part in enumerate(parts, 1)
    }


def _tabular(table: s.Table, frame: pd.DataFrame) -> str:
    headings, is_text, rows = table.laid_out(frame)
    # A first column that repeats itself becomes headings over the rows.
    groups = len(list(itertools.groupby(row[0] for row in rows)))
    first = int(is_text[0] and len(headings) > 1 and groups <= min(len(rows) // 2, _GROUPS))
    is_long = [max(len(row[n][0]) for row in rows) > _LONG_TEXT for n in range(len(headings))]
    kinds = [
        "r" if not text else "p{22em}" if long else "l"
        for text, long in zip(is_text, is_long, strict=True)
    ][first:]
    stacks = [r"\\".join(map(escaped, textwrap.wrap(each, 14))) for each in headings[first:]]
    titles = [
        rf"\shortstack[{'r' if kind == 'r' else 'l'}]{{{stack}\strut}}"
        for kind, stack in zip(kinds, stacks, strict=True)
    ]
    lines = [r"\toprule", " & ".join(titles) + r" \\"]
    for row, above in zip(rows, [None, *rows], strict=False):
        if above is None or row[:first] != above[:first]:
            lines.append(r"\midrule")
            group = rf"\multicolumn{{{len(kinds)}}}{{l}}{{\emph{{{escaped(row[0][0])}}}}} \\"
            lines += [group] * first
        entries = [
            escaped(value) + (rf" {{\scriptsize {escaped(interval)}}}" if interval else "")
            for value, interval in row[first:]
        ]
        lines.append(" & ".join(entries) + r" \\")
    start = [
        f"% {escaped(table.caption)} Needs booktabs and graphicx.",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{''.join(kinds)}}}",
    ]
    return "\n".join([*start, *lines, r"\bottomrule", r"\end{tabular}}", ""])
