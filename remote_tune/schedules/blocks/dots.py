"""How each core adds products of packed weights and int8 activations.

Both operands are int32 words of four bytes: a vector of the weights' columns, and one of a row.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from remote_tune.compiler.cpu.intrinsics import call
from remote_tune.compiler.kernel import KernelWriter
from remote_tune.expressions.nodes import Expr, Node, bitcast, constant, splat
from remote_tune.schedules.limits import Limits
from remote_tune.schedules.microkernels import opencl_microkernel

Add = Callable[[Node, Node, Node], Expr]  # the accumulator, the row's word, and the weights
NARROW_TERMS = 32  # of four bits, that accumulators of 16 bits can hold


@dataclass(frozen=True)
class Dot:
    name: str
    arch: str
    feature: str
    lanes: int
    add: Add = field(compare=False)
    is_signed: bool = True  # the weights' bytes, to the instruction
    row_words: int = 4  # that one load of a row brings; x86 broadcasts straight from memory
    # With 16-bit accumulators: how many a column has, and what adds them up into 32 bits.
    narrow_lanes: int = 0
    widen: Callable[[KernelWriter, Node], Expr] | None = None
    rows: int = 1  # that one instruction takes
    cost: float = 1.0  # in instructions


def _bytes(word: Node, lanes: int) -> Node:
    return bitcast(splat(word, lanes), "int8")


def _sdot(total: Node, word: Node, weights: Node) -> Expr:
    return call("aarch64.neon.sdot", "int32", 4, total, _bytes(weights, 4), _bytes(word, 4))


def _smmla(total: Node, rows: Node, weights: Node) -> Expr:
    return call("aarch64.neon.smmla", "int32", 4, total, _bytes(rows, 4), _bytes(weights, 4))


def _vnni(total: Node, word: Node, weights: Node) -> Expr:
    lanes = total.lanes
    operands = _bytes(weights, lanes), _bytes(word, lanes)
    return call(f"x86.avx512.vpdpbusd.{32 * lanes}", "int32", lanes, total, *operands)


def _byte_pairs(total: Node, word: Node, weights: Node) -> Expr:
    return total + call("x86.avx2.pmadd.ub.sw", "int16", 16, _bytes(weights, 8), _bytes(word, 8))


def _joined_pairs(_: KernelWriter, total: Node) -> Expr:
    return call("x86.avx2.pmadd.wd", "int32", 8, total, constant(1, "int16", 16))


def _widening(total: Node, word: Node, weights: Node) -> Expr:
    return total + _bytes(weights, 4).astype("int16") * _bytes(word, 4).astype("int16")


def _joined_fours(pairwise: str) -> Callable[[KernelWriter, Node], Expr]:
    def widen(k: KernelWriter, total: Node) -> Expr:
        """Two lanes of eight terms still fit 16 bits."""
        pairs = k.let(k.shuffle([total], range(0, 16, 2)) + k.shuffle([total], range(1, 16, 2)))
        return call(pairwise, "int32", 4, pairs)

    return widen


# fmt: off
CPU_DOTS = (
    Dot("SMMLA", "aarch64", "i8mm", 4, _smmla, rows=2, cost=0.6),
    Dot("SDOT", "aarch64", "asimddp", 4, _sdot),
    Dot("SMLAL", "aarch64", "", 4, _widening, narrow_lanes=4,
        widen=_joined_fours("aarch64.neon.saddlp"), cost=2.5),
    Dot("VMLAL", "armv7", "neon", 4, _widening, narrow_lanes=4,
        widen=_joined_fours("arm.neon.vpaddls"), cost=2.5),
    Dot("AVX-512 VNNI", "x86_64", "avx512_vnni", 16, _vnni, is_signed=False, row_words=1),
    Dot("AVX-VNNI", "x86_64", "avx_vnni", 8, _vnni, is_signed=False, row_words=1),
    Dot("AVX2 PMADDUBSW", "x86_64", "avx2", 8, _byte_pairs, is_signed=False, row_words=1,
        narrow_lanes=2, widen=_joined_pairs, cost=1.2),
)
# fmt: on


def dot_for(limits: Limits, rows: int) -> Dot | None:
    """The instruction for a tile of so many rows. With none, floats are faster."""
    if cpu := limits.cpu:
        there = (
            x for x in CPU_DOTS if x.arch == cpu.arch and (not x.feature or cpu.has(x.feature))
        )
        return next((x for x in there if rows % x.rows == 0), None)
    assert limits.opencl
    micro = opencl_microkernel("int8", 16, 0, limits.opencl.extensions)
    if not micro.feature:
        return None
    return Dot(
        micro.name, "", micro.feature, 4, lambda total, *pair: micro.instruction(total, pair)
    )
