"""A bad kernel costs one trial, under its own name."""

from pathlib import Path

import pytest

from tests.support import programs
from tests.support.farm import wait_for
from tests.support.programs import cpu_program, doubles, opencl_program

END_THE_SERVER = """char path[32], facts[256] = "";
    int snprintf(char *, size_t, const char *, ...);
    snprintf(path, sizeof path, "/proc/%d/stat", getppid());
    read(open(path, O_RDONLY), facts, 255);
    kill(atoi(strrchr(facts, ')') + 4), SIGKILL);
    pause();"""


@pytest.mark.parametrize(
    ("body", "outcome", "message"),
    [
        (programs.CRASH, "crash", "Segmentation fault"),
        (programs.HANG, "timeout", "still running after 1 s"),
        ("y[i] = undeclared;", "compile_error", "undeclared"),
    ],
)
def test_opencl(opencl, body, outcome, message):
    done = doubles(opencl, opencl_program(body), timeout_s=1)
    assert (done.outcome, done.latency_ms) == (outcome, None)
    assert message in done.message
    assert doubles(opencl, opencl_program(programs.DOUBLE)).outcome == "ok"


def test_cpu(farm):
    farm.start_board("--max-memory-mb", 400)
    hog = "for (int n = 0; n < 1024; n++) { char *volatile p = malloc(1 << 20); memset(p, 1, 1 << 20); } pause();"
    faults = [
        ("abort();", "crash", "Aborted while running"),
        (
            'write(2, "last words", 10); _exit(3);',
            "crash",
            "exit status 3 while running: last words",
        ),
        ("pause();", "timeout", "still running after 3 s"),
        (hog, "out_of_resources", "ran out of memory: it took more than 400 MiB"),
    ]
    with farm.session(device="cpu") as session:
        for body, outcome, message in faults:
            limit_s = 3 if outcome == "timeout" else 60
            done = doubles(session, cpu_program(body), timeout_s=limit_s)
            assert (done.outcome, done.message) == (outcome, message)
            assert doubles(session, cpu_program()).outcome == "ok"


def test_damage_that_a_kernel_leaves_in_the_worker_is_not_blamed_on_the_next(cpu):
    assert doubles(cpu, cpu_program('setenv("DAMAGED", "1", 1);')).outcome == "ok"
    assert doubles(cpu, cpu_program('if (getenv("DAMAGED")) y[3] = 0;')).outcome == "ok"


def test_a_worker_killed_from_outside_is_not_blamed_on_its_kernel(farm):
    board = farm.start_board()
    with farm.session(device="cpu") as session:
        for which in (-1, 0):  # its child, then the worker itself
            board.children(recursive=True)[which].kill()
            assert doubles(session, cpu_program()).outcome == "ok"


def test_a_kernel_that_takes_boards_down_gets_two_and_no_more(farm):
    boards = [farm.start_board("--name", name) for name in "abc"]
    notices = []
    with farm.session(device="cpu", notify=notices.append) as session:
        done = doubles(session, cpu_program(END_THE_SERVER))
        assert (done.outcome, done.message) == (
            "crash",
            "set aside: 2 boards went down while it ran",
        )
        assert sorted(board.poll() is None for board in boards) == [False, False, True]
        assert doubles(session, cpu_program()).outcome == "ok"
    assert any("moves to another board" in notice for notice in notices)
    wait_for(lambda: len(farm.boards()) == 1)


def test_an_evicted_tensor_is_sent_again_and_the_cache_stays_bounded(farm):
    board = farm.start_board("--cache-mb", 3)
    texts = [f"matmul a={400 + n}x400 b=400x8" for n in range(8)]
    with farm.session(device="cpu") as session:
        assert all(session.run(text).latency_ms for text in [*texts, texts[0]])
    held = [
        path for path in Path(f"/proc/{board.pid}/fd").iterdir() if "tensor" in str(path.readlink())
    ]
    assert 0 < sum(path.stat().st_size for path in held) <= 3 << 20
