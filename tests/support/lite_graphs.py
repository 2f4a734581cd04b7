"""Small TFLite graphs from a seed, in float or quantised, with random options and odd sizes.

LiteRT runs each operator as it is drawn: first in float, which gives its shape and its range, and
then as it will be saved. One that LiteRT refuses, or that its own kernels differ over, is dropped.
"""

import contextlib
import dataclasses
import random
from dataclasses import dataclass

import numpy as np

from tests.support import lite, sketches
from tests.support.lite import Form, Net
from tests.support.lite_draws import DRAWS
from tests.support.sketches import EXACT, MAX_ELEMENTS, Dropped, Operator

TYPES = ("float32",) * 5 + ("int8",) * 4 + ("uint8",)
# For the common draws, where it is not ONNX's name in capitals.
KINDS = {"MatMul": "BATCH_MATMUL", "Mod": "FLOOR_MOD", "ReduceMean": "MEAN", "ReduceSum": "SUM"}
NO_REFERENCE = ("CEIL", "ELU", "ROUND")  # LiteRT 2.3's reference kernels lack them


@dataclass(eq=False)
class Tensor:
    values: np.ndarray  # as they are stored
    form: Form
    is_constant: bool = False
    steps: int = 0  # by which it may differ from LiteRT's; nothing is then built on it
    is_exact: bool = False

    @property
    def shape(self):
        return self.values.shape

    @property
    def rank(self):
        return self.values.ndim

    def real(self):
        if self.form.scale is None:
            return self
        scale = np.reshape(self.form.scale, _along(self.form.axis, self.rank))
        values = np.asarray((self.values.astype("f8") - self.form.zero) * scale, "f4")
        return Tensor(values, Form(), self.is_constant)


def _along(axis, rank):
    return [-1 if n == axis else 1 for n in range(rank)]


def answer(path, inputs):
    return lite.answer(path.read_bytes(), inputs)


def written(operators, outputs):
    """Whatever no operator gives is an input or a constant."""
    net, saved = Net(), {}

    def place(x):
        if isinstance(x, Tensor) and x not in saved:
            add = net.constant if x.is_constant else net.input
            saved[x] = add(x.values, x.form.scale, x.form.zero, x.form.axis)
        return saved[x] if isinstance(x, Tensor) else x

    for kind, inputs, results, options in operators:
        forms = [dataclasses.replace(x.form, shape=x.shape) for x in results]
        made = net.op(kind, *map(place, inputs), to=forms, **options)
        for x, own in zip(results, made, strict=True):
            net.graph.tensors[own.index].name += EXACT if x.is_exact else "~" * x.steps
            saved[x] = own
    return net.ending(*map(place, outputs))


