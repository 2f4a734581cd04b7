import contextlib
import re
import shlex
import sys

import psutil
import pytest

from remote_tune.server import service
from remote_tune.server.shells import LocalShell
from remote_tune.server.supervisor import Supervisor
from tests.support.boards import stand_in
from tests.support.farm import command, is_running, wait_for
from tests.support.programs import DOUBLE, cpu_program, doubles, opencl_program


@pytest.fixture
def packed(tmp_path):
    path = tmp_path / "with space/rpc_server.pyz"
    assert command("pack-server", "-o", path).returncode == 0
    return path


def hiding(tmp_path, *modules):
    """Variables under which Python cannot import these."""
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({modules}))"
    )
    return {"PYTHONPATH": str(tmp_path)}


def test_the_packed_server_is_small_and_needs_nothing_of_the_hosts(farm, packed, tmp_path):
    assert packed.stat().st_size < 1 << 20
    absent = "tvm", "xgboost", "click", "rich", "cryptography", "psutil", "pyopencl", "ziglang"
    env = hiding(tmp_path, *absent)
    farm.start_board("--simulate", "RK3399", launcher=[sys.executable, packed], env=env)
    with farm.session() as session:
        assert doubles(session, opencl_program(DOUBLE)).outcome == "ok"


def test_the_server_loads_neither_tvm_nor_xgboost_and_only_its_worker_loads_opencl(farm):
    board = farm.start_board()
    for device in ("cpu", "opencl"):
        with farm.session(device=device) as session:
            session.run("matmul a=8x8 b=8x8")
    server, keeper, child = (
        " ".join(mapping.path for mapping in process.memory_maps())
        for process in (board, *board.children(recursive=True))
    )
    assert not re.search("tvm|xgboost", server + keeper + child)
    assert ["libpocl" in files for files in (server, keeper, child)] == [False, False, True]


def test_without_a_driver_it_serves_the_cpu_and_says_so(farm, packed, tmp_path):
    board = farm.start_board(launcher=[sys.executable, packed], env={"POCL_DEVICES": "none"})
    assert "serving the CPU only, because no OpenCL driver" in board.printed()
    notices = []
    with farm.session(notify=notices.append) as session:
        assert doubles(session, cpu_program()).outcome == "ok"
    assert notices[0].startswith("using the CPU, because no OpenCL driver")


def test_missing_packages_get_their_install_line(packed):
    done = command("-S", packed, "--key", "k", program="python")
    assert done.returncode == 1
    assert done.stderr.endswith("sudo apt install python3-grpcio python3-protobuf python3-numpy\n")


def test_the_flags_of_tvms_server_are_accepted_with_a_note_each(farm):
    flags = ["--host=0.0.0.0", "--port=9090", "--port-end=9199", "--custom-addr=x", "--no-fork"]
    notes = [
        line for line in farm.start_board(*flags).printed().splitlines() if "not needed" in line
    ]
    assert [note.split()[1] for note in notes] == [flag.partition("=")[0] for flag in flags]


def test_the_tracker_takes_tvms_flags_and_prints_the_line_for_a_board(farm):
    assert f"rpc_server.pyz --tracker {farm.address} --key" in farm.tracker.printed()
    taken = command("tracker", "--port", farm.port)
    assert (taken.returncode, taken.stderr.count("\n")) == (1, 1)
    assert "another program has that port" in taken.stderr
    first = farm.port
    farm.start_tracker("--port-end", min(first + 50, 65536), "--no-fork")
    assert farm.port > first


def test_the_systemd_unit_has_no_token_and_its_command_works(farm, packed, tmp_path):
    flags = ("--tracker", farm.address, "--key", "lab", "--token", farm.token("board"))
    unit = command(packed, "--systemd", *flags, "--name", "rock", program="python").stdout
    assert farm.token("board")[-32:] not in unit
    (tmp_path / "token").write_bytes(f"\ufeff{farm.token('board')}\r\n".encode())
    line = re.search("ExecStart=(.*)", unit)[1].replace("%d", str(tmp_path))
    farm.spawn(*shlex.split(line)).expect("joined")
    assert [board.name for board in farm.boards()] == ["rock"]


def test_a_word_in_a_unit_stays_one_word():
    assert service.quote('a "b"\nUser=%i $X') == r'"a \"b\"\nUser=%%i $$X"'


def test_an_idle_board_lets_its_worker_go_and_starts_another(farm):
    before = set(psutil.Process().children())
    with contextlib.closing(Supervisor(LocalShell(), "", 4 << 30)) as supervisor:
        (keeper,) = set(psutil.Process().children()) - before
        (worker,) = keeper.children()
        with stand_in(farm.address, farm.token("board"), supervisor, rest_after_s=0.2):
            wait_for(lambda: farm.boards() and not is_running(worker))
            with farm.session(device="cpu") as session:
                assert doubles(session, cpu_program()).outcome == "ok"
