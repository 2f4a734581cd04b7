"""A compiled model is kept on disk, under a hash of all that determines it."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import pickle
from pathlib import Path

from remote_tune import spilling
from remote_tune.cache import cached
from remote_tune.graph.model import Model
from remote_tune.lowering.compiling import Choose, Compiled, compile_model
from remote_tune.lowering.options import GraphOptions
from remote_tune.schedules.limits import Target

PACKAGE = Path(__file__).parents[1]
TOOLS = ("ai-edge-litert", "apache-tvm", "numpy", "onnx", "ziglang")


def compile_cached(
    model: Model, target: Target, choose: Choose, options: GraphOptions = frozenset()
) -> Compiled:
    is_large = model.weight_bytes >= spilling.LARGE_BYTES
    if is_large or (ingredients := _ingredients(model, target, choose)) is None:
        return compile_model(model, target, choose, options)

    def make() -> bytes:
        compiled = compile_model(model, target, choose, options)
        places = [model.layers.index(layer) for layer in compiled.layers]
        return pickle.dumps((dataclasses.replace(compiled, layers=()), places), protocol=5)

    ingredients += repr(sorted(options)).encode()
    compiled, places = pickle.loads(cached("model", ingredients, make))
    return dataclasses.replace(compiled, layers=tuple(model.layers[n] for n in places))


def _ingredients(model: Model, target: Target, choose: Choose) -> bytes | None:
    """The cache's key. None if a pass or a template is not ours: its edits would go unseen."""
    chosen = list(map(choose, model.workloads))
    parts = [*model.passes, *(type(candidate.template) for candidate, _ in chosen)]
    if not all(getattr(x, "__module__", "").startswith("remote_tune.") for x in parts):
        return None
    terms = {field.name: getattr(model, field.name) for field in dataclasses.fields(model)}
    del terms["path"], terms["imported"], terms["whole"]
    choices = [(x.template.name, x.config, is_tuned) for x, is_tuned in chosen]
    facts = _code(), model.imported.digest, model.tensors, target, model.workloads, choices
    terms["errors"] = model.imported.graph.assertions  # they spell options as this caller does
    return repr(facts).encode() + pickle.dumps(terms)


@functools.cache
def _code() -> str:
    """Hash our source: neither the release's number nor a file's date tells of every edit."""
    digest = hashlib.sha256(repr([importlib.metadata.version(name) for name in TOOLS]).encode())
    for file in sorted(x for x in PACKAGE.rglob("*") if x.suffix in (".py", ".c", ".h")):
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()
