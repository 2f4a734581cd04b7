"""A model's inputs as its user asked for them: their sizes, and which of them are state."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from remote_tune.errors import UsageError, option, shape_range
from remote_tune.expressions.arrays import Array
from remote_tune.expressions.formulas import Extent, Formula
from remote_tune.expressions.nodes import apply, bounds, cast, constant
from remote_tune.expressions.sizes import Size, is_fixed
from remote_tune.frontends.request import Bounds, Request, by_input, find_name
from remote_tune.graph.building import GraphBuilder, State, Unsupported, same_size
from remote_tune.graph.operations import Compute, Origin, Procedure, Value
from remote_tune.graph.operators import frames
from remote_tune.graph.procedures import Append
from remote_tune.images.preprocessing import ImageInput, channel_axis
from remote_tune.program.program import Dimension

Declared = Sequence[int | str]  # an open size is its name in the file, or "" if it has none


class Inputs:
    """Makes each input's tensor. Raises UsageError if the request does not suit the file."""

    def __init__(
        self,
        g: GraphBuilder,
        request: Request,
        declared: Mapping[str, Declared],
        outputs: Sequence[str],
    ) -> None:
        self._g, self._declared = g, declared
        self.given: dict[str, Value] = {}  # by the caller, in each run
        self.fixed: dict[str, Array] = {}
        self.dimensions: dict[Value, Dimension] = {}
        self.kept = _state_pairs(request.state, outputs, list(declared))  # outputs, by their inputs
        self._constants = by_input(request.fixed, list(declared))
        self._shapes = by_input(request.shapes, list(declared))
        self._named = self._named_sizes(request.dims)
        self._sizes: dict[tuple[str, Bounds, bool], Extent] = {}
        self._states: dict[str, Value] = {}
        if both := self.kept.keys() & self._constants.keys():
            raise UsageError(f"the input {both.pop()!r} cannot be both fixed and state")
        self.frames: dict[str, ImageInput] = {}
        self._request, self._frames = request, by_input(request.frames, list(declared))
        if both := self._frames.keys() & {*self.kept, *self._constants}:
            raise UsageError(f"the input {both.pop()!r} takes frames, and cannot be fixed or state")
        self._refuse_open()

    def add(
        self,
        name: str,
        dtype: str,
        parts: Sequence[int] = (),
        quantization: tuple[float, int] | None = None,
    ) -> Value:
        """Return the tensor that the graph reads. `parts` are more axes than the file declares."""
        g, sizes = self._g, [*self._wanted(name), *parts]
        if name in self._constants:
            self.fixed[name] = _fixed(name, self._constants[name], sizes, dtype)
            return g.constant(self.fixed[name])
        if name in self._frames:
            return self._add_frame(name, sizes, dtype, quantization)
        x = g.value([self._extent(name, axis, n) for axis, n in enumerate(sizes)], dtype)
        (self._states if name in self.kept else self.given)[name] = x
        g.given.add(x)
        g.kept |= {x} if name in self.kept else set()
        return g.compute(x.shape, x.at, dtype)

    def _add_frame(
        self, name: str, sizes: Sequence[Any], dtype: str, quantization: tuple[float, int] | None
    ) -> Value:
        g, request, frame = self._g, self._request, self._frames[name]
        if not all(isinstance(n, int) and n for n in sizes):
            raise UsageError(f"the input {name!r} takes frames, and needs one shape, not a range")
        axis = channel_axis(name, sizes, request.path.suffix.lower() == ".onnx")
        target = ImageInput(
            name, (*sizes,), dtype, axis, request.preprocessing, quantization, frame
        )
        self.frames[name], self.given[name] = target, g.value(frame.shape, "uint8")
        g.origin = Origin(f"{frame.format} frame", name)
        return frames.convert(g, self.given[name], target)

    def without_state(self, outputs: Mapping[str, Value]) -> dict[str, Value]:
        """Join each state to its output, and return the other outputs."""
        g, lengths = self._g, dict[Size, Extent]()
        for name, x in self._states.items():
            new, g.origin = outputs[self.kept[name]], Origin("the state", name)
            problem = (
                f"the output {self.kept[name]!r} is {new.dtype} {new.shape}, and cannot be kept as "
                f"the input {name!r}, which is {x.dtype} {x.shape}"
            )
            try:
                if (new.rank, new.dtype) != (x.rank, x.dtype):
                    raise Unsupported(problem)
                for own, size in zip(x.shape, new.shape, strict=True):
                    wanted = lengths.setdefault(own, size) if isinstance(own, Size) else own
                    same_size(wanted, size, problem)
            except Unsupported:
                raise UsageError(problem) from None
            first = np.zeros([bounds(n)[0] for n in x.shape], x.dtype)
            g.states.append(
                State(name, x, new, first, self.kept[name], self._grows_in_place(x, new))
            )
        for (label, _, _), own in self._sizes.items():
            if own in lengths:
                self._keep_size(label, own, lengths[own])
        if not (rest := {n: x for n, x in outputs.items() if n not in self.kept.values()}):
            raise UsageError(f"with that {option('state')}, the model has no output left")
        return rest

    def _grows_in_place(self, state: Value, new: Value) -> bool:
        """Have a state that only gains elements, as a cache of keys does, gain them in place.

        They lie past its size, which a run that fails leaves as it was.
        """
        g, varying = self._g, [n for n, size in enumerate(state.shape) if isinstance(size, Size)]
        others = (size for n, size in enumerate(new.shape) if [n] != varying)
        if g.grown.get(new) is not state or len(varying) != 1 or not is_fixed(others):
            return False
        if isinstance(length := new.shape[varying[0]], Size):
            g.sizes.caps[length] = bounds(state.shape[varying[0]])[1]
        if new in g.appended:
            rest, axis = g.appended[new]
            place = next(n for n, x in enumerate(g.operations) if new in x.outputs)
            origins, first = g.operations[place].origins, g.value((), "int32")
            count = Formula((), constant(cast(state.shape[axis], "int32"), "int32"))
            g.operations[place : place + 1] = [
                Compute(origins, first, count),
                Procedure(origins, (new,), (rest, first), Append(axis)),
            ]
        return True

    def _keep_size(self, label: str, own: Size, new: Extent) -> None:
        g, self._g.origin = self._g, Origin("the state's size", label)
        cure = f"reset the model, or widen that range with {option('dims')} or {option('shapes')}"
        g.require(
            apply("le", own.low, new) & apply("le", new, own.high), f"it would leave {own}: {cure}"
        )
        number = g.compute((), lambda: constant(cast(new, "int32"), "int32"))
        g.states.append(
            State(f"%{own.node.value.name}", own.node.value, number, np.array(own.low, "int32"))
        )

    def _named_sizes(self, dims: Mapping[str, Bounds]) -> dict[str, Bounds]:
        """Find the size of each named dimension. One input's shape speaks for the others too."""
        names = list(
            dict.fromkeys(n for x in self._declared.values() for n in x if isinstance(n, str) and n)
        )
        stated: dict[str, Bounds] = {}
        for typed, size in dims.items():
            if (name := find_name(typed, names, "named dimension")) in stated:
                raise UsageError(f"the dimension {name!r} is given twice: keep one")
            stated[name] = size
        implied: dict[str, set[Bounds]] = {}
        for name, shape in self._shapes.items():
            sizes = self._declared[name]
            fits = all(
                (isinstance(a, str) and stated.get(a, b) == b) or a == b
                for a, b in zip(sizes, shape, strict=False)
            )
            if len(shape) != len(sizes) or not fits:
                wanted = shape_range(
                    [stated.get(n, "?") if isinstance(n, str) else n for n in sizes]
                )
                raise UsageError(
                    f"the input {name!r} is {wanted}, and cannot be {shape_range(shape)}"
                )
            for own, size in zip(sizes, shape, strict=True):
                if own in names and sizes.count(own) == 1:
                    implied.setdefault(str(own), set()).add(size)
        known = {name: x.pop() for name, x in implied.items() if len(x) == 1} | stated
        sums = {name: _terms(name) for name in names if {*known} >= {*_terms(name)}}
        return {name: _total([known[x] for x in terms]) for name, terms in sums.items()} | known

    def _wanted(self, name: str) -> Sequence[Bounds | None]:
        sizes = (self._named.get(n) if isinstance(n, str) else n for n in self._declared[name])
        return self._shapes.get(name) or list(sizes)

    def _refuse_open(self) -> None:
        shapes = {n: self._wanted(n) for n in self._declared if n not in self._constants}
        if open_ := {name: shape for name, shape in shapes.items() if None in shape}:
            cure = option(
                "shapes", {n: tuple(1 if x is None else x for x in s) for n, s in open_.items()}
            )
            pairs = (pair for n in open_ for pair in zip(self._declared[n], open_[n], strict=True))
            names = list(dict.fromkeys(own for own, size in pairs if size is None))
            names = [x for x in names if "+" not in str(x) or not {*names} >= {*_terms(str(x))}]
            cure = (
                option("dims", dict.fromkeys(names, 1)) if all(names) and len(open_) > 1 else cure
            )
            ranges = "a range such as 1..256 may stand for any size"
            raise UsageError(f"an input has an open dimension: fix it, as in {cure!r}; {ranges}")

    def _extent(self, name: str, axis: int, size: Bounds | None) -> Extent:
        if not isinstance(size, tuple):
            return size
        own, is_state = str(self._declared[name][axis]), name in self.kept
        is_shared = self._named.get(own) == size and (
            name not in self._shapes or self._declared[name].count(own) == 1
        )
        key = own if is_shared else f"axis {axis} of {name}", size, is_state
        if key not in self._sizes:
            scalar = self._g.value((), "int32")
            self._sizes[key] = self._g.sizes.of(self._g.sizes.add(scalar, *size))
            self.dimensions |= {} if is_state else {scalar: Dimension(key[0], *size)}
        return self._sizes[key]


