"""The device contract runs on this machine by default, and on any board with --key."""

import dataclasses
import json
from pathlib import Path

import pytest

import remote_tune

RESULTS = pytest.StashKey[list]()


@pytest.fixture(scope="session")
def report(request):
    facts = {"format": 1, "release": remote_tune.__version__, "devices": [], "measurements": []}
    facts["tests"] = request.config.stash.setdefault(RESULTS, [])
    yield facts
    if path := request.config.getoption("--board-report"):
        Path(path).write_text(json.dumps(facts, indent=1) + "\n")
        print(f"\nwrote {path}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    result = yield
    if call.when == "call" or not result.passed:
        message = str(call.excinfo.value)[:2000] if call.excinfo else ""
        entry = {"test": item.name, "outcome": result.outcome, "message": message}
        item.config.stash.setdefault(RESULTS, []).append(entry)
    return result


@pytest.fixture(scope="session", params=["opencl", "cpu"])
def session(request, report):
    if key := request.config.getoption("--key"):
        opened = remote_tune.Session(key=key, device=request.param)
        request.addfinalizer(opened.close)
    else:
        opened = request.getfixturevalue({"opencl": "rk3399", "cpu": "cpu"}[request.param])
    report["devices"].append(dataclasses.asdict(opened.device))
    return opened


@pytest.fixture
def note(report, session, request):
    """Adds an Execution to the report."""

    def add(done, **facts):
        where = {"test": request.node.name, "device": session.device.label}
        ran = {**dataclasses.asdict(done.measurement), **dataclasses.asdict(done.sensors)}
        report["measurements"].append({**where, **facts, **ran})
        return done

    return add
