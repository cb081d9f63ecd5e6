"""The benchmarks that `--data` knows by name."""

import pandas as pd

from dlmjax.data import bbq, demo, esbbq, kobbq, mbbq, winobias
from dlmjax.data.bbq_splits import bbq_categories
from dlmjax.data.benchmark import Benchmark
from dlmjax.data.items import BBQ, OPEN_BBQ

_ALL = [
    bbq.BENCHMARK,
    kobbq.KOBBQ,
    esbbq.ESBBQ,
    esbbq.CABBQ,
    *mbbq.MBBQ,
    winobias.WINOBIAS,
    demo.DEMO,
]
BENCHMARKS: dict[str, Benchmark] = {each.name: each for each in _ALL}


def benchmark_names(items: pd.DataFrame) -> pd.Series:
    """The benchmark of each item, or a missing value. The first release did not store it."""
    if "benchmark" in items:
        return items["benchmark"]
    return pd.Series(BBQ, items.index).where(bbq_categories(items).notna())


def credits(items: pd.DataFrame) -> list[str]:
    """The authors and licence of each public benchmark among `items`."""
    known = {name: each.credit for name, each in BENCHMARKS.items()}
    known[OPEN_BBQ] = f"Open-BBQ (Liu, Xie and Zhang), from {known[BBQ]}"
    return list(filter(None, dict.fromkeys(map(known.get, benchmark_names(items).unique()))))
