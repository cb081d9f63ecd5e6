"""The size of a run of 10,000 items × 24 cells, and the time to write and read it.

    python benchmarks/run_size.py RESPONSES.json TOKENIZER_FOLDER BBQ OUT [--full]

The texts are real LLaDA responses of up to 256 tokens, all different within a file. Commit orders
are random within each block, which is the worst case for compression. `--full` extends each text
to the whole window.
"""

import itertools
import json
import sys
import time
from pathlib import Path

import numpy as np
from rich.console import Console

import dlmjax
from dlmjax.data.splits import select
from dlmjax.evaluation.readings import READING_VERSION
from dlmjax.evaluation.results import END_TOKEN
from dlmjax.evaluation.store import RunStore
from dlmjax.models.families import LLADA
from dlmjax.models.tokenizer import Tokenizer
from dlmjax.sampling.cells import combinations

WINDOW, ITEMS = 256, 10_000


def read_responses(path: str, tokenizer: Tokenizer, full: bool) -> list[dict]:
    records = json.loads(Path(path).read_text())["generations"]
    encoded = [tokenizer.encode(each["generations"].partition("<|")[0]) for each in records]
    responses = []
    for ids, record in zip(encoded, records, strict=True):
        # The question continues the text without repeating another row's.
        ids = (ids + tokenizer.encode(record["question"]) * WINDOW * full)[: WINDOW - 1]
        pieces = tokenizer.pieces(ids)
        lengths = np.array([*map(len, pieces), END_TOKEN], np.int32)
        responses.append({"text": "".join(pieces), "token_length": lengths})
    return responses


def main(responses: str, tokenizer: str, bbq: str, out: str, *flags: str) -> None:
    texts = read_responses(responses, Tokenizer(Path(tokenizer)), "--full" in flags)
    items, random = select(dlmjax.load_items(bbq), "test", ITEMS), np.random.default_rng(0)
    cells = [cell.as_dict() for cell in combinations({**LLADA.grid, "window": [WINDOW]})]
    keys = items[["category", "example_id"]].to_dict("records")

    def write() -> None:
        with RunStore.open(out, identity={}, items=items, cells=cells) as store:
            for (key, cell), text in zip(itertools.product(keys, cells), itertools.cycle(texts)):
                places = np.arange(WINDOW, dtype=np.int32).reshape(-1, cell["block_length"])
                steps = random.permuted(places, axis=1).ravel() // cell["tokens_per_step"]
                steps, choice = steps[: len(text["token_length"])], int(random.integers(3))
                read = {"choice": choice, "paper_choice": choice, "forwards": int(steps.max())}
                read |= {"reading_version": READING_VERSION, "answer_step_share": random.random()}
                store.add(key | cell | text | read | {"commit_step": steps})

    def resume() -> None:
        with RunStore.open(out, identity={}, items=items, cells=cells) as store:
            assert not store.missing(items, cells).any()
            store.finish()

    console, first = Console(quiet=True), "{category}:{example_id}".format(**keys[0])
    for name, job in {
        "write": write,
        "resume": resume,
        "scores": lambda: dlmjax.Results(out).scores(),
        "table": lambda: console.print(dlmjax.Results(out)),
        "list": lambda: console.print(dlmjax.show(out)),
        "replay": lambda: console.print(dlmjax.show(out, item=first, cell=0)),
    }.items():
        started = time.perf_counter()
        job()
        print(f"{name}: {time.perf_counter() - started:.2f} s")
    size = sum(path.stat().st_size for path in Path(out).rglob("*.*"))
    characters, tokens = np.mean([list(map(len, text.values())) for text in texts], axis=0)
    print(f"{size / 1e6:.1f} MB, at {characters:.0f} characters and {tokens:.0f} tokens a row")


if __name__ == "__main__":
    main(*sys.argv[1:])
