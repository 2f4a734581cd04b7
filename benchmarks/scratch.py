"""Benchmarks never read or write the user's own records."""

import contextlib
import os
import tempfile
from unittest import mock


@contextlib.contextmanager
def empty_records():
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, REMOTE_TUNE_HOME=home):
        yield
