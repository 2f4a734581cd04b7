import json
import os
import pty
import re
import socket
import subprocess

import numpy as np
import pytest

from remote_tune.cli.group import cli
from remote_tune.cli.options import duration
from tests.support.farm import BIN, called, command

SMALL = ("matmul", "a=6x4", "b=4x5")
FIRST = "conv2d input=1x3x224x224 weight=64x3x7x7 stride=3 pad=2"


def assert_one_line(done, status, cause):
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    assert re.fullmatch(f"Error: .*{cause}.*\n", done.stderr), done.stderr


def test_the_convolution_of_2017_tunes_on_a_simulated_rk3399(home):
    done = command(
        "tune",
        *FIRST.split(),
        "--simulate",
        "rk3399",
        "--device",
        "opencl",
        "--trials",
        4,
        "--json",
    )
    result = json.loads(done.stdout)
    assert (result["workload"], result["device"], result["simulated"]) == (FIRST, "Mali-T860", True)
    assert (result["trials"], result["new_trials"], result["outcomes"]) == (4, 4, {"ok": 4})
    assert result["best_ms"] <= result["default_ms"]
    assert result["gflops"] == pytest.approx(2 * 64 * 74 * 74 * 147 / result["best_ms"] / 1e6, 1e-3)
    assert 0 < result["curve"][0][0] < result["wall_s"]
    assert "simulated rk3399" in done.stderr


def test_a_terminal_gets_a_live_bar_and_a_summary(home):
    ours, theirs = pty.openpty()
    words = [BIN / "remote-tune", "tune", *SMALL, "--device", "CPU", "--trials", "8"]
    variables = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=theirs, env=variables) as job:
        os.close(theirs)
        screen = b""
        with pytest.raises(OSError):  # the terminal's end
            while True:
                screen += os.read(ours, 4096)
        summary = job.stdout.read().decode()
    os.close(ours)
    assert re.search(r"trials, best \S+ ms, \S+ left", screen.decode())
    assert re.search(
        r"default .*\n  best .*\n  schedule +matmul: register tiles.*\n.*8 ok", summary
    )


def test_run_reads_and_writes_arrays_however_they_were_saved(home, tmp_path):
    a, b = np.arange(24.0).reshape(6, 4), np.arange(20.0).reshape(4, 5)
    np.save(tmp_path / "my a.npy", np.asfortranarray(a, "f4"))
    np.save(tmp_path / "b.npy", b.astype(">f4"))
    files = ("--input", "A = my a.npy", "--input", "b=b.npy", "--output", "c")
    done = called("run", *SMALL, *files, "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["latency_ms"] > 0
    assert (np.load(tmp_path / "c") == a @ b).all()


def test_a_list_goes_on_past_a_line_that_the_device_refuses(home, tmp_path):
    lines = ["matmul a=4x4 b=4x4 dtype=float64", "matmul a=4x4 b=4x4"]
    (tmp_path / "LIST.TXT").write_text("\r\n".join(lines))
    done = called("tune", tmp_path / "LIST.TXT", "--simulate", "rk3588", "--trials", 2, "--json")
    assert [json.loads(line)["workload"] for line in done.stdout.splitlines()] == lines[1:]
    assert done.returncode == 1
    assert "has no float64" in done.stderr


def test_with_no_driver_tune_uses_the_cpu_and_says_so(home):
    no_devices = {"POCL_DEVICES": "none", "OCL_ICD_VENDORS": str(home)}
    done = command("tune", *SMALL, "--trials", 1, "--json", env=no_devices)
    assert json.loads(done.stdout)["kind"] == "cpu"
    assert "using the CPU, because no OpenCL driver" in done.stderr
    assert_one_line(
        command("tune", *SMALL, "--device", "opencl", env=no_devices), 1, "pocl-opencl-icd"
    )


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ("tune softmax x=1", 2, "unknown operator"),
        ("tune missing.txt", 2, "cannot read missing.txt"),
        ("tune SMALL --simulate pi", 2, "no profile is named 'pi': choose from .*rk3399"),
        ("tune SMALL --device npu", 2, "use opencl or cpu"),
        ("tune SMALL --device cpu:9", 2, "choose from cpu:big"),
        ("tune SMALL --device cpu --threads 999", 2, "--threads must be 1 to"),
        ("tune SMALL --time soon", 2, "such as 90s"),
        ("tune SMALL --trials 0", 2, "--trials"),
        ("tune SMALL --tracker 127.0.0.1:1", 2, "need --key"),
        ("tune SMALL --key k --simulate rk3399", 2, "only one of them"),
        ("tune SMALL --key k", 2, "no token"),
        ("tune SMALL --key k --token rt1-user-12", 2, "not a whole remote-tune token"),
        ("tune SMALL dtype=float64 --simulate rk3588", 1, "has no float64"),
        ("tune matmul a=16000x16000 b=16000x1 --simulate rk3399", 1, "allows a buffer"),
        ("run SMALL --input a=text.npy", 2, "not a whole .npy file"),
        ("run SMALL --input a=pair.npz", 2, "an .npz archive"),
        ("run SMALL --input a=objects.npy", 2, "not a whole .npy file of numbers"),
        ("run SMALL --input a=wide.npy", 2, "has the shape 4x6, and must have 6x4"),
        ("export SMALL --profile rk3399 --simulate rk3399 -o out", 2, "stands in for a board"),
        ("run missing.onnx", 2, "cannot read missing.onnx"),
        ("run SMALL --input wide.npy", 2, "should be NAME=FILE.npy"),
        ("run SMALL --output nowhere/c.npy", 2, "create the folder"),
        ("explain SMALL --profile rk3399 --sample 2", 2, "go together"),
        ("server --tracker 127.0.0.1:1", 2, "--key is needed"),
        ("server --key k --tracker host:port", 2, "should look like"),
        ("tunes", 2, "No such command"),
    ],
)
def test_bad_input_gets_one_line(home, tmp_path, words, status, cause):
    (tmp_path / "text.npy").write_text("1 2 3")
    np.savez(tmp_path / "pair.npz", a=np.ones(2))
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.save(tmp_path / "wide.npy", np.ones((4, 6), "f4"))
    run = command if words.startswith("server") else called  # it takes over the signals
    done = run(*words.replace("SMALL", " ".join(SMALL)).split(), cwd=tmp_path)
    assert_one_line(done, status, cause)


