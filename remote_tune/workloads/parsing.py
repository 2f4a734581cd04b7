"""Workloads from the words that users type, and from lists of them."""

import difflib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from remote_tune.errors import UsageError
from remote_tune.files import read_text
from remote_tune.workloads.attention import Attention
from remote_tune.workloads.base import ACTIVATIONS, DTYPES, HALF_SUMS, Shape, Workload
from remote_tune.workloads.blocks import BlockFormat, BlockMatmul
from remote_tune.workloads.cached_attention import CachedAttention
from remote_tune.workloads.conv2d import WEIGHT_LAYOUTS, Conv2d
from remote_tune.workloads.matmul import Matmul

MAX_LINE_LENGTH = 2000
MAX_WORKLOADS = 200

Reader = Callable[[str], Any]


def read_shape(text: str) -> Shape:
    sizes = re.split("[x\N{MULTIPLICATION SIGN},*]", "".join(text.lower().split()).strip("()[]"))
    if not all(re.fullmatch("[0-9]{1,12}", size) for size in sizes):
        raise UsageError("should be integers joined by x, such as 1x3x224x224")
    return tuple(map(int, sizes))


def _repeated(count: int, form: str) -> Reader:
    def read(text: str) -> Shape | int:
        sizes = read_shape(text)
        if count % len(sizes):
            raise UsageError(f"should be {form}")
        return sizes * (count // len(sizes)) if count > 1 else sizes[0]

    return read


def _choice(names: Collection[str], aliases: Mapping[str, Any] = {}) -> Reader:
    def read(text: str) -> Any:
        if text not in names and text not in aliases:
            raise UsageError(f"should be one of {', '.join(names)}")
        return aliases.get(text, text)

    return read


def _number(kind: Reader, form: str) -> Reader:
    def read(text: str) -> Any:
        try:
            return kind(text)
        except ValueError:
            raise UsageError(f"should be {form}") from None

    return read


_SHORT_TYPES = {f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)}
_NOTHING = {"none": "", "no": ""}
_FLAG = _choice(
    ("yes", "no"), {"yes": True, "true": True, "1": True, "no": False, "false": False, "0": False}
)
_TAIL: dict[str, Reader] = {
    "bias": _FLAG,
    "residual": _FLAG,
    "activation": _choice(ACTIVATIONS),
    "dtype": _choice(DTYPES, _SHORT_TYPES),
    "sum": _choice(HALF_SUMS, _SHORT_TYPES),
    "scale": _number(float, "a number such as 0.004"),
    "zero": _number(int, "an integer"),
    "symmetric": _FLAG,
    "reduce_range": _FLAG,
}
_BLOCKS: dict[str, Reader] = {
    "bits": _number(int, "4 or 8"),
    "block": _number(int, "an integer such as 32"),
    "zero_points": _choice(("yes", "no", "uint8", "float32"), {"yes": "uint8", **_NOTHING}),
    "scale_dtype": _choice(HALF_SUMS, _SHORT_TYPES),
    "activations": _choice(("float32", "int8"), _SHORT_TYPES),
}


def _matmul(**options: Any) -> Workload:
    if "bits" not in options:
        if given := [name for name in options if name in _BLOCKS]:
            raise UsageError(f"{given[0]} is for block-quantised weights: add bits=4 or bits=8")
        return Matmul(**options)
    if options.pop("transpose", ""):
        raise UsageError("with bits, b is packed: leave out transpose")
    options.pop("constant", None)
    own = {x: options.pop(x) for x in _BLOCKS if x in options and x != "activations"}
    return BlockMatmul(format=BlockFormat(**own), **options)


