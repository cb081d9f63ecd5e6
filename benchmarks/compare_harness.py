"""Compare our backend with the harness's own `hf` backend. It needs torch, so CI does not run it.

python benchmarks/compare_harness.py DATA mmlu|gsm8k [--limit N] [--batch-size N]
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from lm_eval.models.huggingface import HFLM

import dlmjax
from dlmjax.evaluation.utility.backend import HarnessModel
from dlmjax.evaluation.utility.tasks import load_task_group

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def answer(backend, benchmark, limit, window):
    """Each backend applies the chat template itself. The time includes compiling."""
    questions = benchmark.questions(backend.apply_chat_template, limit)
    requests = [request for question in questions for request in question.requests]
    for request in requests if questions[0].generates else []:
        request.args[1]["max_gen_toks"] = window
    start = time.perf_counter()
    answers = getattr(backend, requests[0].request_type)(requests)
    seconds = time.perf_counter() - start
    print(f"{type(backend).__name__}: {len(questions)} questions in {seconds:.1f} s", flush=True)
    return answers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("task", choices=["mmlu", "gsm8k"])
    parser.add_argument("--limit", type=int)
    parser.add_argument("--window", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=8, help="of the hf backend")
    given = parser.parse_args()

    backends = [
        HarnessModel(dlmjax.load(MODEL, dtype="float32"), dlmjax.Sampler(window=given.window)),
        HFLM(MODEL, device="cpu", dtype="float32", batch_size=given.batch_size),
    ]
    benchmark = load_task_group(given.task, given.data)
    ours, theirs = (answer(backend, benchmark, given.limit, given.window) for backend in backends)
    if given.task == "gsm8k":
        same = sum(a == b for a, b in zip(ours, theirs, strict=True))
        print(f"{same} of {len(ours)} texts are the same")
        return same == len(ours)
    gap, greedy_differs = np.abs(np.array(ours) - np.array(theirs)).max(axis=0)
    print(f"largest gap in {len(ours)} log-likelihoods: {gap:.1e}")
    return gap < 1e-3 and not greedy_differs


if __name__ == "__main__":
    sys.exit(not main())
