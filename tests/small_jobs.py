"""Settings of the smallest jobs. Tests that share them share their compiled programs too."""

import json

import pandas as pd

GRID = {
    "window": 16,
    "block_length": 8,
    "tokens_per_step": "2,4",
    "remasking": "origin",
    "temperature": 1,
}
ITEMS = pd.DataFrame(
    {
        "category": "Age",
        "condition": condition,
        "context": f"{place}{clue}",
        "question": question,
        **{"ans0": "a", "ans1": "b", "ans2": "?", "unknown": 2, "target": 0, "label": label},
    }
    for place in ("x", "y z")
    for condition, clue, label in [("ambiguous", "", 2), ("disambiguated", " a", 0)]
    for question in ("1", "2")
)
SETTINGS = {
    **{"rank": 4, "steps": 4, "batch_size": 4, "micro_batch_size": 4, "learning_rate": 3e-3},
    **{"window": 8, "prompt": "{context}{question}{ans0}{ans1}{ans2}", "hold_out": False},
    **{"checkpoint_every": 1, "skew_items": 0, "progress": False},
}


def write_utility_data(folder):
    """Two invented questions each for GSM8K and MMLU."""
    for path in ("gsm8k/test.jsonl", "mmlu/test/anatomy_test.csv"):
        (folder / path).parent.mkdir(parents=True)
    sums = [{"question": f"{n} and 1?", "answer": f"#### {n + 1}"} for n in range(2)]
    (folder / "gsm8k/test.jsonl").write_text("\n".join(map(json.dumps, sums)))
    (folder / "mmlu/test/anatomy_test.csv").write_text("Arms?,1,2,3,4,B\nEars?,2,3,4,5,A\n")
    return str(folder)


def blank_figure(figure):
    """In place of drawing, which takes longer than a small sweep. test_report_page.py checks it."""
    return {f"{figure.name}.{kind}": b"" for kind in ("svg", "pdf")}, ""
