"""Batches follow free memory and the work, and are halved when memory runs out."""

import jax
import numpy as np
import pandas as pd
import pytest
from small_jobs import ITEMS, SETTINGS

import dlmjax
from dlmjax.data.labels import Labels
from dlmjax.evaluation.forcing import ForcedChoice
from dlmjax.evaluation.utility.likelihood import Pair, likelihoods
from dlmjax.models import devices
from dlmjax.models.batch_limits import GPU_LIMITS
from dlmjax.models.batch_sizer import BatchSizer
from dlmjax.models.transformer import Transformer

OUT_OF_MEMORY = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
CONTEXTS = [np.arange(first, first + 11, dtype=np.int32) for first in range(20, 23)]


def test_a_size_is_capped_by_memory_and_by_the_work():
    sizer = BatchSizer(GPU_LIMITS, shards=2, room=1000)
    assert sizer.rows(64, row_bytes=10) == 2 * 64
    assert sizer.rows(64, row_bytes=10, fixed_bytes=500) == 2 * 48
    assert sizer.rows(64, row_bytes=10, fixed_bytes=5000) == 2
    assert sizer.rows(64, row_bytes=10, requested=999) == 1000
    assert sizer.rows(64, row_bytes=10, requested=10**9, work=7) == 8


def test_halving_shrinks_batches_of_every_width_and_ends_in_one_error():
    sizer = BatchSizer(GPU_LIMITS, shards=1, room=1000)
    assert (sizer.rows(4, 100), sizer.halve(OUT_OF_MEMORY)) == (4, 2)
    assert (sizer.rows(4, 100, requested=4), sizer.rows(8, 50)) == (2, 4)
    assert sizer.halve(OUT_OF_MEMORY) == 1 and sizer.fits(1)
    assert sizer.halve(OUT_OF_MEMORY) == 1 and not sizer.fits(1)
    with pytest.raises(dlmjax.DlmjaxError, match="out of memory with one row") as raised:
        sizer.halve(OUT_OF_MEMORY)
    assert "fsdp" not in str(raised.value)


def test_another_error_is_not_taken_for_running_out():
    with pytest.raises(ValueError, match="shape"), BatchSizer(GPU_LIMITS, 1, 1000).halving():
        raise ValueError("wrong shape")


def score(model):
    found = dict(likelihoods(model, [Pair(each, each[:1]) for each in CONTEXTS]))
    return [found[place].log_probability for place in range(len(CONTEXTS))]


def force(model):
    labels = [Labels.numbered(3)] * len(CONTEXTS)
    return ForcedChoice(model, 11, labels).choices(CONTEXTS, labels)


def skew(model):
    table = dlmjax.group_skew(model, ITEMS, 4, split="all", prompt=SETTINGS["prompt"], window=8)
    return pd.concat([table["mass"], table["skew"]]).tolist()


@pytest.mark.parametrize("job", [score, force, skew])
def test_a_job_follows_free_memory_and_survives_running_out(job, tiny_model, monkeypatch, capsys):
    model, call = tiny_model("dream"), Transformer.__call__
    expected = pytest.approx(job(model), rel=1e-4)

    def with_one_row(network, tokens, *rest):
        if len(tokens) > 1:
            raise OUT_OF_MEMORY
        return call(network, tokens, *rest)

    monkeypatch.setattr(Transformer, "__call__", with_one_row)
    assert job(model) == expected
    assert "Out of memory" in capsys.readouterr().err
    monkeypatch.setattr(devices, "free_memory", lambda device: 1000)
    assert job(model) == expected
    assert "Out of memory" not in capsys.readouterr().err