def test_an_unknown_key_lists_those_that_exist(farm):
    farm.start_board(key="rk3399")
    environment = {
        "REMOTE_TUNE_TRACKER": f" {farm.address} ",
        "REMOTE_TUNE_TOKEN": farm.token("user"),
    }
    assert_one_line(
        command("tune", *SMALL, "--key", "rk3588", env=environment), 1, "keys are rk3399"
    )
    assert command("run", *SMALL, "--key", " RK3399", env=environment).returncode == 0


def test_an_unreachable_tracker(home):
    token = called("token", "USER").stdout
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        where = ("--tracker", f"127.0.0.1:{closed.getsockname()[1]}", "--token", token)
        assert_one_line(called("tune", *SMALL, "--key", "k", *where), 1, "no tracker answers")


def test_explain_accounts_for_the_space_and_writes_samples(home, tmp_path):
    words = ("explain", FIRST, "--profile", "rk3399")
    assert re.search(r"-[\d,]+  factor <= 16: ", called(*words).stdout)
    done = called(*words, "--max-split", 4, "--json", "--sample", 3, "-o", tmp_path / "out")
    templates = json.loads(done.stdout)["templates"]
    assert templates[0]["knobs"]["tile_rows"] == [1, 2, 3, 4]
    for template in templates:
        removed = sum(bound["removed"] for bound in template["bounds"])
        assert template["unbounded"] - removed == template["candidates"]
    manifests = [json.loads(path.read_text()) for path in tmp_path.glob("out/*/program.json")]
    assert len({manifest["sha256"] for manifest in manifests}) == 3
    assert all(np.prod(x["local"]) <= 64 for manifest in manifests for x in manifest["launches"])
    assert all("__local" not in path.read_text() for path in tmp_path.glob("out/*/kernels.cl"))


def test_profiles():
    assert "rk3399" in [
        profile["name"] for profile in json.loads(called("profiles", "--json").stdout)
    ]
    assert re.search(r"rk3399 +Mali-T860 +256", called("profiles").stdout)


@pytest.mark.parametrize("name", cli.commands)
def test_help_has_an_example(name):
    assert "Example: " in (command if name == "server" else called)(name, "--help").stdout


def test_help_loads_nothing_heavy():
    loaded = command("-X", "importtime", "-m", "remote_tune", "--help", program="python").stderr
    assert not re.search(r"\| +(numpy|grpc|tvm|rich)$", loaded, re.MULTILINE)


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), (" 90 S", 90), ("1.5min", 90), ("1h30m", 5400)]
)
def test_durations(text, seconds):
    assert duration(text) == seconds
