"""A kernel as OpenCL C.

A Mali widens each index to a 64-bit address, at several instructions an access. So an access goes
through a pointer that is set up outside its loop and stepped by it, plus a constant.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from remote_tune.compiler import statements
from remote_tune.compiler.opencl.expressions import (
    ATOM,
    CHOICE,
    UNARY,
    Text,
    sum_text,
    text_of,
    type_name,
)
from remote_tune.compiler.statements import (
    Assign,
    Declare,
    For,
    Function,
    If,
    Let,
    Statement,
    Store,
)
from remote_tune.compiler.tensor import Tensor
from remote_tune.devices.device import Device
from remote_tune.expressions import rewriting
from remote_tune.expressions.functions import is_float
from remote_tune.expressions.nodes import INDEX, Expr, Node, constant, linear, multiple_of, terms_of

ENTRY = "remote_tune_entry"
EXTENSIONS = {"half": "cl_khr_fp16", "double": "cl_khr_fp64"}


@dataclass
class Scope:
    index: Node | None = None  # of the loop whose body it is
    lines: list[str] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)  # at the end of each turn
    names: dict[object, str] = field(default_factory=dict)


def source_text(function: Function, device: Device) -> str:
    """It runs in work-groups of any size, and a launch may round its size up."""
    return _Printer(function, "float16" in device.dtypes).source()


def listing(function: Function, name: str) -> str:
    """A CPU's kernel in the same notation, only to be read."""
    return _Printer(function, True).source().replace(f"__kernel void {ENTRY}", f"void {name}")


