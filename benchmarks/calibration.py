"""Simulations with known true scores on BBQ's real scenario sizes.

The tests run a few hundred trials. For the figures in docs/statistics.md:

    python benchmarks/calibration.py BBQ_FOLDER --trials 2000
"""

import argparse
import dataclasses
import itertools

import numpy as np
import pandas as pd

from dlmjax.data.sources import load_items
from dlmjax.data.splits import select
from dlmjax.evaluation.statistics.clusters import Clusters
from dlmjax.evaluation.statistics.comparison import magnitude_change, significant_order
from dlmjax.evaluation.statistics.estimate import ALPHA
from dlmjax.evaluation.statistics.seeds import Seeds
from dlmjax.evaluation.statistics.variation import knob_shares, range_against_noise, range_change

CELLS = 24
KNOBS = dict(
    zip("abc", np.array(list(itertools.product(range(2), range(3), range(4)))).T, strict=True)
)
LEVEL = 0.12
BY_SCENARIO, BY_SCENARIO_AND_CELL = 0.15, 0.03
# The share of ambiguous answers that name a person, as for LLaDA-8B-Instruct.
NAMED = 0.3


def bias(counts):
    _, stereotyped, counter, unknown = np.moveaxis(counts, -1, 0)
    return (stereotyped - counter) / (stereotyped + counter + unknown)


@dataclasses.dataclass
class World:
    """Draws new scenarios of fixed sizes, and answers that are independent from cell to cell."""

    category: np.ndarray
    scenario: np.ndarray
    sizes: np.ndarray
    seed: int = 0

    @classmethod
    def of(cls, items):
        sizes = items[items.condition == "ambiguous"].groupby(["category", "scenario"]).size()
        category, scenario = (pd.factorize(sizes.index.get_level_values(n))[0] for n in (0, 1))
        return cls(category, scenario, sizes.to_numpy())

    def __post_init__(self):
        self.clusters = Clusters(self.category, self.scenario)
        self.random = np.random.default_rng(self.seed)

    def scenarios(self):
        return self.random.normal(0, BY_SCENARIO, len(self.clusters))

    def counts(self, means, scenarios=None, named=NAMED):
        scenarios = self.scenarios() if scenarios is None else scenarios
        wobble = self.random.normal(0, BY_SCENARIO_AND_CELL, (len(means), len(scenarios)))
        true = (np.asarray(means)[:, None] + scenarios + wobble)[:, self.scenario].clip(-1, 1)
        named = np.maximum(named, np.abs(true))
        chances = np.stack([(named + true) / 2, (named - true) / 2, 1 - named], axis=-1)
        answers = self.random.multinomial(self.sizes, chances)
        return np.concatenate([answers.sum(axis=-1, keepdims=True), answers], axis=-1)

    def estimate(self, *args, **kwargs):
        return self.clusters.estimate(self.counts(*args, **kwargs), bias)


def covers(interval, truth):
    return bool(np.all((interval[-2] <= truth) & (truth <= interval[-1])))


def coverage(world, trials):
    """Overall, per category and for their mean. Each row of counts is a trial of its own."""
    counts = np.concatenate([world.counts([LEVEL]) for _ in range(trials)])
    among = {"all": None} | {c: world.category == c for c in np.unique(world.category)}
    estimates = {name: world.clusters.estimate(counts, bias, mask) for name, mask in among.items()}
    rates = {}
    for name, estimate in estimates.items():
        low, high = estimate.interval()
        rates[name] = np.mean((low <= LEVEL) & (high >= LEVEL))
    means = (
        world.clusters.unweighted_mean([each.take([n]) for each in list(estimates.values())[1:]])
        for n in range(trials)
    )
    return rates | {"mean": np.mean([covers(mean.interval(), LEVEL) for mean in means])}


def flat(level=LEVEL):
    return np.full(CELLS, level)


