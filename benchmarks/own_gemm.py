"""A GEMM in OpenCL C, tuned here and by Kernel Tuner, on this machine's OpenCL device.

    python -m benchmarks.own_gemm [--trials 32] [--seeds 10] [--strategies bayes_opt ...]

Both get the same source, space and number of trials. Each seed's winners are then timed again in
turns, with their values checked. A ratio above 1 means that ours is faster.
"""

import argparse
import random
import warnings

import kernel_tuner
import numpy as np

import remote_tune
from benchmarks.kernels import in_turns
from benchmarks.scratch import empty_records

SIZE = 512
ROUNDS = 40  # the winners are close, and one timing can be off by half
SOURCE = f"""#define SIZE {SIZE}
#define JOIN(a, b) a##b
#define WIDE(name, width) JOIN(name, width)
__kernel void gemm(__global const float *a, __global const float *b, __global float *c) {{
    const int column = get_global_id(0) * VECTORS * WIDTH, row = get_global_id(1) * ROWS;
    WIDE(float, WIDTH) sums[ROWS][VECTORS] = {{0}};
    for (int start = 0; start < SIZE; start += STEPS) {{
        _Pragma("unroll") for (int k = start; k < start + STEPS; k++)
        _Pragma("unroll") for (int r = 0; r < ROWS; r++)
        _Pragma("unroll") for (int v = 0; v < VECTORS; v++)
            sums[r][v] += a[(row + r) * SIZE + k] * WIDE(vload, WIDTH)(v, b + k * SIZE + column);
    }}
    _Pragma("unroll") for (int r = 0; r < ROWS; r++)
    _Pragma("unroll") for (int v = 0; v < VECTORS; v++)
        WIDE(vstore, WIDTH)(sums[r][v], v, c + (row + r) * SIZE + column);
}}"""
PARAMETERS = {
    "ROWS": [1, 2, 4, 8],
    "VECTORS": [1, 2, 4],
    "WIDTH": [2, 4, 8, 16],
    "STEPS": [1, 2, 4],
    "block_size_x": [1, 2, 4, 8, 16],
    "block_size_y": [1, 2, 4, 8, 16],
}
RESTRICTIONS = ["ROWS * VECTORS <= 16", f"block_size_x * VECTORS * WIDTH <= {SIZE}"]
A, B = np.random.default_rng(0).uniform(-1, 1, (2, SIZE, SIZE)).astype(np.float32)


def kernel(parameters):
    return remote_tune.OpenCLKernel(
        SOURCE,
        "gemm",
        {"a": A, "b": B, "c": remote_tune.Argument("float32", A.shape, output=True)},
        [f"{SIZE} // (VECTORS * WIDTH)", f"{SIZE} // ROWS"],
        local_size=["block_size_x", "block_size_y"],
        parameters=parameters,
        restrictions=RESTRICTIONS,
        reference=np.matmul,
    )


def peer_winner(strategy, trials, seed):
    random.seed(seed)
    np.random.seed(seed)
    results, _ = kernel_tuner.tune_kernel(
        *("gemm", SOURCE, (SIZE, SIZE), [A, B, np.zeros_like(A)], PARAMETERS),
        grid_div_x=["block_size_x", "VECTORS", "WIDTH"],
        grid_div_y=["block_size_y", "ROWS"],
        restrictions=RESTRICTIONS,
        strategy=strategy,
        strategy_options={"max_fevals": trials},
        lang="OpenCL",
        quiet=True,
    )
    best = min((r for r in results if isinstance(r.get("time"), float)), key=lambda r: r["time"])
    return {name: int(best[name]) for name in PARAMETERS}


def timer(session, config):
    """`run` checks the values, and gives a median."""
    return lambda: [session.run(kernel(config)).latency_ms]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=32)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--strategies", nargs="+", default=["bayes_opt", "genetic_algorithm"])
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    names, rows = ["ours", *args.strategies], []
    with empty_records(), remote_tune.Session(device="opencl") as session:
        print(session.device.name)
        for seed in range(args.seeds):
            with empty_records():
                ours = session.tune(kernel(PARAMETERS), trials=args.trials, seed=seed).winner.config
            winners = [ours, *(peer_winner(name, args.trials, seed) for name in args.strategies)]
            rows.append(in_turns(*(timer(session, config) for config in winners), rounds=ROUNDS))
            for name, ms, config in zip(names, rows[-1], winners, strict=True):
                print(f"seed {seed}, {name}: {ms:.3f} ms {list(config.values())}", flush=True)
    times = np.array(rows).T
    ours_ms = times[0].mean()
    print(f"ours: mean {ours_ms:.3f} ms")
    for name, theirs in zip(args.strategies, times[1:], strict=True):
        error = np.std(theirs - times[0], ddof=1) / np.sqrt(args.seeds) / ours_ms
        ratio = f"ratio {theirs.mean() / ours_ms:.3f}, with a standard error of {error:.3f}"
        print(f"{name}: mean {theirs.mean():.3f} ms, {ratio}")


if __name__ == "__main__":
    main()
