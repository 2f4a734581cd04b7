"""A whole model as one Program, for a known device."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from remote_tune.compiler.builder import ProgramBuilder
from remote_tune.expressions import rewriting
from remote_tune.expressions.arrays import Array
from remote_tune.expressions.formulas import Formula, read
from remote_tune.expressions.nodes import Expr, cast, constant, select
from remote_tune.graph.layers import Layer, TunedLayer
from remote_tune.graph.model import Model
from remote_tune.graph.operations import Compute
from remote_tune.lowering import bands, planes, scalars
from remote_tune.lowering.branches import guards
from remote_tune.lowering.chains import find_chains
from remote_tune.lowering.fast_functions import with_fast_functions
from remote_tune.lowering.fit import check_bounds_fit
from remote_tune.lowering.narrowing import narrowed_if_exact, streamed_weights, weights_of
from remote_tune.lowering.options import (
    DENSE_LAYOUT,
    LOOP_KNOBS,
    GraphOption,
    GraphOptions,
    layer_key,
)
from remote_tune.lowering.placement import Placement
from remote_tune.lowering.prologues import prologues
from remote_tune.program.memory import share_buffers
from remote_tune.program.program import Program
from remote_tune.schedules import loops, procedures, staging
from remote_tune.schedules.candidates import Candidate, Candidates, limits_for
from remote_tune.schedules.limits import Limits, Target
from remote_tune.schedules.template import Tensors
from remote_tune.workloads.base import Workload
from remote_tune.workloads.matmul import Matmul

Choose = Callable[[Workload], tuple[Candidate, bool]]  # and whether it came from a record
EPILOGUE_WORDS = {"erf": 8, "exact_div": 8}  # the registers that each takes from a Mali's tile


@dataclass(frozen=True)
class Compiled:
    program: Program  # each launch is labelled with its layer's number
    objects: tuple[bytes, ...]  # for a CPU, before linking
    constants: dict[str, Array]  # the contents of the Program's constant buffers
    layers: tuple[Layer, ...]  # those that have launches
    schedules: tuple[str, ...]  # for each layer: tuned, default or generic
    notes: tuple[str, ...] = ()  # on the records that chose them

    @property
    def operations(self) -> int:
        """A rough count, for a time limit."""
        flops = sum(x.workload.flops for x in self.layers if isinstance(x, TunedLayer))
        return max(flops, sum(launch.operations for launch in self.program.launches))


def compile_model(
    model: Model, target: Target, choose: Choose, options: GraphOptions = frozenset()
) -> Compiled:
    """Compile one entry point."""
    lowering = _Lowering(model, target, choose, options)
    builder, limits, places = lowering.builder, lowering.limits, lowering.places
    layers, schedules = lowering.layers, lowering.emit_all()
    builder.label = str(max(len(layers) - 1, 0))
    for state, update in model.ends.updates():
        target_ = places[state].named("state").counted(places.counts(update.output))
        if target_.size:
            loops.emit(builder, limits, "update", places.formula(update.formula), target_)
    errors = tuple(model.imported.graph.assertions)
    program = replace(share_buffers(builder.program()), errors=errors, dimensions=model.dimensions)
    check_bounds_fit(model, program.buffers, target)
    return Compiled(program, builder.objects, builder.contents(), tuple(layers), tuple(schedules))


class _Lowering:
    def __init__(self, model: Model, target: Target, choose: Choose, options: GraphOptions) -> None:
        self._model, self._target, self._options = model, target, options
        chosen = {workload: choose(workload) for workload in dict.fromkeys(model.workloads)}
        self.builder = ProgramBuilder(target.device, target.threads)
        self.limits = Limits.of(target, "float32")
        self.places = Placement(self.builder, model, DENSE_LAYOUT in options)
        self.layers = [layer for layer in model.layers if self.places.has_work(layer)]
        tunable = (x for x in self.layers if isinstance(x, TunedLayer))
        self._streamed = streamed_weights(model, target)
        self._prologues = prologues(model) if target.backend.is_gpu else {}
        self._choices = {x: _exact_if_needed(x, *chosen[x.workload]) for x in tunable}
        self._varying = scalars.varying_numbers(self.layers) if target.backend.sends_source else {}
        inside = set(self._prologues.values())
        self.layers = [layer for layer in self.layers if layer not in inside]

    def emit_all(self) -> list[str]:
        """Returns the kind of each layer's schedule."""
        keys = {key for option, key in self._options if option is GraphOption.BANDS}
        found = find_chains(self._model, self.places, self._target.threads) if keys else ()
        chains = {layer: x for x in found if x.key in keys for layer in x.layers}
        labels = {layer: str(number) for number, layer in enumerate(self.layers)}
        flags = guards(self._model.layers, self._model.ends.results, self.places.flags)
        for layer, label in labels.items():
            is_guarded = layer in flags and layer not in chains
            self.builder.guard = self.places.is_set(flags[layer]) if is_guarded else True
            self.builder.label, self.builder.threads = label, self._target.threads
            if (chain := chains.get(layer)) is None:
                self._emit(layer)
            elif layer is chain.layers[0]:
                stages = [self._stage(x, labels[x]) for x in chain.layers]
                bands.emit(self.builder, self.limits, chain, stages)
        self.builder.guard = True
        kinds: dict[Layer, str] = {
            x: "tuned" if is_tuned else "default" for x, (_, is_tuned) in self._choices.items()
        }
        return [kinds.get(x, "generic") for x in self.layers]

    def _emit(self, layer: Layer) -> None:
        builder, places, key = self.builder, self.places, layer_key(layer)
        taken = {option for option in GraphOption if (option, key) in self._options}
        builder.threads = 1 if GraphOption.ONE_THREAD in taken else builder.threads
        if isinstance(layer, TunedLayer):
            (candidate, is_tuned), tensors = self._choices[layer], self._tensors(layer)
            for name in layer.updates:
                _start_update(builder, self.limits, places, layer, name)
            may_spill = self.limits.mali and not is_tuned and tensors["output"].dtype != "float16"
            if may_spill and (words := _epilogue_words(layer)):
                table = Candidates(layer.workload, self._target, candidate.packing)
                candidate = table.default_leaving(words)
            own = limits_for(layer.workload, self._target)
            if GraphOption.CHANNELS_FIRST in taken and planes.may_gain(layer, self._target):
                planes.emit(builder, self._target, layer, tensors)
            elif GraphOption.SEPARATE_PRODUCTS in taken and layer.joined_columns:
                _emit_apart(builder, own, candidate, layer.joined_columns, tensors)
            else:
                candidate.template.emit(builder, layer.workload, own, candidate.config, tensors)
        elif isinstance(layer, Compute):
            output, done = places[layer.output].named("output"), places.written.get(layer, ())
            knobs = next((x for option, x in LOOP_KNOBS.items() if option in taken), loops.Knobs())
            formula = self._formula(layer)
            loops.emit(builder, self.limits, "formula", formula, output, written=done, knobs=knobs)
        else:
            inputs, outputs = ([places[x] for x in xs] for xs in (layer.inputs, layer.outputs))
            procedures.emit(builder, self.limits, layer.algorithm, inputs, outputs)

    def _tensors(self, layer: TunedLayer) -> Tensors:
        own = limits_for(layer.workload, self._target)
        tensors = _operands(self.builder, own, self.places, layer)
        if tensors.formula:
            tensors.formula = self._finished(layer, tensors.formula)
        if (weights := weights_of(layer)) and weights.name in self._streamed:
            tensors["b"] = narrowed_if_exact(self.builder, tensors["b"])
        if norm := self._prologues.get(layer):
            tensors.prologue = self._formula(norm)
        return tensors

    def _formula(self, layer: Compute) -> Formula:
        real = self.places.real_type(layer)
        return self._finished(layer, self.places.formula(layer.formula, real))

    def _finished(self, layer: Layer, formula: Formula) -> Formula:
        if self.limits.mali:
            formula = with_fast_functions(formula, self.places[layer.outputs[0]].dtype)
        return scalars.reading(self.builder, formula, self._varying.get(layer, ()))

    def _stage(self, layer: Layer, label: str) -> bands.Stage:
        if isinstance(layer, Compute):
            output = self.places[layer.output].named("output")
            return bands.Stage(label, Tensors({"output": output}, self._formula(layer)))
        assert isinstance(layer, TunedLayer)
        whole, is_tuned = self._choices[layer]

        def schedule(part: Workload) -> Candidate:
            table = Candidates(part, self._target)
            row = table.nearest(whole.template.name, whole.config) if is_tuned else None
            if row is None and layer.has_integer_weights:
                return table.exact_default
            return table[table.default if row is None else row]

        return bands.Stage(label, self._tensors(layer), schedule)