class Sketch(sketches.Sketch):
    def __init__(self, seed):
        super().__init__(seed)
        self.dtype = self.choice(TYPES)
        self.is_quantized = self.dtype != "float32"

    def can_extend(self, x):
        return x.rank > 0 and x.form.dtype == self.dtype and not x.steps

    def real(self, x):
        return x.real().values

    def input_of(self, values):
        return Tensor(values, Form(values.dtype.name))

    def constant(self, values):
        return self.stored(real := np.asarray(values), self.fitted(real), True)

    def fitted(self, real):
        """A form whose range is about that of some values, and so may clamp a few."""
        if not self.is_quantized:
            return Form()
        low, high = (self.uniform(0.8, 1.2) * x for x in (min(real.min(), 0), max(real.max(), 0)))
        scale = np.float32(max(high - low, 0.01) / 255)
        return Form(self.dtype, scale, np.iinfo(self.dtype).min + round(-low / scale))

    def stored(self, real, form, is_constant):
        if form.scale is not None:
            limits, scale = (
                np.iinfo(form.dtype),
                np.reshape(form.scale, _along(form.axis, real.ndim)),
            )
            real = np.clip(np.rint(real / scale) + form.zero, limits.min, limits.max)
        return Tensor(np.asarray(real, form.dtype), form, is_constant)

    def noise(self, shape, is_constant=False, form=None):
        real = np.asarray(self.arrays.uniform(-2, 2, shape))
        return self.stored(real, form or self.fitted(real), is_constant)

    def like(self, x):
        """Another tensor of its shape: an earlier one, or a new input."""
        alike = [y for y in self.made if y.shape == x.shape and y is not x and self.can_extend(y)]
        return self.choice(alike) if alike and self.maybe(0.8) else self.noise(x.shape)

    def layer(self, x, shape, axis):
        """Weights whose output channels run along an axis, and their bias."""
        real = self.arrays.uniform(-1, 1, shape) * 2 / np.sqrt(np.prod(shape) / shape[axis])
        form, bias = self.fitted(real), Form()
        if self.dtype == "int8":
            spread = self.arrays.uniform(1, 2, shape[axis] if self.maybe(0.7) else 1)
            form = Form("int8", np.float32(np.abs(real).max() / 127 * spread), 0, axis)
        if self.is_quantized:
            bias = Form("int32", x.form.scale * form.scale)
        return self.stored(real, form, True), self.noise([shape[axis]], True, bias)

    def apply(self, kind, *inputs, is_exact=False, axis=None, to=None):
        options = {}
        if axis is not None:
            inputs, options = (*inputs, [axis]), {"keepDims": True}
        if kind in ("Equal", "Less", "Greater"):
            to = "bool"
        kind = KINDS.get(kind, kind.upper())
        return self.op(kind, *inputs, to=to and Form(to), is_exact=is_exact, **options)

    def op(self, kind, *inputs, to=None, count=1, steps=0, is_exact=False, **options):
        """`to` is the results' form, if that is not to be fitted to their range.

        With `is_exact`, the draw knows that no rounding error reaches the result.
        """
        is_plain = to is not None and to.scale is None
        reals = [x.real() if isinstance(x, Tensor) else x for x in inputs]
        blanks = [Tensor(np.zeros(()), to if is_plain else Form()) for _ in range(count)]
        plainest = "BUILTIN_WITHOUT_DEFAULT_DELEGATES" if kind in NO_REFERENCE else "BUILTIN_REF"
        (results,) = _run(Operator(kind, reals, blanks, options), plainest)
        top = max(np.abs(x.values).max(initial=0) for x in results)
        if not all(0 < x.values.size <= MAX_ELEMENTS and x.rank < 6 for x in results):
            raise Dropped("its size")
        if not 0.05 < top < (1e4 if is_exact else 100):
            raise Dropped("its values")
        results = [Tensor(x.values, to or self.fitted(x.values)) for x in results]
        results, others = _run(Operator(kind, inputs, results, options), "AUTO", plainest)
        for x, other in zip(results, others, strict=True):
            gap = np.abs(x.values.astype("f8") - other.values).max()
            if gap > (max(steps, 1) if x.form.scale is not None else 1e-5 * top):
                raise Dropped("LiteRT's kernels differ")
            x.steps, x.is_exact = steps if self.is_quantized else 0, is_exact
        self.operators.append(Operator(kind, inputs, results, options))
        return results if count > 1 else results[0]


def _run(operator, *kernel_sets):
    """An operator's results from each of those sets of LiteRT's kernels."""
    net = written([operator], operator.results)
    data, forms = net.packed(), [x.form for x in operator.results]
    try:
        runs = [lite.answer(data, net.inputs, kernels).values() for kernels in kernel_sets]
    except (RuntimeError, ValueError) as error:
        raise Dropped(str(error)) from None
    return [list(map(Tensor, map(np.asarray, run), forms)) for run in runs]


def generate(seed, path, only=()):
    """Writes a model, and returns inputs for it. `only` names the draws to use; default all."""
    sketch = Sketch(seed)
    sketch.grow(sketch.noise(sketch.first_shape([2, 3, 4, 4, 4, 4, 4, 4, 5])), DRAWS, only)
    if not sketch.operators:
        sketch.made.append(sketch.op("RESHAPE", sketch.made[0], [-1], to=sketch.made[0].form))
    net = written(sketch.operators, sketch.outputs())
    path.write_bytes(net.packed())
    return net.inputs


def generate_resized(seed, path, only=()):
    """Write a model, and shorten an axis of its inputs as far as LiteRT can follow.

    Returns the options that load it, and each run's inputs and right outputs.
    """
    inputs, chance = generate(seed, path, only), random.Random(seed)
    first, runs = next(iter(inputs.values())).shape, [(inputs, answer(path, inputs))]
    for axis in chance.sample(range(-len(first), 0), len(first)):
        names = [n for n, x in inputs.items() if x.ndim >= -axis and x.shape[axis] == first[axis]]
        sizes = []
        for size in chance.sample(range(1, first[axis]), first[axis] - 1)[:6]:
            shorter = inputs | {name: inputs[name].take(range(size), axis) for name in names}
            with contextlib.suppress(RuntimeError, ValueError):
                right = lite.answer(path.read_bytes(), shorter, "BUILTIN_REF")
                # An exact output is known to be so only at the size that it was drawn for.
                if len(runs) < 3 and all(x.size and EXACT not in n for n, x in right.items()):
                    runs.append((shorter, answer(path, shorter)))
                    sizes.append(size)
        if sizes:
            shapes = {name: list(inputs[name].shape) for name in names}
            for shape in shapes.values():
                shape[axis] = (min(sizes), first[axis])
            return {"shapes": shapes}, runs
    return {}, runs