# Each operator's class, its options with the two required ones first, and an example.
OPERATORS: dict[str, tuple[Callable[..., Workload], dict[str, Reader], str]] = {
    "conv2d": (
        Conv2d,
        {
            "input": read_shape,
            "weight": read_shape,
            "stride": _repeated(2, "one number, or HxW"),
            "pad": _repeated(4, "one number, HxW, or TOPxLEFTxBOTTOMxRIGHT"),
            "dilation": _repeated(2, "one number, or HxW"),
            "groups": _repeated(1, "one number"),
            "layout": _choice(WEIGHT_LAYOUTS),
            **_TAIL,
        },
        "conv2d input=1x64x56x56 weight=64x64x3x3 pad=1",
    ),
    "matmul": (
        _matmul,
        {
            "a": read_shape,
            "b": read_shape,
            "transpose": _choice(("a", "b", "ab"), {"ba": "ab", "a,b": "ab", **_NOTHING}),
            "constant": _choice(("b",), _NOTHING),
            **_BLOCKS,
            **_TAIL,
        },
        "matmul a=512x512 b=512x512",
    ),
    "attention": (
        Attention,
        {"query": read_shape, "key": read_shape, "value": read_shape},
        "attention query=12x128x32 key=12x128x32",
    ),
    "cached_attention": (
        CachedAttention,
        {
            "query": read_shape,
            "key": read_shape,
            **dict.fromkeys(("cache", "window", "rotary"), _repeated(1, "one number")),
            "interleaved": _FLAG,
            **dict.fromkeys(("scale", "softcap"), _number(float, "a number")),
        },
        "cached_attention query=1x1x9x64 key=1x1x3x64 cache=1024",
    ),
}


def suggest(word: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(word, known, 1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"


def parse_operator(text: str) -> Workload:
    """Letter case and spaces do not matter."""
    if len(text) > MAX_LINE_LENGTH:
        raise UsageError(f"a workload may have at most {MAX_LINE_LENGTH} characters")
    head, *pairs = re.split(r"[\s,]+([a-z_]+)\s*=", text.strip().lower())
    name, *stray = head.split() or [""]
    if name not in OPERATORS:
        raise UsageError(
            f"unknown operator {name[:40]!r}: "
            f"use {', '.join(OPERATORS)}, a .txt list, a model or a kernel's .toml"
        )
    create, readers, example = OPERATORS[name]
    if stray:
        raise UsageError(f"{stray[0]!r} should be NAME=VALUE, as in `{example}`")
    options = {}
    for key, value in zip(pairs[::2], map(str.strip, pairs[1::2]), strict=True):
        if key not in readers:
            raise UsageError(f"{name} has no option {key!r}: {suggest(key, readers)}")
        if key in options:
            raise UsageError(f"{key} is given twice: keep one")
        try:
            options[key] = readers[key](value)
        except UsageError as error:
            raise UsageError(f"{key}={' '.join(value.split())} {error}") from None
    if missing := [key for key in list(readers)[:2] if key not in options]:
        raise UsageError(f"{name} needs {missing[0]}=, as in `{example}`")
    return create(**options)


def read_list(path: Path) -> list[Workload]:
    workloads = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if text := line.partition("#")[0].strip():
            try:
                workloads.append(parse_operator(text))
            except UsageError as error:
                raise UsageError(f"{path}, line {number}: {error}") from None
        if len(workloads) > MAX_WORKLOADS:
            raise UsageError(f"{path} lists more than {MAX_WORKLOADS} workloads: split it")
    if not workloads:
        raise UsageError(f"{path} lists no workload: add a line like `{OPERATORS['matmul'][2]}`")
    return workloads


def read_workloads(words: Sequence[str]) -> list[Workload]:
    """Read a command line: an operator and its options, or the name of a list."""
    text = " ".join(words).strip()
    path = Path(text)
    if path.suffix.lower() == ".txt":
        return read_list(path)
    if len(words) == 1 and "=" not in text and path.suffix:
        raise UsageError(
            f"cannot tune {text}: give a .txt list, an .onnx or .tflite model, "
            "or a .toml file that describes your OpenCL kernel"
        )
    return [parse_operator(text)]