def _exact_if_needed(
    layer: TunedLayer, candidate: Candidate, is_tuned: bool
) -> tuple[Candidate, bool]:
    if not candidate.template.is_exact and layer.has_integer_weights:
        return Candidates(layer.workload, candidate.target).exact_default, False
    return candidate, is_tuned


def _epilogue_words(layer: TunedLayer) -> int:
    ops = {x.op for x in rewriting.walk(layer.formula.body)} if layer.formula else set()
    return sum(EPILOGUE_WORDS.get(op, 0) for op in ops)


def _start_update(
    builder: ProgramBuilder, limits: Limits, places: Placement, layer: TunedLayer, name: str
) -> None:
    """Copy a cache that is not state to where the layer will add to it."""
    target, position = places[layer.updates[name]], places[layer.operands["position"]]
    past = places[layer.operands[name]] if name in layer.operands else None
    if past and past.name == target.name:
        return

    def element(*i: Expr) -> Expr:
        zero = constant(0, target.dtype)
        is_old = read(position, ()) > constant(cast(i[2], "int32"), "int32")
        return select(is_old, read(past, i), zero) if past else zero

    loops.emit(builder, limits, "cache", Formula.of(target.shape, element), target)


def _emit_apart(
    builder: ProgramBuilder,
    limits: Limits,
    whole: Candidate,
    widths: Sequence[int],
    tensors: Tensors,
) -> None:
    """Emit a joined product as the products that it was, each with the likest schedule."""
    product, output = whole.workload, tensors["output"]
    assert isinstance(product, Matmul)
    for start, width in zip(itertools.accumulate([0, *widths]), widths, strict=False):
        own = dict(tensors)
        for name in own.keys() & {"b", "bias"}:
            axis = 0 if name == "b" and name in product.transpose else -1
            part = builder.values(tensors[name]).take(range(start, start + width), axis)
            own[name] = builder.constant(name, part)
        columns = output.viewed((*output.shape[:-1], width), output.strides, start)
        own["output"] = columns.counted((*output.extents[:-1], width))
        table = Candidates(replace(product, b=own["b"].shape), whole.target)
        row = table.nearest(whole.template.name, whole.config)
        chosen = table[table.default if row is None else row]
        chosen.template.emit(builder, chosen.workload, limits, chosen.config, Tensors(own))


def _operands(
    builder: ProgramBuilder, limits: Limits, places: Placement, layer: TunedLayer
) -> Tensors:
    """A matrix product sums up to its bound, so both operands must be 0 past the sum's count."""
    tensors = places.operands(layer, limits.dtype)
    if isinstance(layer.workload, Matmul):
        for name, axes in (("a", (-1, -2)), ("b", (-2, -1))):
            axis = axes[name in layer.workload.transpose]
            tensors[name] = staging.zeroed_copy(builder, limits, tensors[name], axis)
    return tensors
