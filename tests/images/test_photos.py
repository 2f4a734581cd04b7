"""Photos as phones and cameras save them, held to OpenCV's reading and resizing."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

from remote_tune import UsageError, load_model
from remote_tune.api.models.inputs import given_inputs
from tests.support import lite
from tests.support.farm import called
from tests.support.networks import Network
from tests.support.pictures import fitted, picture

RGB = picture(53, 37)


def as_input(tmp_path, photo, shape=(1, 3, 20, 24), **options):
    path = Network(x=list(shape)).save(tmp_path / "same.onnx", y="x")
    return given_inputs(load_model(path, **options), {"x": photo})["x"]


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(path, "JPEG", exif=exif, quality=98, subsampling=0)


SAVERS = {
    "plain.png": lambda path: Image.fromarray(RGB).save(path),
    "IMG 01.JPG": lambda path: Image.fromarray(RGB).save(path, "JPEG", subsampling=0),
    "turned.jpeg": turned,
    "grey.png": lambda path: Image.fromarray(RGB[..., 0]).save(path),
    "alpha.PNG": lambda path: Image.fromarray(np.dstack([RGB, RGB[..., 0]])).save(path, "PNG"),
    "palette.png": lambda path: Image.fromarray(RGB).quantize(32).save(path),
    "grey16.png": lambda path: cv2.imwrite(path, RGB[..., 0] * np.uint16(257)),
    "colour16.png": lambda path: cv2.imwrite(path, RGB * np.uint16(257)),
    "really-a-png.jpg": lambda path: Image.fromarray(RGB).save(path, "PNG"),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_photo_is_read_as_opencv_reads_it(tmp_path, name):
    SAVERS[name](path := tmp_path / name)
    rgb = cv2.imread(path)[..., ::-1]
    assert rgb.shape == RGB.shape
    right = fitted(rgb, 24, 20)[0].transpose(2, 0, 1)
    np.testing.assert_allclose(255 * as_input(tmp_path, path)[0], right, atol=1.5)


@pytest.mark.parametrize("fit", ["stretch", "letterbox", "crop"])
def test_the_options_say_how_a_photo_fills_the_input(tmp_path, fit):
    Image.fromarray(RGB).save(path := tmp_path / "photo.png")
    terms = {"fit": fit.upper(), "mean": [10, 20, 30], "std": 2, "order": "bgr"}
    right = (fitted(RGB, 24, 20, fit)[0][..., ::-1] - np.array([10.0, 20, 30])) / 2
    np.testing.assert_allclose(
        as_input(tmp_path, path, (1, 20, 24, 3), **terms)[0], right, atol=0.5
    )


def test_one_channel_takes_the_luma(tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / "photo.png")
    right = cv2.cvtColor(fitted(RGB, 24, 20)[0], cv2.COLOR_RGB2GRAY)
    np.testing.assert_allclose(
        255 * as_input(tmp_path, path, (1, 1, 20, 24))[0, 0], right, atol=1.5
    )


def test_a_side_that_a_run_chooses_keeps_the_proportions(tmp_path):
    Image.fromarray(picture(200, 40)).save(path := tmp_path / "line.png")
    shapes = {"x": (1, 3, 16, (8, 400))}
    assert as_input(tmp_path, path, (1, 3, 16, "width"), shapes=shapes).shape == (1, 3, 16, 80)


def test_an_int8_input_takes_the_pixels_unless_told_how_to_scale_them(tmp_path):
    Image.fromarray(RGB).save(photo := tmp_path / "photo.png")
    net = lite.Net()
    x = net.input(np.zeros((1, 37, 53, 3), np.int8), 1 / 64, 3, name="x")
    path = net.save(tmp_path / "m.tflite", net.op("DEQUANTIZE", x, to="float32"))
    np.testing.assert_array_equal(given_inputs(load_model(path), {"x": photo})["x"][0], RGB - 128.0)
    scaled = given_inputs(load_model(path, mean=128, std=128), {"x": photo})["x"][0]
    np.testing.assert_allclose((scaled - 3.0) / 64, RGB / 128 - 1, atol=1 / 127)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1, 10), {}, "'x' is 1x10, and cannot take a picture"),
        ((2, 3, 8, 8), {}, "a batch of 1"),
        ((1, 1, 8, 8), {"mean": [1, 2, 3]}, "has one channel"),
        ((1, 3, 8, 8), {"mean": [1, 2]}, "one number, or three"),
        ((1, 3, 8, 8), {"std": 0}, "cannot be 0"),
        ((1, 3, 8, 8), {"fit": "pad"}, "one of stretch, letterbox, crop"),
    ],
)
def test_what_cannot_be_is_refused(tmp_path, shape, options, message):
    Image.fromarray(RGB).save(path := tmp_path / "photo.png")
    with pytest.raises(UsageError, match=message):
        as_input(tmp_path, path, shape, **options)


def test_the_command_takes_a_photo_and_names_a_damaged_one(tmp_path):
    Image.fromarray(RGB).save(photo := tmp_path / "cat.jpg")
    Network(x=[1, 3, 20, 24]).save(tmp_path / "m.onnx", y="x")
    words = "run", "m.onnx", "--device=cpu", "--input", "x=cat.jpg", "--output", "y.npy", "--json"
    done = called(*words, "--mean", "[0.5, 0.5, 0.5]", "--std", "0.5", cwd=tmp_path)
    assert "multiply by 255" in json.loads(done.stdout)["notes"][0]
    right = fitted(cv2.imread(photo)[..., ::-1], 24, 20)[0].transpose(2, 0, 1) * 2.0 - 1
    np.testing.assert_allclose(np.load(tmp_path / "y.npy")[0], right, atol=3)
    photo.write_bytes(photo.read_bytes()[:700])
    done = called(*words, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (
        2,
        "Error: cat.jpg is damaged, or is not a JPEG or PNG photo\n",
    )