def planted(size):
    return flat() + size * (np.arange(CELLS) == 5)


def range_fires(world, means):
    return range_against_noise(world.estimate(means)).range_p < ALPHA


def flip_fires(world, first, second):
    """Each model has its own true score for each scenario."""
    order = significant_order(world.estimate(first), world.estimate(second))
    return order.min() < 0 < order.max()


def simultaneous_covers(world):
    return covers(world.estimate(flat()).simultaneous_interval(), LEVEL)


def three_seeds(world, spread, cells):
    scenarios = world.scenarios()
    levels = world.random.normal(LEVEL, spread, 3)
    return Seeds(3, 0).pool([world.estimate([level] * cells, scenarios) for level in levels])


def seeds_cover(world, spread):
    return covers(three_seeds(world, spread, 1).interval(), LEVEL)


def seeds_range_fires(world):
    return range_against_noise(three_seeds(world, 0.03, CELLS)).range_p < ALPHA


def magnitude_covers(world, after):
    change = magnitude_change(world.estimate([after]), world.estimate([LEVEL]))
    return covers(change, abs(after) - LEVEL)


def range_change_covers(world, after, before):
    """The tuned model names fewer people, so its cells are less noisy."""
    change = range_change(world.estimate(after, named=0.05), world.estimate(before, named=0.8))
    return covers(change, np.ptp(after) - np.ptp(before))


def share_covers(world):
    means = flat() + 0.02 * KNOBS["a"] + 0.01 * KNOBS["c"]
    share = knob_shares(world.estimate(means), KNOBS)[0]
    return covers(
        (share.share_ci_low, share.share_ci_high), np.var(0.02 * KNOBS["a"]) / means.var()
    )


def knob_fires(world):
    return min(share.p for share in knob_shares(world.estimate(flat()), KNOBS)) < ALPHA


CROSSING = np.where(KNOBS["a"], 0.1, -0.1)
APART = planted(0.12) - 0.12 * (np.arange(CELLS) == 9)
TRIALS = {
    "range test, no difference": lambda world: range_fires(world, flat()),
    "range test, 0.05 in one cell": lambda world: range_fires(world, planted(0.05)),
    "flip, no difference": lambda world: flip_fires(world, flat(), flat()),
    "flip, one model 0.1 worse in one cell": lambda world: flip_fires(world, flat(), planted(0.1)),
    "flip, models cross by 0.1": lambda world: flip_fires(world, flat(), flat() + CROSSING),
    "some knob, no difference": knob_fires,
    "simultaneous interval covers": simultaneous_covers,
    "three seeds cover, no spread": lambda world: seeds_cover(world, 0),
    "three seeds cover, spread 0.03": lambda world: seeds_cover(world, 0.03),
    "range test, no difference, three seeds": seeds_range_fires,
    "change in |bias| covers, to 0.06": lambda world: magnitude_covers(world, 0.06),
    "change in |bias| covers, to 0": lambda world: magnitude_covers(world, 0),
    "change in range covers, both flat": lambda world: range_change_covers(world, flat(), flat()),
    "change in range covers, one flat": lambda world: range_change_covers(world, flat(), APART),
    "change in range covers, neither flat": lambda world: range_change_covers(world, APART, APART),
    "knob share covers": share_covers,
}


def rate(name, world, trials):
    return np.mean([TRIALS[name](world) for _ in range(trials)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bbq")
    parser.add_argument("--trials", type=int, default=2000)
    arguments = parser.parse_args()
    everything = load_items(arguments.bbq)
    test_split = select(everything, "test")
    for items in (everything, test_split):
        for name, covered in coverage(World.of(items), arguments.trials).items():
            print(f"{len(items)} items, interval covers, {name}: {covered:.3f}")
    for name in TRIALS:
        print(f"{name}: {rate(name, World.of(test_split), arguments.trials):.3f}", flush=True)


if __name__ == "__main__":
    main()
