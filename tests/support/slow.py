"""`--quick` leaves out the tests that `tests/slow.txt` names. A new test is quick until listed."""

import itertools
from collections import defaultdict
from pathlib import Path

import pytest

LIST = Path(__file__).parents[1] / "slow.txt"
HEADING = "# Left out of `make test-quick`. `make slow-list` renews this, on a quiet machine.\n"
BUDGET_S = 60  # of tests, which two workers share; starting them takes the rest of a minute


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
        """The quickest of each folder stays, and then the others for as long as there is time."""
        names = sorted(self.seconds, key=self.seconds.get)
        firsts = {Path(name.partition("::")[0]).parent: name for name in reversed(names)}.values()
        names.sort(key=lambda name: name not in firsts)
        spent = itertools.accumulate(self.seconds[name] for name in names)
        slow = sorted(name for name, total in zip(names, spent, strict=True) if total > BUDGET_S)
        LIST.write_text(HEADING + "".join(f"{name}\n" for name in slow))


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help=f"leave out the tests in {LIST.name}")
    parser.addoption("--renew-slow-list", action="store_true", help=f"write {LIST.name}")


def pytest_configure(config):
    if config.getoption("--renew-slow-list") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Timer())


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    farming = {item for item in items if "farm" in item.fixturenames}
    if config.getoption("--quick") or config.getoption("--renew-slow-list"):
        names = set(LIST.read_text().splitlines()) if config.getoption("--quick") else ()
        slow = farming | {item for item in items if name_of(item.nodeid) in names}
        config.hook.pytest_deselected(items=list(slow))
        items[:] = [item for item in items if item not in slow]
