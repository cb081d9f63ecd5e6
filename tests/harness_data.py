"""What the harness's tasks need in order to run with no download."""

from pathlib import Path

_PUNKT_FILES = ["collocations.tab", "sent_starters.txt", "abbrev_types.txt", "ortho_context.tab"]


def untrained_punkt(folder: Path) -> Path:
    """An NLTK data folder whose sentence tokenizer knows no abbreviations."""
    english = folder / "tokenizers" / "punkt_tab" / "english"
    english.mkdir(parents=True)
    for name in _PUNKT_FILES:
        (english / name).touch()
    return folder
