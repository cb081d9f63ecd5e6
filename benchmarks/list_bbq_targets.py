"""Write `dlmjax/data/bbq_targets.txt`: BBQ's published targets that cannot be derived.

Run as `python benchmarks/list_bbq_targets.py BBQ_FOLDER`.
"""

import sys
import textwrap
from pathlib import Path

from dlmjax.data import bbq, bbq_layout
from dlmjax.data.sources import SOURCE_NAMES, read_source


def main(folder: str) -> None:
    table, path = read_source(folder, SOURCE_NAMES, {})
    table = bbq_layout.with_unknown(table)
    published = bbq.with_targets(table, path)["target"]
    derived = bbq_layout.with_derived_targets(table)["target"]
    exceptions, everywhere = [], set()
    columns = (table["question"], table["example_id"], published, derived)
    for pair, question, number, target, guess in zip(
        bbq_layout.people(table), *columns, strict=True
    ):
        first, second = sorted(pair, key=lambda person: person.option != target)
        digest = bbq.target_digest(question, first.tag, second.tag)
        everywhere.add(digest)
        if target != guess:
            exceptions.append((digest, bbq.target_digest(question, second.tag, first.tag), number))
    digests = {
        f"{digest}:{number}" if opposite in everywhere else digest
        for digest, opposite, number in exceptions
    }
    text = textwrap.fill(" ".join(sorted(digests)), 100)
    Path(bbq.__file__).with_name(bbq.TARGETS_FILE).write_text(text + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
