"""SmolLM2-135M in 4 bits, beside ONNX Runtime and llama.cpp."""

import contextlib
import statistics
import sys

import numpy as np

import remote_tune
from benchmarks import arm_cycles, arm_memory
from benchmarks.decoding import files, sides
from benchmarks.decoding.sides import CACHE, PROMPT
from benchmarks.mali.cycles import BYTES_PER_US, costs
from benchmarks.mali_models import print_launches
from benchmarks.models import Side, row
from remote_tune.api.explanation import profile_target
from remote_tune.tuning.model.choices import compile_best

ROUNDS, CONTEXTS, AGREEMENT_TOKENS = 7, (PROMPT, 1000), 300
QUESTION = "Write a long story about a lighthouse keeper who learns to build radios."


def load(path=None):
    dims = {"batch_size": 1, "kv_cache_dim": 64, "sequence_length": (1, PROMPT)}
    dims |= {"past_sequence_length": (0, CACHE), "total_sequence_length": (1, CACHE)}
    path, state = path or files.SMOL_4BIT.path / "model.onnx", {"present.*": "past_key_values.*"}
    return remote_tune.load_model(path, dims=dims, state=state, last_token="logits")


def timed(folder, options):
    model, peer = load(), files.variant("last_token", files.last_token)
    peers = [(sys.executable, peer), (files.llama_python(), files.SMOL_GGUF.path)]
    for threads in options.threads:
        with remote_tune.Session(device="cpu", threads=threads) as session:
            if options.tune:
                remote_tune.tune_model(session, model, time_s=options.tune)
            remote_tune.export_library(model, folder, session, check=False)
        with contextlib.ExitStack() as stack:
            each = [
                stack.enter_context(contextlib.closing(Side(x, "-P", sides.__file__, y, threads)))
                for x, y in [(sys.executable, folder / "libmodel.so"), *peers]
            ]
            for context in CONTEXTS:
                turns = [[side.ask(context) for side in each] for _ in range(ROUNDS)]
                prompts, tokens, peaks = np.median(turns, 0).T
                where = f"{threads} thread(s), at {context:,} tokens"
                for name, rates in (("A prompt", PROMPT / prompts), ("Decoding", 1 / tokens)):
                    ours, *theirs = (f"{x:.0f}" for x in rates)
                    row([f"{name}, {where}", ours, "; ".join(theirs), _ratio(rates[0], *rates[1:])])
    file_mb = sum(x.stat().st_size for x in model.path.parent.glob("model.onnx*")) / 1e6
    cache_mb = _cache_bytes(model) / 1e6
    export_mb = (folder / "libmodel.so").stat().st_size / 1e6
    row(["The export, MB", f"{export_mb:.1f}", f"the file: {file_mb:.1f}", ""])
    row(
        [
            f"Peak MB; the cache is {cache_mb:.0f}",
            f"{peaks[0]:.0f}",
            f"{peaks[1]:.0f}; {peaks[2]:.0f}",
            "",
        ]
    )


def _cache_bytes(model):
    return sum(x.nbytes for x in model.ends.buffers.values() if x.role == "state")


def _ratio(ours, *theirs):
    return f"{ours / max(theirs):.2f}"


def on_a76(folder, options):
    core, memory = arm_cycles.CORES["a76"], arm_memory.MEMORIES["rk3588"]
    remote_tune.export_library(
        load(), folder, core.profile, device=core.device, threads=1, check=False
    )
    paths = folder / "libmodel.so", files.variant("last_token", files.last_token)
    for name, step in (("A prompt", (0, PROMPT)), ("Decoding", (PROMPT, 1))):
        counts = [arm_cycles.count(x, core, ({}, step), memory, "decoding.sides") for x in paths]
        for how, (ours, theirs) in {
            "": [x.cycles for x in counts],
            ", with memory": [x.cycles_with(memory) for x in counts],
        }.items():
            cells = f"{ours / 1e6:.1f}", f"{theirs / 1e6:.1f}", _ratio(theirs, ours)
            row([f"{name}: millions of modelled A76 cycles{how}", *cells])
        print(*counts[0].hottest(options.profile * 3), sep="\n", end="")


def on_g610(folder, options):
    entries = zip(("a prompt", "a token"), load().entries, (0, PROMPT), strict=True)
    for name, entry, position in entries:
        compiled = compile_best(entry, profile_target("rk3588"))
        (cost,) = costs([compiled.program], position=position)
        if options.profile:
            print_launches(compiled.layers, cost)
        # A trace counts a cache once for each work-group that reads it. The roofline must not.
        kept = sum(x.nbytes for x in compiled.constants.values())
        kept += _cache_bytes(entry) * (position + entry.highs[0]) / CACHE
        arithmetic_us = sum(x.multiply_add_us for x in cost.profiles)
        ours, least = cost.time_us() / 1e3, max(arithmetic_us, kept / BYTES_PER_US) / 1e3
        name = f"Modelled G610, ms: {name}, in {len(cost.launches)} launches"
        row([name, f"{ours:.1f}", f"the roofline: {least:.1f}", f"{ours / least:.2f} times it"])


def agreement(folder, options):
    """Each side is fed the tokens that ONNX Runtime chose, one at a time."""
    words = files.tokenizer(files.SMOL_4BIT.path)
    asked = words.encode(f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n").ids
    floats = files.variant("float_activations", files.float_activations)
    for kind, path in (("int8", files.SMOL_4BIT.path / "model.onnx"), ("float", floats)):
        peer, tokens = sides.load(path, 1), list(asked)
        tokens.append(int(peer(tokens, 0).argmax()))
        while len(tokens) < len(asked) + AGREEMENT_TOKENS:
            tokens.append(int(peer(tokens[-1:], len(tokens) - 1).argmax()))
        at_once = sides.session(path, 1)
        empty = {x.name: np.zeros((1, x.shape[1], 0, 64), "f4") for x in at_once.get_inputs()[2:]}
        (logits,) = at_once.run(["logits"], sides.inputs(tokens[:-1], 0) | empty)
        itself = _share(logits[0, len(asked) - 1 :].argmax(-1), tokens)
        for device in options.devices:
            own = folder / f"{kind}-{device}"
            with remote_tune.Session(device=device) as session:
                remote_tune.export_library(load(path), own, session, check=False)
            ours = sides.load(own / "libmodel.so", 1)
            chosen = [ours(asked, 0).argmax()]
            chosen += [ours([tokens[n]], n).argmax() for n in range(len(asked), len(tokens) - 1)]
            name = f"The same next token: {device}, {kind} activations"
            row([name, _share(chosen, tokens), f"itself, in one run: {itself}", ""])


def _share(chosen, tokens):
    pairs = zip(chosen, tokens[-AGREEMENT_TOKENS:], strict=True)
    return f"{statistics.fmean(a == b for a, b in pairs):.1%}"
