"""Two ways to read the bytes that a resize needs from one row of a frame.

Each takes some arrays of places in the row, one place for each column of the result. It reads
neighbouring columns, and gives a vector of int32 for each array.
"""

from collections.abc import Sequence

import numpy as np

from remote_tune.compiler.builder import ProgramBuilder
from remote_tune.compiler.cpu.intrinsics import call
from remote_tune.compiler.kernel import KernelWriter
from remote_tune.compiler.tensor import WORD, Tensor
from remote_tune.expressions.arrays import Array
from remote_tune.expressions.formulas import index_in
from remote_tune.expressions.nodes import Expr, Node, bitcast
from remote_tune.schedules.limits import Limits

WINDOW, PIXELS = 16, 4  # the bytes that one shuffle chooses among, and the columns that it serves
ZEROS_ABOVE = -0x7F7F8000  # a byte of 0x80 chooses none
X86_SHUFFLES = {4: "x86.ssse3.pshuf.b.128", 8: "x86.avx2.pshuf.b", 16: "x86.avx512.pshuf.b.512"}


class Words:
    """Gathers a word for each column. One often holds several of its bytes."""

    def __init__(
        self, builder: ProgramBuilder, data: Tensor, row_bytes: int, places: Sequence[Array]
    ) -> None:
        self._data, self._room = data, row_bytes - WORD + 1
        self._bytes: list[tuple[int, Tensor | int]] = []  # each one's word, and its shift in that
        found: list[Array] = []
        for number, own in enumerate(places):
            holders = (n for n, starts in enumerate(found) if ((own - starts) // WORD == 0).all())
            if (word := next(holders, len(found))) == len(found):
                least = np.min(places[number:], 0)
                least = least if (own - least < WORD).all() else own
                found.append(np.minimum(least, row_bytes - WORD))
            shifts = (8 * (own - found[word])).astype(np.int32)
            is_fixed = (shifts == shifts[0]).all()
            shift = int(shifts[0]) if is_fixed else builder.constant("shifts", shifts)
            self._bytes.append((word, shift))
        self._starts = [builder.constant("starts", x.astype(np.int32)) for x in found]

    def read(self, k: KernelWriter, base: Expr, first: Expr, lanes: int) -> list[Expr]:
        words = []
        for table in self._starts:
            starts = (k.load(table, first + n, 1, "int32") for n in range(lanes))
            parts = [
                k.load(self._data, base + index_in(x, self._room), WORD, "uint8") for x in starts
            ]
            words.append(k.let(k.shuffle([*map(bitcast, parts)], range(lanes))))
        return [
            words[n] >> (x if isinstance(x, int) else k.load(x, first, lanes, "int32")) & 255
            for n, x in self._bytes
        ]


class Windows:
    """Loads 16 bytes for every four columns, and has a CPU pick from them by a table."""

    def __init__(self, arch: str, data: Tensor, room: int, starts: Tensor, picks: list[Tensor]):
        self._arch, self._data, self._room = arch, data, room
        self._starts, self._picks = starts, picks

    @classmethod
    def of(
        cls,
        limits: Limits,
        builder: ProgramBuilder,
        data: Tensor,
        row_bytes: int,
        places: Sequence[Array],
    ) -> "Windows | None":
        """None if the device has no such shuffle, or if four columns lie too far apart."""
        cpu, count = limits.cpu, len(places[0]) // PIXELS
        wide = "avx512bw" if limits.lanes > 8 else "avx2"
        if (
            not cpu
            or not (cpu.arch == "aarch64" or cpu.has(wide))
            or row_bytes < WINDOW
            or not count
        ):
            return None
        groups = np.array(places)[:, : count * PIXELS].reshape(len(places), count, PIXELS)
        starts = np.minimum(groups.min((0, 2)), row_bytes - WINDOW)
        if (picks := groups - starts[:, None]).max() >= WINDOW:
            return None
        tables = [builder.constant("picks", (x.ravel() + ZEROS_ABOVE).astype("i4")) for x in picks]
        first = builder.constant("starts", starts.astype(np.int32))
        return cls(cpu.arch, data, row_bytes - WINDOW + 1, first, tables)

    def read(self, k: KernelWriter, base: Expr, first: Expr, lanes: int) -> list[Expr]:
        numbers = (first // PIXELS + n for n in range(lanes // PIXELS))
        starts = (index_in(k.load(self._starts, n, 1, "int32"), self._room) for n in numbers)
        parts = [bitcast(k.load(self._data, base + x, WINDOW, "uint8")) for x in starts]
        window: Node = k.let(bitcast(k.shuffle(parts, range(lanes)), "int8"))
        name = "aarch64.neon.tbl1" if self._arch == "aarch64" else X86_SHUFFLES[lanes]
        picks = (bitcast(k.load(x, first, lanes, "int32"), "int8") for x in self._picks)
        return [bitcast(call(name, "int8", WORD * lanes, window, x)) for x in picks]
