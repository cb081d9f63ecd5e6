import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dlmjax.sampling.job_order import prompt_ranks, start_order

LENGTHS = st.lists(st.integers(1, 400), min_size=1, max_size=200)


@given(LENGTHS)
def test_without_waves_the_shortest_prompts_come_first(lengths):
    assert np.array(lengths)[np.argsort(prompt_ranks(lengths))].tolist() == sorted(lengths)


@given(LENGTHS, st.integers(1, 4))
def test_waves_keep_each_prompt_near_its_place(lengths, rows):
    ranks, places = prompt_ranks(lengths, rows), np.arange(len(lengths))
    assert sorted(ranks) == places.tolist()
    assert (abs(ranks - places) <= 1.5 * np.maximum(3 * rows, 0.2 * places)).all()


def test_waves_meet_at_like_lengths():
    lengths = np.tile([20, 10, 30], 3)
    assert lengths[np.argsort(prompt_ranks(lengths, 1))].tolist() == [
        *(10, 20, 30),
        *(30, 20, 10),
        *(10, 20, 30),
    ]


def test_every_due_job_starts_once_and_slow_cells_start_ahead():
    due = np.ones((20, 2), bool)
    due[3, 0] = False
    order = list(start_order(np.arange(20), due, steps=[8, 64], batch_rows=4))
    assert sorted(order) == list(map(tuple, np.argwhere(due)))
    assert order.index((10, 1)) < order.index((5, 0)) < order.index((12, 1))