class _Printer:
    def __init__(self, function: Function, has_half: bool) -> None:
        self._function, self._has_half, self._written = function, has_half, function.written
        self._scopes = [Scope()]
        self._counts: Counter[str] = Counter()
        self._tensors = {t.name: t for t in (*function.parameters, *function.private)}
        self._hints = {name: self._name(t.hint, bare=True) for name, t in self._tensors.items()}
        self._registers: dict[str, str] = {}
        body = statements.flattened(function.body)
        roots = [x for s in body if not isinstance(s, Let) for x in statements.expressions(s)]
        lets = (s.node for s in statements.flattened(function.body) if isinstance(s, Let))
        self._uses = Counter(root for root in roots if isinstance(root, Node))
        for node in rewriting.walk(*roots, *lets):
            is_repeated = node.op in ("min", "max") and is_float(node.dtype)
            self._uses.update(node.args * (2 if is_repeated else 1))

    def source(self) -> str:
        function, beyond = self._function, []
        for axis, (index, extent) in enumerate(function.work_items):
            name = self._scopes[0].names[index] = "xyz"[axis]
            self._line(f"const int {name} = get_global_id({axis});")
            beyond.append(f"{name} >= {extent}")
        if beyond:
            self._line(f"if ({' || '.join(beyond)}) return;")
        for tensor in function.private:
            self._line(f"{self._element(tensor)} {self._hints[tensor.name]}[{tensor.size}];")
        self._block(function.body)
        parameters = ",".join(
            f"\n    {self._pointer_type(t)}restrict {self._hints[t.name]}"
            for t in function.parameters
        )
        lines = (f"  {line}" for line in self._scopes[0].lines)
        text = "\n".join([f"__kernel void {ENTRY}({parameters}) {{", *lines, "}", ""])
        needed = [x for name, x in EXTENSIONS.items() if re.search(rf"\b{name}\d*\b", text)]
        needed = [x for x in needed if self._has_half or x != EXTENSIONS["half"]]
        return "".join(f"#pragma OPENCL EXTENSION {x} : enable\n" for x in needed) + text

    def _name(self, stem: str, bare: bool = False) -> str:
        self._counts[stem] += 1
        return stem if bare and self._counts[stem] == 1 else f"{stem}_{self._counts[stem]}"

    def _line(self, text: str) -> None:
        self._scopes[-1].lines.append(text)

    def _element(self, tensor: Tensor, lanes: int = 1) -> str:
        return type_name(tensor.dtype.replace("bool", "uint8"), lanes)

    def _pointer_type(self, tensor: Tensor, element: str = "") -> str:
        space = "__private" if tensor in self._function.private else "__global"
        access = "const " * (tensor.name not in self._written)
        return f"{space} {access}{element or self._element(tensor)} *"

    # Statements

    def _block(self, body: Sequence[Statement]) -> None:
        for statement in body:
            match statement:
                case Let(node) if self._uses[node]:
                    self._named(node)
                case Declare(name, dtype, lanes):
                    self._registers[name] = self._name("sum" if dtype != INDEX else "count")
                    self._line(f"{type_name(dtype, lanes)} {self._registers[name]};")
                case Assign(name, value):
                    self._assign(name, value)
                case Store():
                    self._store(statement)
                case For(index, extent, inside):
                    end, name = self._operand(extent, 11), self._name("i")
                    scope = self._inside(inside, Scope(index, names={index: name}))
                    self._line(f"for (int {name} = 0; {name} < {end}; {name}++) {{")
                    self._scopes[-1].lines += [*scope, "}"]
                case If(condition, chosen, otherwise):
                    test = self._operand(condition)
                    first, second = (self._inside(x, Scope()) for x in (chosen, otherwise))
                    rest = ["} else {", *second] if second else []
                    self._scopes[-1].lines += [f"if ({test}) {{", *first, *rest, "}"]

    def _inside(self, body: Sequence[Statement], scope: Scope) -> list[str]:
        self._scopes.append(scope)
        self._block(body)
        self._scopes.pop()
        return [f"  {line}" for line in (*scope.lines, *scope.steps)]

    def _assign(self, register: str, value: Node) -> None:
        own = [x for x in value.args if x.op == "register" and x.value.name == register]
        if value.op == "add" and len(own) == 1 and self._found(value) is None:
            (other,) = (x for x in value.args if x is not own[0])
            self._line(f"{self._registers[register]} += {self._operand(other)};")
        else:
            self._line(f"{self._registers[register]} = {self._operand(value)};")

    def _store(self, store: Store) -> None:
        tensor, value = self._tensors[store.name], store.value
        value = value.astype("uint8") if value.dtype == "bool" else value
        lanes = value.lanes
        if value.dtype == "float16" and not self._has_half:
            wide = self._operand(value.args[0] if value.op == "cast" else value)
            count = lanes if lanes > 1 else ""
            self._line(f"vstore_half{count}_rte({wide}, 0, {self._address(tensor, store.index)});")
            return
        text = self._operand(value)
        if multiple_of(store.index) % lanes == 0:
            self._line(f"{self._place(tensor, store.index, lanes)} = {text};")
        elif value.dtype == "float16":  # PoCL 3.1 has half arithmetic on Arm, and no vstoreN for it
            address = (
                f"({self._pointer_type(tensor, 'ushort')})({self._address(tensor, store.index)})"
            )
            self._line(f"vstore{lanes}(as_ushort{lanes}({text}), 0, {address});")
        else:
            self._line(f"vstore{lanes}({text}, 0, {self._address(tensor, store.index)});")

    # Values

    def _found(self, key: object) -> str | None:
        return next((s.names[key] for s in reversed(self._scopes) if key in s.names), None)

    def _depth(self, node: Node) -> int:
        """Of the outermost scope in which an index can be worked out."""
        for depth, scope in enumerate(self._scopes):
            if node in scope.names:
                return depth
        if node.dtype != INDEX or node.op in ("register", "cast", "select"):
            return 0 if node.op == "const" else len(self._scopes) - 1
        return max(map(self._depth, node.args), default=0)

    def _named(self, node: Node) -> str:
        if (name := self._found(node)) is None:
            text, scope = self._text(node)[0], self._scopes[self._depth(node)]
            loaded = node.args[0] if node.op == "cast" else node
            stem = self._tensors[loaded.value.name].hint if loaded.op == "load" else "v"
            name = scope.names[node] = self._name("n" if node.dtype == INDEX else stem)
            scope.lines.append(f"const {type_name(node.dtype, node.lanes)} {name} = {text};")
        return name

    def _operand(self, x: Expr, level: int = CHOICE) -> str:
        node = constant(x, INDEX)
        is_cheap = node.op in ("const", "sum", "register", "splat") or (
            node.op == "shuffle" and len(node.args) == 1
        )
        if self._found(node) or (not is_cheap and (self._uses[node] > 1 or node.dtype == INDEX)):
            return self._named(node)
        text, own = self._text(node)
        return text if own >= level else f"({text})"

    def _text(self, node: Node) -> Text:
        if node.op == "register":
            return self._registers[node.value.name], ATOM
        source = node.args[0] if node.op == "cast" else node
        if source.op == "load" and source.dtype == "float16" and not self._has_half:
            address = self._address(self._tensors[source.value.name], source.args[0])
            return f"vload_half{node.lanes if node.lanes > 1 else ''}(0, {address})", ATOM
        return self._load(node) if node.op == "load" else text_of(node, self._operand)

    def _load(self, node: Node) -> Text:
        tensor, index, lanes = self._tensors[node.value.name], node.args[0], node.lanes
        if (
            multiple_of(index) % lanes == 0
        ):  # Mesa makes fewer instructions of a cast than of vloadN
            text = self._place(tensor, index, lanes)
        elif node.dtype == "float16":
            address = f"({self._pointer_type(tensor, 'ushort')})({self._address(tensor, index)})"
            text = f"as_half{lanes}(vload{lanes}(0, {address}))"
        else:
            text = f"vload{lanes}(0, {self._address(tensor, index)})"
        if node.dtype == "bool":
            return (f"convert_int{lanes}({text}) != 0" if lanes > 1 else f"{text} != 0"), 9
        return text, UNARY

    # Addresses

    def _place(self, tensor: Tensor, index: Expr, lanes: int) -> str:
        terms, offset = terms_of(index)
        if lanes == 1:
            return f"{self._pointer(tensor, terms)}[{offset}]"
        address = self._address(tensor, index)
        kind = self._pointer_type(tensor, self._element(tensor, lanes))
        return f"*({kind}){f'({address})' if offset else address}"

    def _address(self, tensor: Tensor, index: Expr) -> str:
        terms, offset = terms_of(index)
        pointer = self._pointer(tensor, terms)
        return f"{pointer} {'-' if offset < 0 else '+'} {abs(offset)}" if offset else pointer

    def _pointer(self, tensor: Tensor, terms: dict[Node, int]) -> str:
        key = (tensor.name, linear(terms))
        if not terms or self._found(key):
            return self._found(key) or self._hints[tensor.name]
        for atom in terms:
            self._operand(atom)
        depths = {atom: self._depth(atom) for atom in terms}
        depth = max(depths.values())
        scope = self._scopes[depth]
        inner = {atom: factor for atom, factor in terms.items() if depths[atom] == depth}
        outer = self._pointer(tensor, {a: f for a, f in terms.items() if a not in inner})
        name = scope.names[key] = self._name(f"{tensor.hint}_at")
        declared = f"{self._pointer_type(tensor)}{name} = {outer}"
        if list(inner) == [scope.index]:
            self._scopes[depth - 1].lines.append(f"{declared};")
            scope.steps.append(f"{name} += {next(iter(inner.values()))};")
        else:
            text, _ = sum_text(inner, 0, self._operand)
            scope.lines.append(
                f"{declared} + {f'({text})' if len(inner) > 1 or text[0] == '0' else text};"
            )
        return name
