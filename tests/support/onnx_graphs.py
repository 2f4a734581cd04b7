"""Small ONNX graphs from a seed, with random attributes and odd sizes.

ONNX Runtime runs each node as it is drawn. That gives its shape, and drops a node that is invalid
or that would magnify rounding errors, so a disagreement over what remains is a fault.
"""

import itertools
import random
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from tests.support.onnx_draws import DRAWS

OPSETS = (9, 10, 11, 12, 13, 17, 18, 19, 21, 22)
SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 13, 16, 17, 19, 24, 33)
MAX_ELEMENTS = 20_000
NOISE = 1e-6  # added at each node, as a share of its largest value
MAX_DRIFT = 1e-4  # what that may have grown to


class Dropped(Exception):
    pass


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    versions: tuple  # its values, then as they are with noise added, and taken away

    @property
    def shape(self):
        return self.versions[0].shape

    @property
    def rank(self):
        return len(self.shape)


def _session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def answer(path, inputs):
    session = _session(path)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


class Sketch(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.arrays, self._numbers = np.random.default_rng(seed), itertools.count()
        self.opset = self.choice(OPSETS)
        self.nodes, self.constants, self.inputs, self.made = [], {}, [], []

    def size(self, most=33):
        return self.choice([size for size in SIZES if size <= most])

    def maybe(self, chance=0.5):
        return self.random() < chance

    def constant(self, values, dtype="float32"):
        array = np.asarray(values, dtype)
        self.constants[name := f"c{next(self._numbers)}"] = array
        return Tensor(name, (array,) * 3)

    def weight(self, *shape, scale=1.0):
        return self.constant(self.arrays.uniform(-scale, scale, shape))

    def input(self, shape):
        values = self.arrays.uniform(-2, 2, shape).astype("float32")
        self.inputs.append(tensor := Tensor(f"x{next(self._numbers)}", (values,) * 3))
        return tensor

    def like(self, x):
        """Another tensor of its shape: an earlier one, or a new input."""
        alike = [other for other in self.made if other.shape == x.shape and other is not x]
        return self.choice(alike) if alike and self.maybe(0.8) else self.input(x.shape)

    def listed(self, kind, x, since, outputs=1, attributes=None, **lists):
        """For an operator whose lists moved from attributes to inputs in the opset `since`."""
        if self.opset < since:
            return self.op(kind, x, outputs=outputs, **lists, **attributes or {})
        given = (None if v is None else self.constant(v, "int64") for v in lists.values())
        return self.op(kind, x, *given, outputs=outputs, **attributes or {})

    def op(self, kind, *inputs, outputs=1, **attributes):
        names = [f"t{next(self._numbers)}" for _ in range(outputs)]
        node = helper.make_node(kind, [x.name if x else "" for x in inputs], names, **attributes)
        fed = list(dict.fromkeys(x for x in inputs if x and x.name not in self.constants))
        try:
            session = _session(self.model([node], fed, names).SerializeToString())
            runs = [session.run(None, {x.name: x.versions[n] for x in fed}) for n in range(3)]
        except Exception as error:  # its exceptions share no base
            raise Dropped(str(error)) from None
        inferred = (tuple(output.shape) for output in session.get_outputs())
        if any(shape not in ((), x.shape) for shape, x in zip(inferred, runs[0], strict=True)):
            raise Dropped("ONNX infers one shape, and ONNX Runtime gives another")
        results = list(map(self._tensor, names, zip(*runs, strict=True)))
        self.nodes.append(node)
        return results if outputs > 1 else results[0]

    def _tensor(self, name, versions):
        exact, above, below = versions
        if not 0 < exact.size <= MAX_ELEMENTS or exact.ndim > 6:
            raise Dropped("its size")
        real = [x.astype(float) for x in versions]
        top = np.abs(real[0]).max()
        if not 1e-3 < top < 1e4 or not np.abs(real[1:] - real[0]).max() <= MAX_DRIFT * top:
            raise Dropped("its values")
        if exact.dtype.kind != "f":
            return Tensor(name, versions)
        noise = self.arrays.choice([-1, 1], exact.shape) * NOISE * top
        noisy = (np.asarray(x, exact.dtype) for x in (above + noise, below - noise))
        return Tensor(name, (exact, *noisy))

    def model(self, nodes, inputs, outputs):
        used = {name for node in nodes for name in node.input}
        graph = helper.make_graph(
            nodes,
            "generated",
            [
                helper.make_tensor_value_info(
                    x.name, helper.np_dtype_to_tensor_dtype(x.versions[0].dtype), x.shape
                )
                for x in inputs
            ],
            list(map(helper.make_empty_tensor_value_info, outputs)),
            [
                numpy_helper.from_array(x, name)
                for name, x in self.constants.items()
                if name in used
            ],
        )
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)

    def grow(self, draw):
        """Adds all of a draw's nodes, or none."""
        x = self.made[-1] if self.maybe(0.75) else self.choice(self.made)
        nodes, inputs = len(self.nodes), len(self.inputs)
        try:
            result = draw(self, x) if x.rank else None
        except Dropped:
            result = None
        if result is None:
            del self.nodes[nodes:], self.inputs[inputs:]
        else:
            self.made.append(result)


def generate(seed, path, only=()):
    """Writes a model, and returns inputs for it. `only` names the draws to use; default all."""
    sketch, names = Sketch(seed), list(only or DRAWS)
    rank, count = sketch.choice([2, 3, 3, 4, 4, 4, 4, 4, 5]), sketch.randint(2, 9)
    most = {2: 33, 3: 33, 4: 19, 5: 7}[rank]
    first = sketch.size(most if rank == 2 else 2)
    sketch.made.append(sketch.input([first, *(sketch.size(most) for _ in range(rank - 1))]))
    for _ in range(20 * count):
        if len(sketch.made) <= count:
            (name,) = sketch.choices(names, [DRAWS[name].weight for name in names])
            sketch.grow(DRAWS[name].function)
    if not sketch.nodes:
        sketch.made.append(sketch.op("Neg", sketch.made[0]))
    read = {name for node in sketch.nodes for name in node.input}
    outputs = [x.name for x in sketch.made[1:] if x.name not in read or sketch.maybe(0.1)]
    onnx.save(sketch.model(sketch.nodes, sketch.inputs, outputs), path)
    return {x.name: x.versions[0] for x in sketch.inputs}
