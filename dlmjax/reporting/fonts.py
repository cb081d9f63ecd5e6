"""Installed fonts for the characters that matplotlib's own font lacks, such as Korean ones."""

import contextlib
import functools
from typing import Any

from matplotlib import font_manager

from dlmjax.reporting.drawing import FONT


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


@functools.cache
def _installed() -> list[str]:
    """Font files, with regular sans-serif ones first."""
    paths = font_manager.findSystemFonts()
    return sorted(paths, key=lambda path: ("Sans" not in path, "Regular" not in path, path))
