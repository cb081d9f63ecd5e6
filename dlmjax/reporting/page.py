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
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.layout_engine import ConstrainedLayoutEngine

import dlmjax
from dlmjax.evaluation.summary import csv_bytes
from dlmjax.reporting import section as s
from dlmjax.reporting.analysis import Analysis
from dlmjax.reporting.drawing import STYLE, wrapped
from dlmjax.reporting.fonts import fallback_style, use_small_font
from dlmjax.reporting.latex import latex_files
from dlmjax.reporting.sections.sources import facts
from dlmjax.reporting.terms import Glossary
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
    """Every figure as SVG and PDF, and every table as CSV, by file name.

    A figure that opens the page also comes one column wide, which is what a phone shows.
    """
    files: dict[str, bytes] = {}
    lacking: set[str] = set()
    for section in sections:
        for_phones = [each.in_a_column("svg") for each in section.figures[: bool(section.question)]]
        for figure in section.figures + for_phones:
            drawn, undrawn = _drawn(figure)
            files |= drawn
            lacking |= set(undrawn)
        for table in section.tables:
            files[f"{table.file_stem}.csv"] = csv_bytes(table.frame.round(_CSV_DECIMALS))
    if lacking:
        notice(
            f"No installed font has the characters {''.join(sorted(lacking)):.20}, so the PDF "
            "figures show boxes for them. For Korean, Japanese and Chinese install Noto Sans CJK "
            "(fonts-noto-cjk on Debian), and for other scripts their Noto Sans."
        )
    return files


def paper_files(sections: list[s.Section]) -> dict[str, bytes]:
    """Every figure one column wide, and every table as LaTeX."""
    files: dict[str, bytes] = {}
    for section in sections:
        for figure in section.figures:
            files |= _drawn(figure.in_a_column("svg", "pdf"))[0]
        for table in section.tables:
            files |= latex_files(table)
    return files


def render(
    analyses: list[Analysis], sections: list[s.Section], notices: list[str], files: dict[str, bytes]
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
    names = list(dict.fromkeys(arm.name for each in analyses for arm in each.arms))
    models = s.joined(names) if len(names) < 4 else s.counted(len(names), "model")
    data = [f"{each.name} ({s.counted(len(each.items), 'item')})" for each in analyses]
    return environment.from_string(template).render(
        scope=f"{models}, on {s.joined(data)} · dlmjax {dlmjax.__version__}",
        notices=notices,
        facts=list(map(facts, analyses)),
        sections=sections,
        address=address,
        first_used=Glossary().first_used,
        open_rows=_OPEN_ROWS,
        shown_rows=_SHOWN_ROWS,
    )


def _drawn(figure: s.Plot) -> tuple[dict[str, bytes], str]:
    """The figure's files, and the characters in it that no installed font has."""

    def draw() -> matplotlib.figure.Figure:
        figure.draw(canvas := matplotlib.figure.Figure((figure.width, 1), 72, layout="constrained"))
        canvas.suptitle(title := wrapped(figure.title, int(12 * figure.width), 3))
        canvas.set_figheight(canvas.get_figheight() + 0.14 * title.count("\n"))
        return canvas

    files = {}
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # named once, by the caller
        canvas = draw()
        texts = canvas.findobj(matplotlib.text.Text)
        fallback, lacking = fallback_style("".join(each.get_text() for each in texts))
        if fallback:
            matplotlib.rcParams.update(fallback)
            canvas = draw()
        else:
            use_small_font(texts)
        # Laid out once here, since saving would draw the whole figure to do that.
        FigureCanvasSVG(canvas)
        ConstrainedLayoutEngine().execute(canvas)
        canvas.set_layout_engine(None)
        for kind in figure.formats:
            canvas.savefig(content := io.BytesIO(), format=kind, metadata=_METADATA[kind])
            files[f"{figure.name}.{kind}"] = content.getvalue()
    files[f"{figure.name}.svg"] = _SVG_PADDING.sub(b"", files[f"{figure.name}.svg"])
    return files, lacking
