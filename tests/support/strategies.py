"""Random workloads, and NumPy answers written apart from the product's own."""

import itertools
import operator
import os

import numpy as np
from hypothesis import strategies as st

from remote_tune.schedules.candidates import Candidate, Candidates
from remote_tune.workloads.attention import Attention
from remote_tune.workloads.blocks import BITS, BLOCKS, BlockFormat, BlockMatmul
from remote_tune.workloads.cached_attention import CachedAttention
from remote_tune.workloads.conv2d import Conv2d
from remote_tune.workloads.matmul import Matmul

SCALE = int(os.environ.get("PROPERTY_SCALE", "1"))


def tails(dtypes):
    if list(dtypes) == ["int8"]:
        whole = {
            "scale": st.sampled_from([0.0, 0.004, 0.0003]),
            "zero": st.sampled_from([0, -128, 127, 9]),
            "symmetric": st.booleans(),
            "reduce_range": st.booleans(),
        }
        return st.builds(operator.or_, tails(["int8", "int8"]), st.fixed_dictionaries(whole))
    return st.fixed_dictionaries(
        {
            "bias": st.booleans(),
            "residual": st.booleans(),
            "activation": st.sampled_from(["none", "relu", "relu6"]),
            "dtype": st.sampled_from(dtypes),
        }
    )


@st.composite
def convolutions(draw, dtypes=("float32",), kind=None):
    def between(low, high, count):
        return tuple(draw(st.integers(low, high)) for _ in range(count))

    kind = kind or draw(st.sampled_from(["any", "depthwise", "pointwise", "winograd"]))
    layout = draw(st.sampled_from(["nchw", "nhwc", "hwcn"][: 3 if kind == "any" else 2]))
    kernel, stride, dilation = between(1, 5, 2), between(1, 3, 2), between(1, 2, 2)
    pad, groups, (ins, outs) = between(0, 3, 4), draw(st.integers(1, 3)), between(1, 26, 2)
    if kind == "depthwise":
        groups, ins, outs = draw(st.sampled_from([1, 3, 6, 8, 12, 16])), 1, 1
    elif kind == "pointwise":
        layout, kernel, pad = "nchw", (1, 1), (0, 0, 0, 0)
    elif kind == "interleaved":
        layout, groups = draw(st.sampled_from(["nchw", "hwcn"])), 1
    elif kind == "unfolded":
        layout, groups = "nchw", 1
    elif kind in ("winograd", "fused_winograd"):
        kernel, stride, dilation, groups = (3, 3), (1, 1), (1, 1), 1
        ins, outs = between(8, 26, 2)
    if kind == "fused_winograd":
        layout, ins, outs = "nhwc", ins // 8 * 8, outs // 8 * 8
    elif kind == "bordered":
        layout, ins = "nhwc", draw(st.sampled_from([8, 11, 16, 32, 64]))
    elif kind == "few_channels":
        layout, groups, ins, dilation = "nhwc", 1, ins % 4 + 1, (dilation[0], 1)
        kernel = kernel[0], kernel[1] + 1
    elif kind == "lines":
        layout, groups, ins, outs = "nhwc", draw(st.sampled_from([1, 3, 6, 8, 12, 16])), 1, 1
    least = 6 if "winograd" in kind else 1
    height, width = (
        draw(st.integers(max(least, (k - 1) * d + 1 - pad[i] - pad[i + 2]), 27))
        for i, (k, d) in enumerate(zip(kernel, dilation, strict=True))
    )
    sizes = {"n": draw(st.integers(1, 2)), "c": ins * groups, "h": height, "w": width}
    weight = (outs * groups, ins, *kernel) if layout == "nchw" else (*kernel, ins, outs * groups)
    shape = tuple(sizes[axis] for axis in layout)
    return Conv2d(shape, weight, stride, pad, dilation, groups, layout, **draw(tails(dtypes)))


@st.composite
def matmuls(draw, dtypes=("float32",), kind=None):
    rows, columns = (draw(st.integers(1, 50)) for _ in range(2))
    depth = draw(st.one_of(st.integers(1, 70), st.sampled_from([192, 288])))
    transpose = draw(st.sampled_from(["", "a", "b", "ab"]))
    if kind == "dot":
        columns, depth, transpose = columns % 16 + 1, depth + 1, "b"
    batches = [((), ()), ((3,), ()), ((), (2,)), ((2,), (2,)), ((2, 1), (3,)), ((2, 3), (2, 1))]
    a_batch, b_batch = draw(st.sampled_from(batches))
    a = (*a_batch, *((depth, rows) if "a" in transpose else (rows, depth)))
    b = (*b_batch, *((columns, depth) if "b" in transpose else (depth, columns)))
    vector = draw(st.sampled_from(["", "", "", "a", "b"])) if not transpose else ""
    a, b = (depth,) if vector == "a" else a, (depth,) if vector == "b" else b
    return Matmul(a, b, transpose, draw(st.sampled_from(["", "b"])), **draw(tails(dtypes)))


