"""A camera's frame to a model's input, on one thread: an export beside OpenCV's calls.

    python -m benchmarks.frames

OpenCV runs `cvtColor`, and then the faster of two ways: `blobFromImage`; or `resize`, and
a conversion of each plane into the input. The gap is in grey levels, on a photo and on noise.
"""

import importlib
import sys
import tempfile
import timeit
from pathlib import Path

import cv2
import numpy as np
import skimage.data

import remote_tune
from benchmarks.models import row
from benchmarks.scratch import empty_records
from remote_tune.images.conversion import to_frame
from remote_tune.images.frames import Frame
from tests.support.networks import Network
from tests.support.pictures import TO_RGB

ROWS = [
    ("nv12:1920x1080", 640),
    ("nv12:1920x1080", 416),
    ("yuyv:1280x720", 640),
    ("bgr:640x480", 224),
]
TURNS, RUNS = 15, 10


def measure(session, text, side, folder, name):
    path = Network(x=[1, 3, side, side]).save(folder / "identity.onnx", y="x")
    model, frame = remote_tune.load_model(path, image={"x": text}), Frame.parse(text)
    remote_tune.export_library(model, folder, session, name=name)
    importlib.invalidate_caches()
    ours, planes = importlib.import_module(f"{name}_numpy").Model(), np.empty((3, side, side), "f4")
    data = to_frame(skimage.data.coffee(), frame)

    def blob():
        return cv2.dnn.blobFromImage(
            cv2.cvtColor(data, TO_RGB[frame.format]), 1 / 255, (side, side)
        )

    def by_plane():
        small = cv2.resize(cv2.cvtColor(data, TO_RGB[frame.format]), (side, side))
        for plane, values in zip(planes, cv2.split(small), strict=True):
            np.multiply(values, np.float32(1 / 255), plane)

    sides = (lambda: ours(data)), blob, by_plane
    turns = [[timeit.timeit(x, number=RUNS) * 1e3 / RUNS for x in sides] for _ in range(TURNS)]
    our_ms, *their_ms = np.median(turns, 0)
    gaps = [255 * np.abs(ours(data)["y"] - blob()).mean()]
    data[...] = np.random.default_rng(0).integers(0, 256, data.shape)
    gaps.append(255 * np.abs(ours(data)["y"] - blob()).mean())
    figures = our_ms, min(their_ms), min(their_ms) / our_ms, *gaps
    row([f"{text} to {side}x{side}", *(f"{x:.2f}" for x in figures)])


def main():
    cv2.setNumThreads(1)
    row(headings := ("Frame", "Ours, ms", "OpenCV", "Speed", "Mean gap, photo", "Noise"))
    row(["---"] * len(headings))
    with (
        tempfile.TemporaryDirectory() as folder,
        empty_records(),
        remote_tune.Session(device="cpu", threads=1) as session,
    ):
        sys.path.append(folder)
        for number, (text, side) in enumerate(ROWS):
            measure(session, text, side, Path(folder), f"frames{number}")


if __name__ == "__main__":
    main()
