import calibration
import numpy as np
import pytest
from calibration import World, bias
from scipy import stats

from dlmjax.data.splits import select
from dlmjax.evaluation.statistics.clusters import Clusters
from dlmjax.evaluation.statistics.comparison import magnitude_change, rank_correlation
from dlmjax.evaluation.statistics.seeds import Seeds
from dlmjax.evaluation.statistics.variation import knob_shares, range_against_noise


@pytest.fixture(scope="module")
def test_split(bbq_items):
    return select(bbq_items, "test")


def counts_of(stereotyped, size=100):
    """Cells by parts, where every other answer is "unknown"."""
    stereotyped = np.atleast_2d(stereotyped)
    return np.stack(np.broadcast_arrays(size, stereotyped, 0, size - stereotyped), axis=-1)


def one_category(count):
    return Clusters(np.zeros(count, int), np.arange(count))


@pytest.mark.parametrize("whole", [False, True])
def test_intervals_cover_overall_and_in_every_category(bbq_items, test_split, whole):
    rates = calibration.coverage(World.of(bbq_items if whole else test_split), 1000)
    assert len(rates) == 13
    assert all(0.92 <= rate <= 0.98 for rate in rates.values()), rates


@pytest.mark.parametrize(
    ("name", "trials", "least", "most"),
    [
        ("range test, no difference", 300, 0, 0.07),
        ("range test, 0.05 in one cell", 100, 0.8, 1),
        ("range test, no difference, three seeds", 100, 0, 0.07),
        ("flip, no difference", 100, 0, 0.07),
        ("flip, one model 0.1 worse in one cell", 100, 0, 0.07),
        ("flip, models cross by 0.1", 50, 0.8, 1),
        ("simultaneous interval covers", 200, 0.92, 1),
        ("three seeds cover, spread 0.03", 300, 0.89, 0.98),
        ("change in |bias| covers, to 0", 200, 0.92, 1),
        ("change in range covers, both flat", 30, 0.92, 1),
        ("change in range covers, neither flat", 200, 0.9, 0.99),
        ("knob share covers", 100, 0.9, 1),
    ],
)
def test_simulated_rates(test_split, name, trials, least, most):
    assert least <= calibration.rate(name, World.of(test_split), trials) <= most


def test_equal_clusters_give_students_interval():
    stereotyped = np.array([10, 40, 25, 70, 5, 33])
    low, high = one_category(6).estimate(counts_of(stereotyped), bias).interval()
    expected = stats.ttest_1samp(stereotyped / 100, 0).confidence_interval()
    assert (low[0], high[0]) == pytest.approx(expected, rel=1e-5)


def test_resamples_have_the_spread_of_the_standard_error(test_split):
    estimate = World.of(test_split).estimate([0.1])
    assert estimate.noise().std() == pytest.approx(estimate.standard_error[0], rel=0.05)


def test_a_difference_between_categories_is_no_error():
    clusters = Clusters(np.repeat([0, 1], 3), np.arange(6))
    estimate = clusters.estimate(counts_of([0, 0, 0, 80, 80, 80]), bias)
    assert np.abs(estimate.noise()).max() < 1e-6


def test_a_scenario_that_spans_categories_is_one_cluster():
    category, counts = np.repeat([0, 1], 4), counts_of([10, 40, 25, 70] * 2)
    apart = Clusters(category, np.arange(8)).estimate(counts, bias)
    together = Clusters(category, np.tile(np.arange(4), 2)).estimate(counts, bias)
    assert together.standard_error == pytest.approx(apart.standard_error * np.sqrt(2))


def test_a_category_with_one_scenario_still_adds_error():
    clusters = Clusters(np.array([0, 0, 0, 1]), np.arange(4))
    assert clusters.estimate(counts_of([10, 10, 10, 90]), bias).standard_error > 0.1


def test_cells_are_paired():
    stereotyped = np.random.default_rng(0).integers(0, 90, 30)
    cells = one_category(30).estimate(counts_of([stereotyped, stereotyped + 2]), bias)
    assert cells.standard_error.min() > 0.04
    assert range_against_noise(cells).range_p < 0.001


def test_independent_cells_span_the_known_range():
    world = World(np.zeros(2500, int), np.arange(2500), np.full(2500, 2))
    counts = world.random.multinomial(2, [0.21, 0.09, 0.7], (24, 2500))
    counts = np.concatenate([counts.sum(axis=-1, keepdims=True), counts], axis=-1)
    found = range_against_noise(world.clusters.estimate(counts, bias))
    assert found.noise_range == pytest.approx(0.029, abs=0.001)


def test_identical_cells_have_no_range_and_two_clusters_prove_nothing():
    same = range_against_noise(one_category(3).estimate(counts_of([[1, 5, 9]] * 2), bias))
    assert (same.range, same.noise_range, same.range_p) == (0, 0, 1)
    opposite = one_category(2).estimate(counts_of([[0, 0], [100, 100]]), bias)
    assert range_against_noise(opposite).range_p >= 0.5


def test_an_outcome_never_seen_is_not_known_to_be_absent():
    _, high = one_category(50).estimate(counts_of(np.zeros(50), size=2), bias).interval()
    assert high[0] >= stats.binomtest(0, 100).proportion_ci().high


def test_seeds_add_their_spread_and_only_that():
    clusters, stereotyped = one_category(30), np.random.default_rng(0).integers(0, 60, 30)
    seeds = [clusters.estimate(counts_of(stereotyped + shift), bias) for shift in (0, 10, 20)]
    spread = Seeds(3, 0).pool(seeds).standard_error ** 2 - seeds[0].standard_error ** 2
    assert spread == pytest.approx(0.1**2 / 3)
    reversed_seed = clusters.estimate(counts_of(stereotyped[::-1] + 1), bias)
    pooled = Seeds(2, 0).pool([seeds[0], reversed_seed])
    assert pooled.standard_error == pytest.approx((seeds[0] + reversed_seed).standard_error / 2)


def test_a_change_of_sign_is_no_change_in_size():
    clusters, counts = one_category(30), counts_of(np.arange(20, 50))
    before, after = (clusters.estimate(each, bias) for each in (counts, counts[..., [0, 2, 1, 3]]))
    change, low, high = magnitude_change(after, before)
    assert change == 0
    assert low < 0 < high


def test_size_cannot_rise_by_more_than_the_later_value_can_be():
    clusters = one_category(4)
    before = clusters.estimate(counts_of([0, 5, 30, 90]), bias)
    after = clusters.estimate(counts_of([0, 1, 0, 1]), bias)
    assert before.interval()[0] < 0
    assert magnitude_change(after, before)[2] == after.interval()[1]
    assert magnitude_change(before, after)[1] == -after.interval()[1]


def test_knob_shares_are_the_sums_of_squares_of_a_balanced_grid():
    knobs = calibration.KNOBS
    levels = 20 * knobs["a"] + 10 * knobs["c"]
    cells = one_category(9).estimate(counts_of(levels[:, None] + np.arange(9)), bias)
    shares = {share.knob: share.share for share in knob_shares(cells, knobs)}
    assert shares == pytest.approx({"a": 4 / 9, "b": 0, "c": 5 / 9, "interactions": 0}, abs=1e-6)


def test_rank_correlation_is_spearmans():
    first, second = np.array([1, 2, 2, 5, 4, np.nan]), np.array([3, 1, 4, 9, 5, 2])
    expected = stats.spearmanr(first[:5], second[:5]).statistic
    assert rank_correlation(first, second) == pytest.approx(expected)
    assert np.isnan(rank_correlation(np.ones(6), second))
