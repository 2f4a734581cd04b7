"""A link that makes progress is alive, and what it has carried is not carried again."""

import dataclasses
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import remote_tune
from remote_tune import Buffer, Role
from remote_tune.protocol.messages import SILENCE_S
from tests.support.farm import wait_for
from tests.support.programs import X, cpu_program
from tests.support.relay import Relay

SLOW = 100_000
OUTLASTS_SILENCE = int(1.3 * SILENCE_S * SLOW)


def carry(session, program, what, size):
    """Runs a program with `size` bytes of noise in its input, its output or its code."""
    noise, inputs = np.random.default_rng(size).integers(0, 256, size, np.uint8), {"x": X}
    if what == "code":
        program = dataclasses.replace(program, library=program.library + noise.tobytes())
    else:
        load = Buffer("load", "uint8", (size,), Role.INOUT if what == "output" else Role.INPUT)
        program = dataclasses.replace(program, buffers=(*program.buffers, load))
        inputs["load"] = noise
    done = session.execute(program, inputs, {"y": 2 * X})
    assert done.outcome == "ok", done.message
    if what == "output":
        np.testing.assert_array_equal(done.outputs["load"], noise)


def through(farm, relay, far, key, notices):
    farm.start_board(key=key, address=relay.address if far == "board" else None)
    tracker = relay.address if far == "job" else farm.address
    return remote_tune.Session(key=key, tracker=tracker, device="cpu", notify=notices.append)


def test_a_transfer_that_outlasts_the_limit_of_silence_ends_and_shows_progress(farm):
    program = cpu_program()

    def case(number, far, what):
        notices = []
        with (
            Relay(farm.port, SLOW) as relay,
            through(farm, relay, far, f"k{number}", notices) as session,
        ):
            carry(session, program, what, OUTLASTS_SILENCE + number)
        return notices

    cases = [(far, what) for far in ("job", "board") for what in ("input", "code")]
    with ThreadPoolExecutor() as threads:
        for notices in threads.map(case, range(len(cases)), *zip(*cases, strict=True)):
            assert notices
            for notice in notices:
                assert re.search(r"[\d.]+ of 1.3 MB at \d+ KB/s, \d+ s left", notice)


@pytest.mark.parametrize("far", ["job", "board"])
def test_a_transfer_resumes_after_a_reconnect(farm, far):
    program, size = cpu_program(), 2_000_000
    with (
        Relay(farm.port, 4_000_000) as relay,
        through(farm, relay, far, "lab", []) as session,
        ThreadPoolExecutor() as threads,
    ):
        for number, (what, crossings) in enumerate([("input", 1), ("code", 1), ("output", 2)]):
            before = relay.passed_bytes
            done = threads.submit(carry, session, program, what, size + number)
            cut_at = before + (crossings - 0.3) * size
            wait_for(lambda: relay.passed_bytes > cut_at or done.done())  # noqa: B023
            relay.reset()
            done.result(60)
            assert relay.passed_bytes - before < (crossings + 0.4) * size, what
