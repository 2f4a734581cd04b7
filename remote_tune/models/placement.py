"""Where in memory each of a model's tensors lies."""

import dataclasses

from remote_tune.compiler.builder import ProgramBuilder
from remote_tune.compiler.tensor import Tensor
from remote_tune.expressions import rewriting
from remote_tune.expressions.formulas import Formula, read
from remote_tune.expressions.nodes import Expr, Node
from remote_tune.models.layers import Layer, TunedLayer
from remote_tune.models.model import Model
from remote_tune.models.operations import Value
from remote_tune.schedules.template import Tensors


class Placement:
    def __init__(self, builder: ProgramBuilder, model: Model) -> None:
        self._builder = builder
        ends = [*model.inputs.values(), *model.outputs.values()]
        self._tensors = dict(zip(ends, map(builder.declare, model.tensors), strict=True))

    def __getitem__(self, value: Value) -> Tensor:
        if value not in self._tensors:
            self._tensors[value] = (
                self._builder.scratch("data", value.shape, value.dtype)
                if value.data is None
                else self._builder.constant("table", value.data)
            )
        return self._tensors[value]

    def has_work(self, layer: Layer) -> bool:
        return True

    def operands(self, layer: TunedLayer) -> Tensors:
        values = {**layer.operands, "output": layer.output}
        return Tensors(
            {name: dataclasses.replace(self[x], hint=name) for name, x in values.items()}
        )

    def formula(self, formula: Formula) -> Formula:
        def rule(node: Node) -> Expr:
            return read(self[node.value], node.args) if node.op == "read" else node

        return formula.with_body(rewriting.rewrite(formula.body, rule))
