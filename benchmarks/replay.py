"""The product's search, replayed over Kernel Tuner cache files in place of a device.

    python benchmarks/replay.py FILE... --trials 64 --seeds 20

The last line is the mean fraction of the best recorded speed, for the search and for random
picks. A configuration that failed when it was recorded costs a trial here too.
"""

import argparse
import gzip
import json
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from remote_tune.search.strategy import Search


def load(path):
    """Parameters, one row for each configuration; and times, infinite for failures."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        cache = json.load(file)
    entries, columns = list(cache["cache"].values()), []
    for name in cache["tune_params_keys"]:
        values = np.array([entry[name] for entry in entries])
        columns.append(
            values if values.dtype.kind in "iuf" else np.unique(values, return_inverse=True)[1]
        )
    times = [t if isinstance(t := entry["time"], int | float) else np.inf for entry in entries]
    return np.stack(columns, axis=1).astype(np.float32), np.array(times)


def searched(features, times, trials, seed):
    search, best = Search(features, features.shape[1], seed), np.inf
    for _ in range(min(trials, len(times))):
        row = search.ask()
        search.tell(row, times[row] if np.isfinite(times[row]) else None)
        best = min(best, times[row])
    return times.min() / best


def at_random(features, times, trials, seed):
    picks = np.random.default_rng(seed).choice(times, min(trials, len(times)), replace=False)
    return times.min() / picks.min()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--trials", type=int, default=64)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    threadpool_limits(1)
    seeds, rows = range(args.first_seed, args.first_seed + args.seeds), []
    for path in args.files:
        space = load(path)
        rows.append(
            [np.mean([how(*space, args.trials, s) for s in seeds]) for how in (searched, at_random)]
        )
        print(f"{path.name}: search {rows[-1][0]:.3f}, random {rows[-1][1]:.3f}", flush=True)
    print(
        json.dumps(
            dict(zip(("search", "random"), np.mean(rows, axis=0).round(4).tolist(), strict=True))
        )
    )


if __name__ == "__main__":
    main()
