import pytest

from tests.support.workers import Bench


@pytest.fixture(scope="module")
def bench():
    with Bench() as running:
        yield running
