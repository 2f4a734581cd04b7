import contextlib
import tempfile
from pathlib import Path

import pytest

from remote_tune.program.trial import TensorDigest, Timing, Trial
from remote_tune.protocol.blobs import Blob
from remote_tune.server.supervisor import Supervisor
from tests.support.programs import X


@pytest.fixture(scope="module")
def opencl_worker():
    """Measures a Program in a real worker, with no network."""
    with (
        tempfile.TemporaryFile() as file,
        contextlib.closing(Supervisor(Path("/"), "", 4 << 30)) as supervisor,
    ):
        blob = Blob(file)
        blob.append(X.tobytes())

        def measure(program, **timing):
            device, inputs = supervisor.board.devices[0].identity, (TensorDigest("x", blob.digest),)
            trial = Trial("t", device, (program,), inputs, timing=Timing(**timing))
            return supervisor.run(trial, {blob.digest: blob})[0].measurements[0]

        yield measure
