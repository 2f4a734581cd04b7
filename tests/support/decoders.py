"""A small decoder with random weights, in each form that exporters write, and a loop to drive it."""

import numpy as np
import onnxruntime

from tests.support.onnx_text import write

VOCABULARY, HEADS, KEY_HEADS, WIDTH, LAYERS, CACHE = 83, 6, 2, 16, 2, 40
HIDDEN = HEADS * WIDTH
OPTIONS = {
    "dims": {"tokens": (1, 9), "past": (0, CACHE), "total": (1, CACHE + 9)},
    "state": {"present_*": "past_*"},
}


class Blocks:
    """Collects MatMulNBits nodes' weights."""

    def __init__(self, level=0):
        self.constants, self._level, self._rng = {}, level, np.random.default_rng(0)

    def stored(self, depth, columns, bits=4, block=32, zeros=None):
        name, blocks = f"b{len(self.constants)}", -(-depth // block)
        scales = self._rng.uniform(-4, 4, (columns, blocks)) / depth**0.5 / 2**bits * 2
        parts = {"q": self._bytes(columns, blocks, block * bits // 8), "s": scales.astype("f4")}
        if zeros == "uint8":
            parts["z"] = self._bytes(columns, -(-blocks * bits // 8))
        elif zeros:
            parts["z"] = self._rng.uniform(0, 2**bits, scales.shape).astype("f4")
        self.constants |= {name + key: x for key, x in parts.items()}
        return [name + key for key in parts]

    def _bytes(self, *shape):
        return self._rng.integers(0, 256, shape, "u1")

    def product(self, y, x, depth, columns, bits=4, block=32, zeros=None):
        terms = f"K={depth}, N={columns}, bits={bits}, block_size={block}"
        inputs = ", ".join([x, *self.stored(depth, columns, bits, block, zeros)])
        return (
            f"{y} = com.microsoft.MatMulNBits <{terms}, accuracy_level={self._level}> ({inputs})\n"
        )


def _grouped(n, options):
    inputs = f"q{n}, k{n}, v{n}, past_k{n}, past_v{n}, lasts, length, cos, sin"
    terms = f"num_heads={HEADS}, kv_num_heads={KEY_HEADS}, do_rotary=1{options}"
    results = f"mixed{n}, present_k{n}, present_v{n}"
    return f"{results} = com.microsoft.GroupQueryAttention <{terms}> ({inputs})\n"


def _standard(n, _):
    terms = f"q_num_heads={HEADS}, kv_num_heads={KEY_HEADS}"
    results = f"mixed{n}, present_k{n}, present_v{n}"
    return f"{results} = Attention <{terms}> (q{n}, k{n}, v{n}, causal, past_k{n}, past_v{n})\n"


def _plain(n, _):
    text = ""
    for x in "qkv":
        text += f"""{x}s{n} = Reshape({x}{n}, [1, -1, {HEADS if x == "q" else KEY_HEADS}, {WIDTH}])
        {x}t{n} = Transpose <perm=[0, 2, 1, 3]> ({x}s{n})\n"""
    for x in "kv":
        text += f"""present_{x}{n} = Concat <axis=2> (past_{x}{n}, {x}t{n})
        {x}u{n} = Unsqueeze(present_{x}{n}, [2])
        {x}e{n} = Expand({x}u{n}, [1, 1, {HEADS // KEY_HEADS}, 1, 1])
        {x}r{n} = Reshape({x}e{n}, [1, {HEADS}, -1, {WIDTH}])\n"""
    return f"""{text}kx{n} = Transpose <perm=[0, 1, 3, 2]> (kr{n})
    km{n} = Mul(kx{n}, 0.5)
    qm{n} = Mul(qt{n}, 0.5)
    raw{n} = MatMul(qm{n}, km{n})
    seen{n} = Add(raw{n}, causal)
    shares{n} = Softmax(seen{n})
    heads{n} = MatMul(shares{n}, vr{n})
    turned{n} = Transpose <perm=[0, 2, 1, 3]> (heads{n})
    mixed{n} = Reshape(turned{n}, [1, -1, {HIDDEN}])\n"""


LENGTHS = """ones = ReduceSum <keepdims=0> (mask, [1])
last = Sub(ones, 1)
lasts = Cast <to=6> (last)
sizes = Shape(mask)
total = Gather(sizes, 1)
length = Cast <to=6> (total)
"""
CAUSAL = """sizes = Shape(mask)
total = Gather(sizes, 1)
own = Shape(ids)
count = Gather(own, 1)
first = Sub(total, count)
places = Range(first, total, 1)
column = Unsqueeze(places, [1])
row = Range(0, total, 1)
sees = LessOrEqual(row, column)
causal = Where(sees, 0.0, -1000000000.0)
"""
FORMS = {"grouped": (LENGTHS, _grouped), "onnx": (CAUSAL, _standard), "plain": (CAUSAL, _plain)}


def decoder(path, form="grouped", level=0, options=""):
    (text, attention), blocks, narrow = FORMS[form], Blocks(level), KEY_HEADS * WIDTH
    table, scales = blocks.stored(HIDDEN, VOCABULARY)
    blocks.constants[table] = blocks.constants[table].reshape(VOCABULARY, -1)
    terms = "bits=4, block_size=32, gather_axis=0, quantize_axis=1"
    text += f"h0 = com.microsoft.GatherBlockQuantized <{terms}> ({table}, ids, {scales})\n"
    for n in range(LAYERS):
        text += f"normal{n} = LayerNormalization(h{n}, w{n}_{HIDDEN})\n"
        for x, columns in zip("qkv", (HIDDEN, narrow, narrow), strict=True):
            text += blocks.product(f"{x}{n}", f"normal{n}", HIDDEN, columns)
        text += attention(n, options) + blocks.product(f"out{n}", f"mixed{n}", HIDDEN, HIDDEN)
        text += f"h{n + 1} = Add(h{n}, out{n})\n"
    text += blocks.product("logits", f"h{LAYERS}", HIDDEN, VOCABULARY)
    angles = np.outer(np.arange(2 * CACHE), 100.0 ** -np.linspace(0, 1, WIDTH // 2)).astype("f4")
    constants = blocks.constants | {"cos": np.cos(angles), "sin": np.sin(angles)}
    caches = [f"{x}{n}" for n in range(LAYERS) for x in "kv"]
    inputs = feed([0], 0) | {f"past_{x}": np.zeros((1, KEY_HEADS, 0, WIDTH), "f4") for x in caches}
    declared = {"ids": [1, "tokens"], "mask": [1, "total"]}
    declared |= {f"past_{x}": [1, KEY_HEADS, "past", WIDTH] for x in caches}
    outputs = [f"present_{x}" for x in caches]
    write(path, text, 23, inputs, constants, declared=declared, outputs=outputs)
    return path


def feed(tokens, past):
    return {"ids": np.int64([tokens]), "mask": np.ones((1, past + len(tokens)), "int64")}


def conversation(*counts):
    """The inputs of runs with so many tokens each."""
    rng, ends = np.random.default_rng(0), np.cumsum([0, *counts])
    return [
        feed(rng.integers(0, VOCABULARY, n), past) for n, past in zip(counts, ends, strict=False)
    ]


def runtime_logits(session, feeds):
    """Yield them for each run, as a program's own loop gets them. `session` may be a path."""
    if not isinstance(session, onnxruntime.InferenceSession):
        session = onnxruntime.InferenceSession(session)
    names = [x.name for x in session.get_outputs()]
    empty = np.zeros((1, KEY_HEADS, 0, WIDTH), "f4")
    cache = {x.name: empty for x in session.get_inputs() if x.name.startswith("past")}
    for inputs in feeds:
        results = dict(zip(names, session.run(None, inputs | cache), strict=True))
        cache = {name: results[name.replace("past", "present")] for name in cache}
        yield results["logits"]
