import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from remote_tune.protocol.profiles import load_profile
from remote_tune.protocol.trial import Sensors
from remote_tune.server import cpuinfo, sensors
from remote_tune.tuning.records import Records
from tests.support import boards
from tests.support.boards import lay_out, rk3399_sensors
from tests.support.programs import cpu_program, doubles

A53, A55, A72, A73, A76, A520, A720, A7, A15 = (
    0xD03,
    0xD05,
    0xD08,
    0xD09,
    0xD0B,
    0xD80,
    0xD81,
    0xC07,
    0xC0F,
)
GPU, _, LITTLE = load_profile("rk3399").board.devices
BRAKE = "sys/class/thermal/cooling_device0/cur_state"


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (
            [A53] * 4 + [A72] * 2,
            [("big", "cortex-a72", (4, 5)), ("little", "cortex-a53", (0, 1, 2, 3))],
        ),
        (
            [A53] * 2 + [A73] * 4,
            [("big", "cortex-a73", (2, 3, 4, 5)), ("little", "cortex-a53", (0, 1))],
        ),
        (
            [A720, A520, A520, A720],
            [("big", "cortex-a720", (0, 3)), ("little", "cortex-a520", (1, 2))],
        ),
        ([A7, A15], [("big", "cortex-a15", (1,)), ("little", "cortex-a7", (0,))]),
        ([A55] * 2, [("big", "cortex-a55", (0, 1))]),
        ([A55, 0xFFF], [("big", "arm-0x41-0xfff", (1,)), ("little", "cortex-a55", (0,))]),
    ],
)
def test_clusters_are_found_however_cores_are_numbered(tmp_path, parts, expected):
    root = lay_out(tmp_path, {"proc/cpuinfo": boards.cpuinfo(parts)})
    found = cpuinfo.clusters(root, "aarch64", range(len(parts)))
    assert [(d.cpu.cluster, d.name, d.cpu.cores) for d in found] == expected


def test_only_usable_cores_and_features_that_change_code_are_reported(tmp_path):
    root = lay_out(
        tmp_path, {"proc/cpuinfo": boards.cpuinfo([A55, A76], "fp asimd aes asimdhp asimddp")}
    )
    (device,) = cpuinfo.clusters(root, "aarch64", {1})
    assert (device.name, device.cpu.features) == ("cortex-a76", ("asimd", "asimddp", "asimdhp"))


def test_each_device_gets_its_own_clock_and_zone(tmp_path):
    root = lay_out(tmp_path, rk3399_sensors())
    assert sensors.read(root, GPU) == Sensors(200, "simple_ondemand", 48.5, False)
    assert sensors.read(root, LITTLE) == Sensors(1416, "schedutil", 61, False)
    lay_out(root, {BRAKE: 2})
    assert (sensors.read(root, GPU).throttled, sensors.read(root, LITTLE).throttled) == (
        False,
        True,
    )
    assert sensors.read(tmp_path / "bare", GPU) == Sensors()


def test_a_gpu_with_no_performance_governor_has_its_floor_raised(tmp_path):
    node = "sys/class/devfreq/ffa30000.gpu"
    root = lay_out(tmp_path, {f"{node}/min_freq": 100, f"{node}/max_freq": 600})
    with sensors.locked_clocks(root):
        assert (root / node / "min_freq").read_text() == "600"
    assert (root / node / "min_freq").read_text() == "100"


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT], ids=str)
def test_lock_clocks_sets_performance_and_restores_it(farm, tmp_path, how):
    root = lay_out(tmp_path / "root", rk3399_sensors())
    board = farm.start_board("--system-root", root, "--lock-clocks")
    governors = [clock.governor for clock in sensors.gpu_clocks(root) + sensors.cpu_clocks(root)]
    assert [path.read_text() for path in governors] == ["performance"] * 2
    board.send_signal(how)
    board.wait(30)
    assert [path.read_text() for path in governors] == ["simple_ondemand", "schedutil"]


def test_a_throttled_timing_is_repeated_once_cool_and_sensors_are_stored(farm, tmp_path):
    root = lay_out(tmp_path / "root", rk3399_sensors())
    board = farm.start_board("--system-root", root)
    heats_once = cpu_program(
        f'if (open("{tmp_path}/ran", O_CREAT | O_EXCL, 0600) >= 0)'
        f' write(open("{root / BRAKE}", O_WRONLY), "1", 1);'
    )
    with ThreadPoolExecutor(1) as threads, farm.session(device="cpu") as session:
        future = threads.submit(doubles, session, heats_once)
        board.expect("is throttled; waiting")
        assert not future.done()
        lay_out(root, {BRAKE: 0})
        assert future.result(60).sensors == Sensors(1416, "schedutil", 61, False)
        session.tune("matmul a=4x4 b=4x4", trials=1)
    with Records() as records:
        (record,) = records.trials(records.studies()[0])
    assert record.sensors == Sensors(1416, "schedutil", 61, False)
    assert farm.boards()[0].sensors.temperature_c == 61
