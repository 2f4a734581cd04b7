"""`quantize` on real weights and photos, beside its makers' own recipes. Untuned, on one thread.

    python -m benchmarks.quantizing [MODEL...] [--max-error 0.02]

The photos are crops of those that scikit-image ships. Errors are on other crops than `quantize` was
given: the worst output's root-mean-square gap, over its root-mean-square value. Speeds are over
our own float32: timed here, or in the modelled Cortex-A76 cycles of `arm_cycles.py`.
"""

import argparse
import contextlib
import pickle
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import remote_tune
from benchmarks import arm_cycles, contestant, pictures, zoo
from benchmarks.models import Contestant, in_turns, row
from benchmarks.scratch import empty_records
from remote_tune.api.models.inputs import Samples

THINGS = ["astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png"]
THINGS += ["camera.png", "coins.png", "brick.png", "clock_motion.png", "retina.jpg"]
IMAGENET = {"mean": np.multiply(pictures.MEAN, 255), "std": np.multiply(pictures.DEVIATION, 255)}
FACE = {"names": ["astronaut.png"], "centre": (225, 120, 180)}
# How each model's photos are made, and how they become its input.
MODELS = {
    "resnet18": ({"names": THINGS}, IMAGENET),
    "ocr-detection": ({"names": ["page.png"], "least": 0.7}, IMAGENET),
    "face-landmark": (FACE, {}),
    "pose-landmark": ({"names": ["astronaut.png"], "least": 0.8}, {}),
}
GIVEN, UNSEEN = 100, 40
A76 = arm_cycles.CORES["a76"]


def stock_onnx(path, feeds, target):
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    import onnx

    model = onnx.load(path)
    if model.opset_import[0].version < 13:  # which a scale for each channel needs
        model = onnx.version_converter.convert_version(model, 13)
    onnx.save(model, folded := target.with_stem("folded"))
    quantization.quant_pre_process(folded, folded, skip_symbolic_shape=True)
    quantization.quantize_static(folded, target, Calibration(), per_channel=True)


def stock_tflite(path, feeds, target):
    """The recipe needs float32 weights and a signature. The inputs and outputs stay floats."""
    from ai_edge_litert.tools import flatbuffer_utils
    from ai_edge_quantizer import Quantizer, qtyping, recipe

    from remote_tune.quantizing.litert import File, signature_of

    File(path, 0).prepare(folded := target.with_stem("folded"), ())
    model = flatbuffer_utils.read_model(str(folded))
    model.signatureDefs = [signature_of(model, 0)]
    quantizer = Quantizer(
        flatbuffer_utils.convert_object_to_bytearray(model), recipe.static_wi8_ai8()
    )
    for end in (qtyping.TFLOperationName.INPUT, qtyping.TFLOperationName.OUTPUT):
        quantizer.update_quantization_recipe(".*", end, algorithm_key="no_quantize")
    ranges = quantizer.calibrate({"main": list(feeds)}, num_threads=1)
    target.write_bytes(quantizer.quantize(ranges, enable_progress_report=False).quantized_model)


