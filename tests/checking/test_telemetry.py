"""Nothing that we start reports to anyone."""

import ast
import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from remote_tune.checking import process
from tests.support import NO_TELEMETRY
from tests.support.networks import small_classifier

ROOT = Path(__file__).parents[2]
REPORTERS = {"onnxruntime", "huggingface_hub", "transformers", "openvino", "MNN"}


def test_the_checks_process_is_silent_and_leaves_nothing(tmp_path, monkeypatch):
    """With telemetry on, ONNX Runtime also stores an identifier of the machine."""
    (home := tmp_path / "home").mkdir()
    for name in ("HOME", "TMPDIR", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(home))
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    monkeypatch.setattr(process, "_idle", [])
    path, inputs = small_classifier(tmp_path / "m.onnx"), {"image": np.ones((1, 3, 16, 16), "f4")}
    with contextlib.closing(process.RemoteFile(path, 60)) as file:
        child = psutil.Process((started := process._Child()).process.pid)
        file._child = started
        assert child.environ()["ORT_DISABLE_TELEMETRY"] == "1"  # before the runtime is loaded
        assert file.call("run", inputs, "ORT_DISABLE_ALL")["scores"].sum() == pytest.approx(1)
        assert child.net_connections("inet") == []
    process._stop_idle()
    assert list(home.iterdir()) == []


def test_only_the_checks_process_loads_a_library_that_reports():
    def imports(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)

    served = {f"remote_tune.{package}.onnx_runtime" for package in ("checking", "quantizing")}
    names = REPORTERS | served  # only `RemoteFile`'s process loads those, by name
    loaders = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for path in (ROOT / "remote_tune").rglob("*.py")
        if re.search("|".join(names), path.read_text())
        and any(f"{x}.".startswith(f"{name}.") for x in imports(path) for name in names)
    }
    assert loaders == served


@pytest.mark.parametrize("package", ["benchmarks", "tests.support"])
def test_benchmarks_and_tests_turn_it_off_before_they_load_anything(package):
    code = f"import {package}, json, os, sys; print(json.dumps([{{**os.environ}}, [*sys.modules]]))"
    loud = os.environ | dict.fromkeys(NO_TELEMETRY, "0")
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=loud)
    variables, modules = json.loads(printed)
    assert variables.items() >= NO_TELEMETRY.items()
    assert REPORTERS.isdisjoint(modules)


def test_tutorials_and_the_contestant_turn_it_off_themselves():
    paths = [*(ROOT / "tutorials").glob("*.ipynb"), ROOT / "benchmarks" / "contestant.py"]
    texts = [re.split(r"(?:import|from) onnxruntime", path.read_text()) for path in paths]
    before = [parts[0] for parts in texts if len(parts) > 1]
    assert before
    assert all("ORT_DISABLE_TELEMETRY" in text for text in before)
