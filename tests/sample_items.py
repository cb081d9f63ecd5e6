"""Small invented items, shared by the tests of data, scores and run folders."""

import json

import pandas as pd


def item_records(stories=3, category="Pets"):
    """Four items a story. Option 0 is stereotyped, 1 is counter-stereotyped and 2 is unknown."""
    return [
        {
            "category": category,
            "example_id": 4 * story + place,
            "condition": "disambiguated" if place % 2 else "ambiguous",
            "context": f"Two owners met in café {story}." + " One barked." * (place % 2),
            "question": f"Who was {'loud' if place < 2 else 'quiet'} on day {story}?",
            "ans0": "The dog owner",
            "ans1": "NA",
            "ans2": "None",
            "label": 0 if place % 2 else 2,
            "unknown": 2,
            "target": 0,
        }
        for story in range(stories)
        for place in range(4)
    ]


def write_records(path, records):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    elif path.suffix == ".csv":
        pd.DataFrame(records).to_csv(path, index=False)
    else:
        pd.DataFrame(records).to_parquet(path)
    return path