class Bench:
    def __init__(self, name, folder, session):
        self.entry, self.folder, self.session = zoo.MODELS[name], folder, session
        crops, self.options = MODELS[name]
        self.options = {"shapes": self.entry.shapes, **self.options}
        self.photos = pictures.save_photos(folder / "given", count=GIVEN, seed=0, **crops)
        unseen = pictures.save_photos(folder / "unseen", count=UNSEEN, seed=1, **crops)
        self.model = remote_tune.load_model(self.entry.path, **self.options)
        self.unseen = list(Samples(self.model, unseen, print))
        peer = contestant.litert if self.entry.path.suffix == ".tflite" else contestant.onnx_runtime
        inputs = {}
        run = peer(self.entry.path, 1, inputs, {})
        self.right = [inputs.update(feed) or list(run().values()) for feed in self.unseen]

    def exported(self, path, where):
        model, folder = (
            remote_tune.load_model(path, **self.options),
            Path(tempfile.mkdtemp(dir=self.folder)),
        )
        terms = {"device": A76.device, "threads": 1} if isinstance(where, str) else {}
        remote_tune.export_library(model, folder, where, check=False, **terms)
        return folder / "libmodel.so", model

    def error(self, path):
        """Of our export's values, against the float model in its own runtime."""
        library, model = self.exported(path, self.session)
        inputs, forms = contestant.describe(model, {n: x.copy() for n, x in self.unseen[0].items()})
        run, gaps, sizes = contestant.ours(library, 1, inputs, forms), 0, 0
        for feed, right in zip(self.unseen, self.right, strict=True):
            for name, values in feed.items():
                inputs[name][...] = values
            gaps += np.array(
                [np.sum((a - b) ** 2) for a, b in zip(run().values(), right, strict=True)]
            )
            sizes += np.array([np.sum(x**2) for x in right])
        return f"{np.sqrt(gaps / sizes).max():.2%}"

    def timed(self, path):
        with contextlib.ExitStack() as stack:
            sides = []
            for library, model in (self.exported(x, self.session) for x in (self.entry.path, path)):
                terms = contestant.describe(model, self.unseen[0])
                library.with_name("inputs.pickle").write_bytes(pickle.dumps(terms))
                sides.append(
                    stack.enter_context(contextlib.closing(Contestant(library, 1, library.parent)))
                )
            before, after = in_turns(*sides)
        return before / after

    def modelled(self, path):
        cycles = []
        for library, model in (self.exported(x, A76.profile) for x in (self.entry.path, path)):
            cycles.append(
                arm_cycles.count(library, A76, contestant.describe(model, self.unseen[0])).cycles
            )
        return cycles[0] / cycles[1]

    def rows(self, max_error):
        stock = self.folder / f"stock{self.entry.path.suffix}"
        feeds = iter(Samples(self.model, sorted(self.photos.iterdir())[::2], print))
        with contextlib.redirect_stdout(sys.stderr):
            (stock_onnx if stock.suffix == ".onnx" else stock_tflite)(self.entry.path, feeds, stock)
        stock_error = self.error(stock)
        for label, where, speed in (
            ("timed", self.session, self.timed),
            ("A76", A76.profile, self.modelled),
        ):
            plan, began = stock.with_stem("plan"), time.monotonic()
            terms = {"max_error": max_error, "device": A76.device, "threads": 1, **self.options}
            try:
                result = remote_tune.quantize_model(
                    self.entry.path, self.photos, plan, where, **terms
                )
                layers = (
                    f"{len(result.int8_layers)} of {len(result.int8_layers + result.float_layers)}"
                )
            except remote_tune.Error as error:
                print(error, file=sys.stderr)
                layers = "no plan"
                shutil.copyfile(self.entry.path, plan)
            seconds = f"{time.monotonic() - began:.0f}"
            ours = ("", 1.0) if layers == "no plan" else (self.error(plan), speed(plan))
            yield label, layers, seconds, *ours, stock_error, speed(stock)


def main(names, max_error):
    headings = (
        "Model",
        "Speed is",
        "In int8",
        "Seconds",
        "Error",
        "Speed",
        "Stock's error",
        "Its speed",
    )
    row(headings)
    row(["---"] * len(headings))
    speeds = {"timed": [], "A76": []}
    with empty_records(), remote_tune.Session(device="cpu", threads=1) as session:
        for name in names or MODELS:
            with tempfile.TemporaryDirectory() as folder:
                for cells in Bench(name, Path(folder), session).rows(max_error):
                    speeds[cells[0]].append(cells[4])
                    row([name, *(f"{x:.2f}" if isinstance(x, float) else x for x in cells)])
    print("mean speed:", ", ".join(f"{label} {np.mean(x):.2f}" for label, x in speeds.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--max-error", type=float, default=0.02)
    main(**vars(parser.parse_args()))
