"""Each tensor in transit is an open file, and a checked model can have a thousand."""

import dataclasses

import numpy as np
import pytest

import remote_tune
from remote_tune import Buffer, Role
from tests.support.farm import BIN
from tests.support.programs import X, cpu_program, doubles


def under(limit, program):
    return ["sh", "-c", f'ulimit {limit}; exec "$@"', "sh", BIN / program]


def restart_tracker(farm, limit):
    farm.tracker.end()
    farm.spawn(*under(limit, "remote-tune"), "tracker", "--port", farm.port).expect("listening")


def carry(session, count):
    """Sends that many tensors to the board and back. A few are equal."""
    values = {f"t{n}": np.array([n % (count - 10)], np.int32) for n in range(count)}
    program = cpu_program()
    loads = (Buffer(name, "int32", (1,), Role.INOUT) for name in values)
    program = dataclasses.replace(program, buffers=(*program.buffers, *loads))
    done = session.execute(program, {"x": X, **values}, {"y": 2 * X}, samples=1)
    assert {name: done.outputs[name] for name in values} == values


def test_more_tensors_than_a_process_may_open_at_first(farm):
    restart_tracker(farm, "-Sn 256")
    farm.start_board(launcher=under("-Sn 256", "rpc_server"))
    with farm.session(device="cpu") as session:
        carry(session, 500)


def test_outputs_that_the_tracker_cannot_hold_end_in_an_error(farm):
    restart_tracker(farm, "-n 100")
    farm.start_board()
    with farm.session(device="cpu") as session:
        with pytest.raises(remote_tune.Error, match="ask for fewer or smaller outputs"):
            carry(session, 80)
        assert doubles(session, cpu_program()).outcome == "ok"