def _terms(name: str) -> list[str]:
    """Optimum names a mask's length "past_sequence_length + sequence_length"."""
    return [term.strip() for term in name.split("+")]


def _total(sizes: Sequence[Bounds]) -> Bounds:
    low, high = map(sum, zip(*(n if isinstance(n, tuple) else (n, n) for n in sizes), strict=True))
    return low if low == high else (low, high)


def _state_pairs(
    state: Mapping[str, str], outputs: Sequence[str], inputs: Sequence[str]
) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for source, target in state.items():
        if source.count("*") != target.count("*"):
            raise UsageError(f"{option('state')} needs as many * in {target!r} as in {source!r}")
        pattern = "(.*)".join(map(re.escape, source.strip().split("*")))
        names = outputs if "*" in source else [find_name(source, outputs, "output")]
        matches = [
            x
            for name in names
            if (x := re.fullmatch(pattern, name.strip(), re.IGNORECASE | re.DOTALL))
        ]
        if not matches:
            find_name(source, outputs, "output like")
        for match in matches:
            parts = zip(target.strip().split("*"), (*match.groups(), ""), strict=True)
            if (name := find_name("".join(map("".join, parts)), inputs, "input")) in pairs:
                raise UsageError(f"the input {name!r} is given twice as state: keep one")
            pairs[name] = find_name(match[0], outputs, "output")
    return pairs


def _fixed(name: str, data: Array, sizes: Sequence[Bounds | None], dtype: str) -> Array:
    """Convert a constant to an input's type, never rounding to an integer. A number fills it."""
    known = [n if isinstance(n, int) else None for n in sizes]
    if data.ndim == 0 and None not in known:
        data = np.full([n or 0 for n in known], data)
    if len(known) != data.ndim or any(
        a not in (None, b) for a, b in zip(known, data.shape, strict=True)
    ):
        wanted = shape_range(["?" if n is None else n for n in known])
        raise UsageError(f"the input {name!r} is {wanted}, and cannot be {shape_range(data.shape)}")
    with np.errstate(all="ignore"):
        converted = data.astype(dtype)
    if not dtype.startswith("float") and not np.array_equal(converted, data):
        raise UsageError(
            f"the input {name!r} is {dtype}, which cannot hold the value of {option('fix')}"
        )
    return converted
