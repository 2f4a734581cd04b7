"""A workload's inputs and right answers, from which trials are made."""

import dataclasses
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from remote_tune.program.program import Program
from remote_tune.program.trial import Check, TensorDigest, Timing, Trial
from remote_tune.schedules.limits import Target
from remote_tune.tuning.client import TrackerClient
from remote_tune.workloads.base import Array, Expected

BASE_LIMIT_S = 10.0
SLOWEST_FLOPS = 5e7  # a right kernel on a small, throttled core

# Enough samples to tell close finalists apart, and to report a figure.
CAREFUL = Timing(min_samples=9, max_samples=41, budget_s=0.25)
ONCE = Timing(min_samples=5, max_samples=41, budget_s=0.25)  # for a Program on its own


def run_limit_s(flops: int) -> float:
    return BASE_LIMIT_S + flops / SLOWEST_FLOPS


class TestData:
    def __init__(
        self,
        client: TrackerClient,
        target: Target,
        inputs: Mapping[str, Array],
        expected: Mapping[str, Expected],
    ) -> None:
        self._target = target
        self._inputs = tuple(
            TensorDigest(name, client.offer(values)) for name, values in inputs.items()
        )
        self._checks = [
            Check(n, client.offer(e.values), e.atol, e.rtol) for n, e in expected.items()
        ]

    def trial(
        self, programs: Sequence[Program], timing: Timing, error_growth: float = 1.0, **options: Any
    ) -> Trial:
        checks = tuple(dataclasses.replace(c, atol=c.atol * error_growth) for c in self._checks)
        device, threads = self._target.device.identity, self._target.threads
        identity = uuid.uuid4().hex
        return Trial(
            identity, device, (*programs,), self._inputs, checks, timing, threads, **options
        )
