"""A graph with run-time sizes, laid out for some bounds: each shape is then fixed, and has counts.

The passes and the schedules see only this form. An entry point is the same graph at lower bounds.
"""

import dataclasses
from collections.abc import Mapping

from remote_tune.expressions import rewriting
from remote_tune.expressions.formulas import Extent, Formula, is_inside, read, unmasked
from remote_tune.expressions.nodes import (
    Expr,
    Node,
    apply,
    bounds,
    constant,
    make,
    select,
    variable,
)
from remote_tune.expressions.sizes import Size, Sizes, is_fixed
from remote_tune.graph.layers import Layer, TunedLayer
from remote_tune.graph.operations import Compute, Value
from remote_tune.workloads.conv2d import Conv2d


class Bounding:
    """`highs` lowers the bounds of some sizes, by the scalars that hold them."""

    def __init__(self, sizes: Sizes, highs: Mapping[Value, int]) -> None:
        self._caps = sizes.caps
        self._within: dict[Expr, int] = {}  # coordinates that were kept under a cap, with that
        self._sizes = Sizes(sizes.require)
        self._leaves: dict[Node, Node] = {}
        self._values: dict[Value, Value] = {}
        for leaf, limit in sizes.limits.items():
            high = max(highs.get(leaf.value, bounds(self.count(limit))[1]), leaf.low)
            definition = rewriting.replace(sizes.definitions.get(leaf), self._leaves)
            definition = None if definition is None else constant(definition, leaf.dtype)
            self._leaves[leaf] = self._sizes.add(leaf.value, leaf.low, high, definition)

    @property
    def scalars(self) -> list[Value]:
        """The tensors that hold the sizes. Any kernel may read them, to stop at a count."""
        return [leaf.value for leaf in self._leaves]

    def count(self, n: Extent) -> Expr:
        """A size as an index, with the least bound that is known."""
        if not isinstance(n, Size):
            return n
        count = self._tightened(rewriting.replace(n.node, self._leaves))
        return apply("min", count, self._caps[n]) if n in self._caps else count

    def _tightened(self, index: Expr) -> Expr:
        low, high = bounds(self._sizes.of(index))
        return low if low == high else apply("max", apply("min", index, high), 0)

    def value(self, x: Value) -> Value:
        if x not in self._values and not is_fixed(x.shape):
            counts = tuple(map(self.count, x.shape))
            shape = tuple(
                max(bounds(n)[1], isinstance(old, Size))
                for n, old in zip(counts, x.shape, strict=True)
            )
            self._values[x] = Value(x.name, shape, x.dtype).with_counts(counts)
        return self._values.get(x, x)

    def layers(self, layer: Layer) -> list[Layer]:
        """Raises UsageError if a workload cannot be so small."""
        if not self._leaves:
            return [layer]
        if isinstance(layer, TunedLayer):
            return self._tuned(layer)
        if isinstance(layer, Compute):
            output = self.value(layer.output)
            formula = Formula.of(output.shape, lambda *i: self._body(layer.formula, i))
            return [Compute(layer.origins, output, formula)]
        outputs, inputs = (tuple(map(self.value, xs)) for xs in (layer.outputs, layer.inputs))
        return [dataclasses.replace(layer, outputs=outputs, inputs=inputs)]

    def _tuned(self, layer: TunedLayer) -> list[Layer]:
        operands = {name: self.value(x) for name, x in layer.operands.items()}
        updates = {name: self.value(x) for name, x in layer.updates.items()}
        workload = layer.workload.resized({n: x.shape for n, x in (operands | updates).items()})
        if (output := self.value(layer.output)).shape != workload.output_shape:  # a loose bound
            output = Value(output.name, workload.output_shape, output.dtype)
            self._values[layer.output] = output
        if not isinstance(workload, Conv2d) or not _ends_inside(workload, operands["input"]):
            return [TunedLayer(layer.origins, output, workload, operands, updates=updates)]
        border, conv = _bordered(workload, operands["input"])
        return [
            border,
            TunedLayer(layer.origins, output, conv, operands | {"input": border.output}),
        ]

    def _body(self, formula: Formula, coordinates: tuple[Expr, ...]) -> Node:
        def rule(node: Node) -> Expr:
            if node.op == "read":
                x, axes = self.value(node.value), enumerate(node.value.shape)
                capped = {axis for axis, n in axes if n in self._caps}  # a failing run may pass it
                lasts = {apply("min", node.args[n], x.shape[n] - 1): n for n in capped}
                self._within |= {last: x.shape[n] for last, n in lasts.items()}
                places = dict(enumerate(node.args)) | {n: last for last, n in lasts.items()}
                return read(x, [*places.values()])
            return self._shortened(node) if node.op == "reduce" else self._leaves.get(node, node)

        return constant(rewriting.rewrite(formula.at(coordinates), rule), formula.body.dtype)

    def _shortened(self, reduction: Node) -> Expr:
        term, *steps = reduction.args
        new = {step: step for step in steps}
        for step, count in unmasked(reduction.value, term, steps)[1].items():
            caps = (n for last, n in self._within.items() if last is apply("min", step, n - 1))
            own = (n for n in caps if apply("min", step, n - 1) in rewriting.walk(term))
            new[step] = variable(step.value, min([bounds(self._tightened(count))[1], *own]))
        term = constant(rewriting.substitute(term, new), reduction.dtype)
        kept = [step for step in new.values() if isinstance(step, Node)]
        return make("reduce", reduction.dtype, 1, (term, *kept), reduction.value) if kept else term


def _ends_inside(conv: Conv2d, x: Value) -> list[int]:
    """The axes on which a convolution's padding may begin before its input's bound."""
    return [n for n in (1, 2) if conv.pad[n + 1] and x.extents[n] != x.shape[n]]


def _bordered(conv: Conv2d, x: Value) -> tuple[Compute, Conv2d]:
    """Put a convolution's padding where its input's counts end.

    Most kernels read a padded copy anyway, so this makes it. The others pad as they go.
    """
    pads_itself = conv.groups > 1 or conv.dtype == "int8" or conv.weight[:2] == (3, 3)
    top, left, bottom, right = (0, 0, 0, 0) if pads_itself else conv.pad
    shape = (x.shape[0], top + x.shape[1] + bottom, left + x.shape[2] + right, x.shape[3])
    axes = _ends_inside(conv, x) if pads_itself else (1, 2)

    def element(n: Expr, y: Expr, column: Expr, c: Expr) -> Expr:
        i = n, y - top, column - left, c
        is_own = is_inside([i[axis] for axis in axes], [x.extents[axis] for axis in axes])
        return select(is_own, x.at(*i), constant(conv.zero, x.dtype))

    ends = zip(x.extents, (0, top + conv.pad[2], left + conv.pad[3], 0), shape, strict=True)
    counts = [apply("min", count + more, bound) for count, more, bound in ends]
    bordered = Value(f"{x.name}.bordered", shape, x.dtype).with_counts(counts)
    rest = conv if pads_itself else dataclasses.replace(conv, input=shape, pad=(0, 0, 0, 0))
    return Compute((), bordered, Formula.of(shape, element)), rest
