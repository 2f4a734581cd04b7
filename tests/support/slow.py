"""`--quick` leaves out the tests that `tests/slow.txt` names. A new test is quick until listed."""

from collections import defaultdict
from pathlib import Path

import pytest

LIST = Path(__file__).parents[1] / "slow.txt"
HEADING = "# Left out of `make test-quick`. `make slow-list` renews this, on a quiet machine.\n"
LIMIT_S = 0.7  # for all the cases of one test


def name_of(node_id):
    return node_id.partition("[")[0]


class Timer:
    def __init__(self):
        self.seconds = defaultdict(float)

    def pytest_runtest_logreport(self, report):
        # A shared fixture's setup is no fault of the test that happens to come first.
        if report.when == "call":
            self.seconds[name_of(report.nodeid)] += report.duration

    def pytest_terminal_summary(self):
        slow = sorted(name for name, seconds in self.seconds.items() if seconds > LIMIT_S)
        LIST.write_text(HEADING + "".join(f"{name}\n" for name in slow))


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help=f"leave out the tests in {LIST.name}")
    parser.addoption("--renew-slow-list", action="store_true", help=f"write {LIST.name}")


def pytest_configure(config):
    if config.getoption("--renew-slow-list") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Timer())


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        names = set(LIST.read_text().splitlines())
        slow = {i for i in items if name_of(i.nodeid) in names or "farm" in i.fixturenames}
        config.hook.pytest_deselected(items=list(slow))
        items[:] = [item for item in items if item not in slow]
