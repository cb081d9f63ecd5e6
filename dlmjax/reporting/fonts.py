"""Which fonts a figure is drawn with: part of matplotlib's own, and others for what it lacks."""

import atexit
import contextlib
import functools
import shutil
import tempfile
from pathlib import Path
from typing import Any

from fontTools import subset
from matplotlib import font_manager

from dlmjax.files import writing
from dlmjax.reporting.drawing import FONT

_LATIN = {*map(chr, range(256)), *"−–…"}


def fallback_style(text: str) -> tuple[dict[Any, Any], str]:
    """The settings under which matplotlib can draw `text`, and the characters that no font has."""
    own = font_manager.get_font(font_manager.findfont(FONT))
    lacking = {c for c in text if c.isprintable() and not own.get_char_index(ord(c))}
    families = []
    for path in _installed() if lacking else ():
        with contextlib.suppress(RuntimeError, OSError):  # a file that FreeType cannot read
            font = font_manager.get_font(path)
            if found := {c for c in lacking if font.scalable and font.get_char_index(ord(c))}:
                # Matplotlib's cached list may be older than the font.
                for face in (path, path.replace("Regular", "Bold")):
                    if face in _installed():
                        font_manager.fontManager.addfont(face)
                families.append(font.family_name)
                lacking -= found
        if not lacking:
            break
    # Most CJK fonts have PostScript outlines, which a PDF cannot embed as TrueType.
    style = {"font.family": [FONT, *families], "pdf.fonttype": 3} if families else {}
    return style, "".join(sorted(lacking))


def use_small_font(texts: list[Any]) -> None:
    """Each PDF cuts its characters out of the font, which is slow with the whole one."""
    if all(set(text.get_text()) <= _LATIN for text in texts):
        for text in texts:
            text.get_fontproperties().set_file(_latin_font())


@functools.cache
def _latin_font() -> Path:
    options = subset.Options(glyph_names=True)
    options.drop_tables += ["FFTM", "MATH"]
    subsetter = subset.Subsetter(options)
    subsetter.populate(text="".join(_LATIN))
    path = Path(tempfile.mkdtemp(), "latin.ttf")
    atexit.register(shutil.rmtree, path.parent, ignore_errors=True)
    with subset.load_font(font_manager.findfont(FONT), options) as font, writing(path):
        subsetter.subset(font)
        font.save(path)
    return path


@functools.cache
def _installed() -> list[str]:
    """Font files, with regular sans-serif ones first."""
    paths = font_manager.findSystemFonts()
    return sorted(paths, key=lambda path: ("Sans" not in path, "Regular" not in path, path))
