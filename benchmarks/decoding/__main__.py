"""Decoders beside their peers. The A76 and the G610 are models, and never timings.

    python -m benchmarks.decoding [PART...] [--tune SECONDS]

Rates are in tokens a second, and the peers are ONNX Runtime and then llama.cpp. The first run
builds llama.cpp and exports the models. `a76` and `g610` need `make emulation`, and llvm-19.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.decoding import language, speech
from benchmarks.models import row
from benchmarks.scratch import empty_records

PARTS = {
    "timed": language.timed,
    "a76": language.on_a76,
    "g610": language.on_g610,
    "agreement": language.agreement,
    "whisper": speech.timed,
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
parser.add_argument("--devices", nargs="+", default=["cpu", "opencl"], help="for agreement")
parser.add_argument("--tune", type=float, default=120, metavar="SECONDS", help="before a timing")
parser.add_argument("--profile", action="store_true", help="show where modelled time goes")
options = parser.parse_args()
row(["Measure", "Ours", "Peers", "Our speed over the better peer's"])
row(["---"] * 4)
for part in [PARTS[name] for name in options.parts or PARTS]:
    with empty_records(), tempfile.TemporaryDirectory() as folder:
        part(Path(folder), options)
