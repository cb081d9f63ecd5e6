"""The priced floor of each mode on one H200. These are projections: nothing runs.

python benchmarks/priced_floors.py
"""

import itertools

import h200
import h200_sampling
import h200_training

if __name__ == "__main__":
    print(f"{'':48}{'rows':>5}{'ms a row':>10}{'matmul':>8}{'GB':>7}")
    for name, (work, rows, _) in itertools.chain(h200_sampling.floors(), h200_training.floors()):
        kernels = [(stage.calls, kernel) for stage in work.stages for kernel in stage.kernels]
        share = sum(n * k.runs * k.flops for n, k in kernels) / h200.MATMUL_RATE / work.seconds
        ms, peak = 1e3 * work.seconds / rows, work.peak_bytes / 1e9
        print(f"{name:48}{rows:5}{ms:10.3f}{share:8.0%}{peak:7.1f}", flush=True)
