"""Inputs for classifiers: crops of the photographs that scikit-learn and Matplotlib ship."""

from pathlib import Path

import numpy as np

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet


def crops(count, size, seed=0):
    """Bytes, each of the shape 1 x size x size x 3."""
    from matplotlib import cbook
    from PIL import Image
    from sklearn.datasets import load_sample_images

    photographs = [*map(Image.fromarray, load_sample_images().images)]
    photographs.append(Image.open(cbook.get_sample_data("grace_hopper.jpg")))
    rng = np.random.default_rng(seed)
    for number in range(count):
        whole = photographs[number % len(photographs)]
        side = rng.uniform(0.3, 1) * min(whole.size)
        left, top = (rng.uniform(0, length - side) for length in whole.size)
        crop = np.asarray(whole.resize((size, size), box=(left, top, left + side, top + side)))
        yield crop[None, :, :: rng.choice([1, -1])]


def for_onnx(count, seed=0, side=224):
    for crop in crops(count, side, seed):
        yield ((crop / 255 - MEAN) / DEVIATION).transpose(0, 3, 1, 2).astype("f4", order="C")


def for_model(model, count):
    ((name, tensor),) = model.inputs.items()
    if model.path.suffix == ".onnx":
        return [{name: x} for x in for_onnx(count, side=tensor.shape[-1])]
    return [{name: (x ^ 128).view("i1").copy()} for x in crops(count, tensor.shape[1])]


def save_photos(folder, names, count, seed, least=0.5, centre=None):
    """Write crops of some photographs that scikit-image ships, at least that share of each side.

    With a `centre` (across, down and side, in pixels), they are squares around that place.
    """
    import skimage
    from PIL import Image, ImageEnhance

    data, rng = Path(skimage.__file__).with_name("data"), np.random.default_rng(seed)
    folder.mkdir(parents=True)
    for number in range(count):
        whole = Image.open(data / names[number % len(names)]).convert("RGB")
        sides = np.array(whole.size) * rng.uniform(least, 1)
        corner = rng.uniform(0, whole.size - sides)
        if centre:
            whole = whole.rotate(rng.uniform(-15, 15), Image.BILINEAR, center=centre[:2])
            sides = np.full(2, centre[2] * rng.uniform(0.85, 1.2))
            corner = centre[:2] - sides * rng.uniform(0.42, 0.58, 2)
        crop = ImageEnhance.Brightness(whole.crop((*corner, *corner + sides)))
        crop.enhance(rng.uniform(0.7, 1.2)).save(folder / f"{number:03}.jpg", quality=92)
    return folder