@st.composite
def attentions(draw):
    batch = draw(st.sampled_from([(), (3,), (2, 2)]))
    queries, keys, width, values = (draw(st.integers(1, 45)) for _ in range(4))
    return Attention((*batch, queries, width), (*batch, keys, width), (*batch, keys, values))


@st.composite
def block_matmuls(draw, most_rows, dtypes):
    it = BlockFormat(
        draw(st.sampled_from(BITS)),
        draw(st.sampled_from(BLOCKS)),
        draw(st.sampled_from(["", "uint8", "float32"])),
        draw(st.sampled_from([x for x in ("float32", "float16") if x in dtypes])),
    )
    rows, depth, columns = (draw(st.integers(1, n)) for n in (most_rows, 3 * it.block, 70))
    activations = draw(st.sampled_from(["int8", "float32"]))
    return BlockMatmul((rows, depth), (depth, columns), it, activations, **draw(tails(["float32"])))


@st.composite
def cached_attentions(draw):
    batch, heads, group = (draw(st.integers(1, n)) for n in (2, 2, 5))
    tokens, width = draw(st.sampled_from([1, 1, 2, 7])), draw(st.sampled_from([2, 6, 16, 24, 64]))
    return CachedAttention(
        (batch, tokens, heads * group, width),
        (batch, tokens, heads, width),
        tokens + draw(st.sampled_from([0, 3, 30, 150])),
        draw(st.sampled_from([0, 1, 5])),
        draw(st.sampled_from([0, width // 4 * 2, width])),
        draw(st.booleans()),
        softcap=draw(st.sampled_from([0.0, 3.0])),
    )


def for_template(name, dtypes=("float32",)):
    if name in ("blocks", "block_groups"):
        return block_matmuls(20 if name == "blocks" else 8, dtypes)
    if name in ("cached_rows", "cached_groups"):
        return cached_attentions()
    if name == "few_queries":
        return attentions().map(
            lambda x: Attention((*x.query[:-2], x.query[-2] % 16 + 1, x.query[-1]), x.key, x.key)
        )
    if name in ("attention", "staged", "group_attention"):
        return attentions()
    if name in ("integer", "integer_words"):
        return st.one_of(convolutions(["int8"]), matmuls(["int8"]))
    if name in ("integer_depthwise", "integer_taps"):
        return convolutions(["int8"], "depthwise").filter(lambda conv: conv.groups > 1)
    if name in ("matmul", "dot"):
        return matmuls(dtypes, name)
    if name.endswith("lines"):
        return convolutions(["int8"] if name == "integer_lines" else dtypes, "lines")
    if name in ("interleaved", "unfolded", "bordered"):
        return convolutions(dtypes, name).filter(lambda conv: any(conv.pad))
    kind = {"direct": "any"}.get(name, name.rstrip("24"))
    return convolutions([d for d in dtypes if kind != "winograd" or d != "float16"], kind)


def suits(name, kind):
    """Whether a template serves that kind of device: cpu, opencl, or gpu, which is OpenCL too."""
    kinds = dict.fromkeys(["attention", "integer", "integer_depthwise"], ("cpu",))
    kinds |= dict.fromkeys(["staged", "integer_words", "integer_taps"], ("opencl", "gpu"))
    kinds |= dict.fromkeys(["interleaved", "unfolded", "bordered", "few_channels"], ("gpu",))
    kinds |= dict.fromkeys(["fused_winograd", "group_attention"], ("gpu",))
    kinds |= dict.fromkeys(["depthwise_lines", "integer_lines"], ("gpu",))
    kinds |= {"block_groups": ("gpu",), "cached_groups": ("opencl", "gpu")}
    kinds |= dict.fromkeys(["cached_rows", "few_queries"], ("cpu",))
    return kind in kinds.get(name, [kind])


def draw_candidate(data, name, target, dtypes=None):
    workload = data.draw(for_template(name, dtypes or target.device.dtypes))
    template, space = next(x for x in Candidates(workload, target).spaces if x[0].name == name)
    rows = np.flatnonzero(np.broadcast_to(space.columns.get("group_split", 1) > 1, len(space)))
    if not len(rows) or data.draw(st.booleans()):  # few rows share their sums
        rows = np.arange(len(space))
    # Scattered, because Hypothesis favours small numbers, and the first rows are all alike.
    row = rows[data.draw(st.integers(1, 2**20)) * 1_000_003 % len(rows)]
    return Candidate(workload, target, template, space.config(row))


def plain_answer(workload, inputs):
    x = {name: values.astype(np.float64) for name, values in inputs.items()}
    if isinstance(workload, Attention):
        weights = np.exp(
            np.einsum("...qd,...kd->...qk", x["query"], x["key"]) / x["key"].shape[-1] ** 0.5
        )
        return np.einsum("...qk,...kd->...qd", weights / weights.sum(-1)[..., None], x["value"])
    if isinstance(workload, CachedAttention):
        return _plain_cached_attention(workload, x)
    x["a" if "a" in x else "input"] -= workload.zero
    if isinstance(workload, BlockMatmul):
        out = block_product(workload, inputs) + x.get("bias", 0)
    elif isinstance(workload, Matmul):
        a, b = (x[n].swapaxes(-1, -2) if n in workload.transpose else x[n] for n in "ab")
        product = a @ b
        out = (product + x.get("bias", np.zeros(1))).reshape(np.shape(product))
    else:
        out = _plain_convolution(workload, x)
    if workload.scale:
        out = np.clip(np.round(np.float32(out) * np.float32(workload.scale)), -128, 127)
    out = out + x.get("residual", 0)
    out = np.clip(out, -128, 127) if workload.scale else out
    limits = {"none": (-np.inf, np.inf), "relu": (0, np.inf), "relu6": (0, 6)}
    return np.clip(out, *limits[workload.activation])


def block_product(workload, inputs):
    it, (depth, columns) = workload.format, workload.b
    own = {n: x.swapaxes(1, 2).reshape(-1, x.shape[1]) for n, x in inputs.items() if x.ndim == 3}
    weights = np.ascontiguousarray(own["b"]).view("u1")
    if it.bits == 4:
        weights = np.dstack([weights % 16, weights // 16]).reshape(len(weights), -1)
    total = np.zeros((len(inputs["a"]), len(weights)))
    for n, start in enumerate(range(0, depth, it.block)):
        a = inputs["a"][:, start : start + it.block]
        if workload.activations == "int8":
            peak = np.abs(a).max(1, keepdims=True)
            a = np.rint(a * (np.float32(127) / peak)) * np.float64(peak) / 127
        zero = own["zeros"][:, n] if it.zero_points else 2 ** (it.bits - 1)
        block = np.float64(weights[:, start : start + a.shape[1]]).T - zero
        total += a @ (block * own["scales"][:, n])
    return total[:, :columns]


def _plain_cached_attention(it, x):
    def turned(heads, place):
        if not (half := it.rotary // 2):
            return heads
        order = np.arange(2 * half).reshape(-1, 2).T if it.interleaved else np.arange(2 * half)
        a, b = order.reshape(2, -1)
        z = (heads[..., a] + 1j * heads[..., b]) * (x["cos"][place] + 1j * x["sin"][place])
        heads[..., a], heads[..., b] = z.real, z.imag
        return heads

    keys, values, out = x["key_cache"], x["value_cache"], np.zeros(it.query)
    for token in range(it.query[1]):
        place = int(x["position"]) + token
        keys[:, :, place], values[:, :, place] = (
            turned(x["key"][:, token], place),
            x["value"][:, token],
        )
        seen = slice(max(place + 1 - it.window, 0) if it.window else 0, place + 1)
        k, v = (y[:, :, seen].repeat(it.query[2] // it.key[2], 1) for y in (keys, values))
        scores = np.einsum("bhd,bhkd->bhk", turned(x["query"][:, token], place), k)
        scores /= it.query[3] ** 0.5
        weights = np.exp(np.tanh(scores / it.softcap) * it.softcap if it.softcap else scores)
        out[:, token] = np.einsum("bhk,bhkd->bhd", weights / weights.sum(-1)[..., None], v)
    return out


def _plain_convolution(conv, x):
    top, left, bottom, right = conv.pad
    image = np.einsum(f"{conv.layout}->nchw", x["input"])
    image = np.pad(image, [(0, 0), (0, 0), (top, bottom), (left, right)])
    weight = x["weight"] if conv.layout == "nchw" else np.einsum("hwio->oihw", x["weight"])
    outs, ins, *kernel = weight.shape
    lines, places = (
        np.arange(0, size - (k - 1) * d, s)
        for size, k, d, s in zip(image.shape[2:], kernel, conv.dilation, conv.stride, strict=True)
    )
    out = np.zeros((len(image), outs, len(lines), len(places)))
    for o, dy, dx in itertools.product(range(outs), *map(range, kernel)):
        first = o // (outs // conv.groups) * ins
        taps = image[:, first : first + ins][:, :, lines + dy * conv.dilation[0]]
        out[:, o] += np.einsum(
            "nchw,c->nhw", taps[..., places + dx * conv.dilation[1]], weight[o, :, dy, dx]
        )
    out += x.get("bias", np.zeros(1)).reshape(-1, 1, 1)
    return np.einsum(f"nchw->{conv.layout}", out)


def run_candidate(session, candidate, inputs=None, **options):
    """Run it on a board and hold its output against the plain answer."""
    workload = candidate.workload
    inputs = inputs or workload.sample_inputs()
    done = session.execute(candidate.build(), inputs, samples=1, **options)
    assert done.outcome == "ok", f"{workload} {candidate.config}: {done.message}"
    tolerance = {"float16": 2e-3, "float32": 2e-4, "float64": 1e-11, "int8": 0}[workload.dtype]
    np.testing.assert_allclose(
        done.outputs["output"],
        plain_answer(workload, inputs),
        tolerance,
        tolerance * 4,
        err_msg=f"{workload} {candidate.template.name} {candidate.config}",
    )
    return done
