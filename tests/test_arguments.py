import numpy as np
import pandas as pd
import pytest
from sample_items import item_records

import dlmjax
from dlmjax import DlmjaxError
from dlmjax.arguments import checked

ITEMS = pd.DataFrame(item_records())


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        *((name, "seed", [0, 1]) for name in ("sweep", "generate", "utility", "train")),
        ("sweep", "seed", True),
        ("sweep", "items", 4.5),
        ("sweep", "prompt", ["a.txt", "b.txt"]),
        ("sweep", "cells", [{"window": 8}]),
        ("generate", "sampler", {"window": 8}),
        ("generate", "batch_size", "2"),
        ("utility", "grid", "no"),
        ("train", "steps", [1, 2]),
        ("train", "prompt", ["a.txt", "b.txt"]),
        ("train", "hold_out", "no"),
        ("train", "data", [ITEMS]),
    ],
)
def test_an_argument_of_the_wrong_type_is_refused(tiny_model, tmp_path, function, name, value):
    usual = {"prompts": "Hi"} if function == "generate" else {"out": tmp_path / "out"}
    usual |= {"data": ITEMS} if function in ("sweep", "train") else {}
    with pytest.raises(DlmjaxError, match=f"{name}.* must be"):
        getattr(dlmjax, function)(tiny_model("llada"), **usual | {name: value})
    assert not (tmp_path / "out").exists()


def test_numpy_scalars_arrive_as_pythons():
    @checked
    def types(seed: int | None, on: bool = False):
        return type(seed), type(on)

    assert types(np.int64(3), on=np.True_) == (int, bool)
