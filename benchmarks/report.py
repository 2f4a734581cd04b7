"""How long `report` takes with 100,000 made-up trials, and `--help` with none.

python -m benchmarks.report
"""

import statistics
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from benchmarks.scratch import empty_records
from remote_tune.records.store import Records
from tests.support.browser import new_page
from tests.support.farm import command
from tests.support.history import add_study


def seconds(*words):
    started = time.perf_counter()
    command(*words).check_returncode()
    return time.perf_counter() - started


def main():
    print(f"--help: median {statistics.median(seconds('--help') for _ in range(11)):.3f} s")
    for studies in (1, 100):
        with empty_records(), tempfile.TemporaryDirectory() as folder, sync_playwright() as driver:
            with Records() as records:
                for number in range(studies):
                    add_study(records, f"workload {number}", range(100_000 // studies))
            written_s = seconds("report", "-o", path := Path(folder) / "report.html")
            page, started = new_page(driver), time.perf_counter()
            page.goto(path.as_uri())
            page.locator(".trace").first.wait_for(state="attached")
            print(
                f"{studies} studies: written in {written_s:.1f} s, drawn in "
                f"{time.perf_counter() - started:.1f} s, {path.stat().st_size / 1e6:.1f} MB"
            )


if __name__ == "__main__":
    main()
