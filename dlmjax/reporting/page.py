"""The report as one HTML file that carries its own figures and tables."""

import base64
import io
import mimetypes
import re
import warnings
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.figure
import matplotlib.style
import matplotlib.text

import dlmjax
from dlmjax.evaluation.summary import csv_bytes
from dlmjax.reporting import section as s
from dlmjax.reporting.analysis import Analysis
from dlmjax.reporting.drawing import STYLE
from dlmjax.reporting.fonts import fallback_style
from dlmjax.terminal import notice, printable

# A longer table starts folded.
_OPEN_ROWS = 14
# Of a longer table, only the CSV is whole.
_SHOWN_ROWS = 400
# Without dates, the same runs give the same bytes.
_METADATA: dict[str, Any] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}

# Parts of an SVG with no visible effect, removed since the page embeds each SVG twice.
_SVG_PADDING = re.compile(
    rb"(?<=>)\n *(?=<)"  # indentation
    rb'|(?<=<g) id="[^"<]*"'  # names of groups
    rb'| transform="rotate\(-0 [^"<]*"'  # rotations by nothing
    rb"|(?<=\.\d\d)\d+(?=[^<>]*>)"  # within a tag, less than a hundredth of a point
)
_CSV_DECIMALS = 8


def downloads(sections: list[s.Section]) -> dict[str, bytes]:
    """Every figure as SVG and PDF, and every table as CSV, by file name."""
    files: dict[str, bytes] = {}
    lacking: set[str] = set()
    for section in sections:
        for figure in section.figures:
            drawn, undrawn = _drawn(figure)
            files |= drawn
            lacking |= set(undrawn)
        for table in section.tables:
            files[table.file_name] = csv_bytes(table.frame.round(_CSV_DECIMALS))
    if lacking:
        notice(
            f"No installed font has the characters {''.join(sorted(lacking)):.20}, so the PDF "
            "figures show boxes for them. For Korean, Japanese and Chinese install Noto Sans CJK "
            "(fonts-noto-cjk on Debian), and for other scripts their Noto Sans."
        )
    return files


def render(
    analyses: list[Analysis],
    sections: list[s.Section],
    notices: list[str],
    summary: list[str],
    files: dict[str, bytes],
) -> str:
    def address(name: str) -> str:
        kind = mimetypes.types_map[Path(name).suffix]
        return f"data:{kind};base64,{base64.b64encode(files[name]).decode()}"

    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Characters that reverse the direction of text could disguise a response.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    template = resources.files("dlmjax.reporting").joinpath("page.html").read_text("utf-8")
    scope = [
        s.counted(sum(len(each.runs) for each in analyses), "run"),
        s.counted(sum(len(each.items) for each in analyses), "item"),
        s.counted(sum(each.items["scenario"].nunique() for each in analyses), "scenario"),
        f"dlmjax {dlmjax.__version__}",
    ]
    return environment.from_string(template).render(
        scope=scope,
        notices=notices,
        summary=summary,
        sections=sections,
        address=address,
        laid_out=_laid_out,
        open_rows=_OPEN_ROWS,
    )


def _drawn(figure: s.Plot) -> tuple[dict[str, bytes], str]:
    """The figure's files, and the characters in it that no installed font has."""

    def draw() -> matplotlib.figure.Figure:
        figure.draw(canvas := matplotlib.figure.Figure(layout="constrained"))
        return canvas

    files = {}
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # named once, by the caller
        canvas = draw()
        texts = (each.get_text() for each in canvas.findobj(matplotlib.text.Text))
        fallback, lacking = fallback_style("".join(texts))
        if fallback:
            matplotlib.rcParams.update(fallback)
            canvas = draw()
        for kind, metadata in _METADATA.items():
            canvas.savefig(content := io.BytesIO(), format=kind, metadata=metadata)
            files[f"{figure.name}.{kind}"] = content.getvalue()
            # The second format can reuse the first one's layout.
            canvas.set_layout_engine(None)
    files[f"{figure.name}.svg"] = _SVG_PADDING.sub(b"", files[f"{figure.name}.svg"])
    return files, lacking


def _laid_out(table: s.Table) -> dict[str, Any]:
    """Headings, and each entry as a value and an interval. Columns with nothing in them go."""
    frame = table.frame.head(_SHOWN_ROWS)
    shown = {}
    for name, how in table.shown.items():
        plain = name.replace("_", " ").capitalize()
        heading, form = how if isinstance(how, tuple) else (plain, how)
        if name in frame and (frame[name].any() if form is s.yes else frame[name].notna().any()):
            shown[name] = heading, form

    def entry(record: dict[str, Any], name: str) -> tuple[str, str]:
        form = shown[name][1]
        value = form(record[name])
        return value, s.with_interval(record, name, form).removeprefix(value).strip()

    return {
        "headings": [heading for heading, _ in shown.values()],
        "kinds": ["text" if form is s.text else "number" for _, form in shown.values()],
        "rows": [[entry(record, name) for name in shown] for record in frame.to_dict("records")],
    }
