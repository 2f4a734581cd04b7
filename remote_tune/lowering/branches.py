"""Which layers serve only one branch of an `If`. Their kernels do nothing unless it is taken."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from remote_tune.expressions import rewriting
from remote_tune.expressions.nodes import Node
from remote_tune.graph.layers import Layer
from remote_tune.graph.operations import Compute, Value


def guards(
    layers: Sequence[Layer], needed: Iterable[Value], flags: Collection[Value]
) -> dict[Layer, Value]:
    """Find the flag of each such layer. A flag is 1 if its branch is taken, and else 0."""
    wanted: dict[Value, Value | None] = dict.fromkeys(needed)
    found, later = dict[Layer, Value](), set[Value]()
    tests = {x.at() > 0: x for x in flags}
    tests |= {
        x.formula.body > 0: x.output for x in layers if isinstance(x, Compute) and x.output in flags
    }
    for layer in reversed(layers) if flags else ():
        later.update(layer.outputs)
        own = {wanted[x] for x in layer.outputs if x in wanted}
        guard = own.pop() if len(own) == 1 and own.isdisjoint(later) else None
        found |= {layer: guard} if guard else {}
        arms = _arms(layer.formula.body, tests) if isinstance(layer, Compute) else {}
        for x in layer.inputs:
            flag = guard or arms.get(x)
            wanted[x] = flag if wanted.get(x, flag) is flag else None
    return found


def _arms(body: Node, flags: Mapping[Node, Value]) -> dict[Value, Value]:
    """The tensors that a formula reads only if some flag is set, each with that flag."""
    arms: dict[Value, Value] = {}
    for choice in (x for x in rewriting.walk(body) if x.op == "select" and x.args[0] in flags):
        test, chosen, other = choice.args
        rest = rewriting.sources(rewriting.replace(body, {choice: other}))
        arms |= {x: flags[test] for x in rewriting.sources(chosen) if x not in rest}
    return arms
