"""One runtime's loop over a language model, in a process that loads nothing else.

python -P benchmarks/decoding/sides.py LIBRARY_OR_MODEL THREADS

Each line that it reads is a context's length. It then times a prompt that ends there, and some
tokens after it, and prints those seconds and its peak memory. Every side keeps its cache in
place, and computes only the last token's logits.
"""

import json
import os
import pickle
import re
import runpy
import sys
import time
from pathlib import Path

import numpy as np

PROMPT, DECODED, CACHE = 128, 32, 1152
TOKENS = np.random.default_rng(0).integers(100, 20000, CACHE)


def opened(library):
    return runpy.run_path(str(Path(library).with_name("model_numpy.py")))["Model"]()


def session(path, threads):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # an emulated one inherits no variables
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def inputs(tokens, past):
    return {
        "input_ids": np.int64([tokens]),
        "attention_mask": np.ones((1, past + len(tokens)), "i8"),
    }


def ours(path, threads):
    model = opened(path)

    def feed(tokens, past):
        if not past:
            model.reset()
        return model.run(inputs(tokens, past))["logits"][0, -1]

    return feed


def onnx_runtime(path, threads):
    from onnxruntime import OrtValue

    binding, caches = (own := session(path, threads)).io_binding(), []
    binding.bind_output("logits")
    for x in (x for x in own.get_inputs() if x.name.startswith("past_key_values")):
        config = json.loads(Path(path).with_name("genai_config.json").read_text())
        shape = 1, x.shape[1], CACHE, config["model"]["decoder"]["head_size"]
        caches.append(OrtValue.ortvalue_from_numpy(np.zeros(shape, "f4")))
        binding.bind_ortvalue_input(x.name, caches[-1])
        binding.bind_ortvalue_output(x.name.replace("past_key_values", "present"), caches[-1])

    def feed(tokens, past, keep_alive=caches):
        given = inputs(tokens, past)
        for name, values in given.items():
            binding.bind_cpu_input(name, values)
        binding.bind_output("logits")  # anew, since its shape changes
        own.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()[0, -1]

    return feed


def llama(path, threads):
    import llama_cpp

    terms = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True}
    model = llama_cpp.Llama(str(path), n_ctx=CACHE, verbose=False, **terms)

    def feed(tokens, past):
        model.n_tokens = past
        model.eval(list(map(int, tokens)))
        logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        return np.ctypeslib.as_array(logits, [model.n_vocab()]).copy()

    return feed


def load(path, threads):
    """Returns a function of some tokens, and of how many came before. It gives the next logits."""
    loaders = {".so": ours, ".onnx": onnx_runtime, ".gguf": llama}
    return loaders[Path(path).suffix](path, int(threads))


def start(path, threads, source, target):
    """For `arm_cycles`: returns a run of so many tokens, after so many."""
    feed, (_, (past, count)) = load(path, threads), pickle.loads(Path(source).read_bytes())
    Path(target).write_bytes(pickle.dumps(feed(TOKENS[: max(past, 2)], 0)))
    return lambda: feed(TOKENS[past : past + count], past)


def _seconds(feed, first, end):
    began = time.perf_counter()
    feed(TOKENS[first:end], first)
    return time.perf_counter() - began


def peak_mb():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def main(path, threads):
    feed = load(path, threads)
    print("ready", flush=True)
    for context in map(int, sys.stdin):
        for first in range(0, context - PROMPT, PROMPT):
            feed(TOKENS[first : min(first + PROMPT, context - PROMPT)], first)
        prompt = _seconds(feed, context - PROMPT, context)
        tokens = [_seconds(feed, n, n + 1) for n in range(context, context + DECODED)]
        print(json.dumps([prompt, float(np.median(tokens)), peak_mb()]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
