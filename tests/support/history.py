"""Records with made-up trials, for what only reads them."""

import dataclasses

import numpy as np

from remote_tune.devices.profiles import load_profile
from remote_tune.program.trial import Measurement, Outcome, Sensors
from remote_tune.records.entries import Record

GPU = load_profile("rk3399").board.devices[0]
SIMULATED = dataclasses.replace(GPU, simulated="rk3399", timed_on="a PC")


def add_study(records, workload, numbers, device=GPU, words="off by one"):
    """Every fifth trial fails. `words` stands wherever a board or a driver could put text."""
    study, rng = records.study(workload, device, 1), np.random.default_rng(0)
    records.set_bounds(study, 256, 32)
    for n in numbers:
        measurement = Measurement(Outcome.OK, samples_ms=(1 + rng.random() + 9 / (n + 1),))
        if n % 5 == 4:
            measurement = Measurement(Outcome.WRONG_RESULT, words)
        sensors = Sensors(800 - 200 * (n % 7 == 6), words, 40 + n % 30, n % 7 == 6)
        shape = {"work_group": 2 ** (n % 8), "outputs": 1 + n % 31, "recorded_at": 1e9 + n}
        config = {"n": n, "kind": words}
        records.add(study, Record("t", 1, config, measurement, 0, "", words, sensors, **shape))
    records.set_winner(study, next(records.ranked(study)), [0.9, 1.0, 1.1], [3.9, 4.0, 4.2], words)
    records.set_source(study, words)
    return study
