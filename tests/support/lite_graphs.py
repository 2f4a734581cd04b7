"""Small TFLite graphs from a seed, in float or quantised, with random options and odd sizes.

LiteRT runs each operator as it is drawn: first in float, which gives its shape and its range, and
then as it will be saved. One that LiteRT refuses, or that its own kernels differ over, is dropped.
"""

import dataclasses
import random
from dataclasses import dataclass

import numpy as np

from tests.support import lite
from tests.support.lite import Form, Net
from tests.support.lite_draws import DRAWS, Dropped

SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 13, 16, 17, 19, 24, 33)
TYPES = ("float32",) * 5 + ("int8",) * 4 + ("uint8",)
MAX_ELEMENTS = 20_000


@dataclass(eq=False)
class Tensor:
    values: np.ndarray  # as they are stored
    form: Form
    is_constant: bool = False
    steps: int = 0  # by which it may differ from LiteRT's; nothing is then built on it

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
            net.graph.tensors[own.index].name += "~" * x.steps
            saved[x] = own
    return net.ending(*map(place, outputs))


class Sketch(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.arrays, self.dtype = np.random.default_rng(seed), self.choice(TYPES)
        self.is_quantized = self.dtype != "float32"
        self.operators, self.made = [], []

    def size(self, most=33):
        return self.choice([size for size in SIZES if size <= most])

    def maybe(self, chance=0.5):
        return self.random() < chance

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
        alike = [y for y in self.made if y.shape == x.shape and y is not x and not y.steps]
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

    def op(self, kind, *inputs, to=None, count=1, steps=0, **options):
        """`to` is the results' form, if that is not to be fitted to their range."""
        is_plain = to is not None and to.scale is None
        reals = [x.real() if isinstance(x, Tensor) else x for x in inputs]
        results = self._run(kind, reals, [to if is_plain else Form()] * count, options)
        top = max(np.abs(x.values).max(initial=0) for x in results)
        if not all(0 < x.values.size <= MAX_ELEMENTS and x.rank < 6 for x in results):
            raise Dropped("its size")
        if not 0.05 < top < 100:
            raise Dropped("its values")
        results = [Tensor(x.values, to or self.fitted(x.values)) for x in results]
        results, others = (
            self._run(kind, inputs, results, options, kernels)
            for kernels in ("AUTO", "BUILTIN_REF")
        )
        for x, other in zip(results, others, strict=True):
            gap = np.abs(x.values.astype("f8") - other.values).max()
            if gap > (max(steps, 1) if x.form.scale is not None else 1e-5 * top):
                raise Dropped("LiteRT's kernels differ")
            x.steps = steps * self.is_quantized
        self.operators.append((kind, inputs, results, options))
        return results if count > 1 else results[0]

    def _run(self, kind, inputs, blanks, options, kernels="BUILTIN_REF"):
        blanks = [x if isinstance(x, Tensor) else Tensor(np.zeros(()), x) for x in blanks]
        net = written([(kind, inputs, blanks, options)], blanks)
        try:
            results = lite.answer(net.packed(), net.inputs, kernels).values()
        except (RuntimeError, ValueError) as error:
            raise Dropped(str(error)) from None
        return [Tensor(np.asarray(x), blank.form) for x, blank in zip(results, blanks, strict=True)]

    def grow(self, draw):
        """Adds all of a draw's operators, or none."""
        usable = [x for x in self.made if not x.steps and x.form.dtype == self.dtype and x.rank]
        x, count = usable[-1] if self.maybe(0.75) else self.choice(usable), len(self.operators)
        try:
            self.made.append(draw(self, x))
        except Dropped:
            del self.operators[count:]


def generate(seed, path, only=()):
    """Writes a model, and returns inputs for it. `only` names the draws to use; default all."""
    sketch, names = Sketch(seed), list(only or DRAWS)
    rank, count = sketch.choice([2, 3, 4, 4, 4, 4, 4, 4, 5]), sketch.randint(2, 9)
    most = {2: 33, 3: 33, 4: 19, 5: 7}[rank]
    first = sketch.size(most if rank == 2 else 2)
    sketch.made.append(sketch.noise([first, *(sketch.size(most) for _ in range(rank - 1))]))
    for _ in range(20 * count):
        if len(sketch.made) <= count:
            (name,) = sketch.choices(names, [DRAWS[name].weight for name in names])
            sketch.grow(DRAWS[name].function)
    if not sketch.operators:
        sketch.made.append(sketch.op("RESHAPE", sketch.made[0], [-1], to=sketch.made[0].form))
    read = [x for _, inputs, _, _ in sketch.operators for x in inputs if isinstance(x, Tensor)]
    net = written(
        sketch.operators, [x for x in sketch.made[1:] if x not in read or sketch.maybe(0.1)]
    )
    path.write_bytes(net.packed())
    return net.inputs
