"""Whisper-tiny on a spoken clip, beside ONNX Runtime. Debian's espeak-ng speaks it."""

import json
import subprocess
import time

import numpy as np
from scipy import signal
from scipy.io import wavfile

import remote_tune
from benchmarks import zoo
from benchmarks.decoding import files, sides
from benchmarks.models import row

SPOKEN = (
    "The weather was cold this morning, so we stayed at home and made a pot of tea. "
    "After lunch my brother walked to the station and took the train to the city. "
    "He came back late in the evening with a new book and a box of apples for the children."
)
RATE, ROUNDS, MOST_TOKENS, FRAMES = 16000, 7, 448, 1500
FEATURES = """import sys, numpy, transformers
extract = transformers.WhisperFeatureExtractor.from_pretrained(sys.argv[1])
numpy.save(sys.argv[2], extract(numpy.load(sys.argv[2]), sampling_rate=16000).input_features)"""


def _features(path):
    subprocess.run(
        ["espeak-ng", "-s150", "-w", (wav := path.with_suffix(".wav")), SPOKEN], check=True
    )
    rate, samples = wavfile.read(wav)
    np.save(path, signal.resample_poly(samples / 2**15, RATE, rate))
    python = zoo.environment("optimum", *files.OPTIMUM)
    subprocess.run([python, "-I", "-c", FEATURES, files.WHISPER_TINY.path, path], check=True)


CLIP = zoo.Entry("clip.npy", _features)


def models():
    folder, dims = files.WHISPER_TINY.path, {"batch_size": 1, "encoder_sequence_length": FRAMES}
    dims |= {"decoder_sequence_length": (1, 8), "past_decoder_sequence_length": (0, MOST_TOKENS)}
    yield remote_tune.load_model(folder / "encoder_model.onnx", dims={"batch_size": 1})
    yield remote_tune.load_model(
        folder / "decoder_model_merged.onnx",
        dims=dims,
        state={"present.*.decoder.*": "past_key_values.*.decoder.*"},
        last_token="logits",
    )


def ours(libraries):
    encoder, decoder = map(sides.opened, libraries)
    unused = {x: np.zeros(y.shape, y.dtype) for x, y in decoder.inputs.items() if "past" in x}
    decoder.run(unused | _step([0], True) | {"encoder_hidden_states": np.zeros((1, FRAMES, 384))})

    def begin(features, tokens):
        decoder.reset()
        (hidden,) = encoder.run(features).values()
        first = decoder.run(_step(tokens, False) | {"encoder_hidden_states": hidden})
        # An input that is left out keeps its value, so the encoder's keys are given once.
        left = [{x: first[x.replace("past_key_values", "present")] for x in unused}]
        return first, lambda token: decoder.run(_step([token], True) | (left.pop() if left else {}))

    return begin


def theirs(paths):
    encoder, decoder = (sides.session(x, 1) for x in paths)
    names = [x.name for x in decoder.get_outputs()]

    def run(inputs, kind):
        results = dict(zip(names, decoder.run(None, inputs), strict=True))
        kept = (x for x in names if x.startswith("present") and kind in x)
        inputs |= {x.replace("present", "past_key_values"): results[x] for x in kept}
        return results

    def begin(features, tokens):
        pasts = (x for x in decoder.get_inputs() if "past" in x.name)
        inputs = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), "f4") for x in pasts}
        (inputs["encoder_hidden_states"],) = encoder.run(None, {"input_features": features})
        inputs |= _step(tokens, False)
        return run(inputs, ""), lambda x: inputs.update(_step([x], True)) or run(inputs, "decoder")

    return begin


def _step(tokens, has_past):
    return {"input_ids": np.int64([tokens]), "use_cache_branch": np.array([has_past])}


def transcribe(begin, features, config):
    """Returns the tokens, and the seconds until the first and until the last."""
    start = [config["decoder_start_token_id"], config["lang_to_id"]["<|en|>"]]
    start += [config["task_to_id"]["transcribe"], config["no_timestamps_token_id"]]
    began, tokens = time.perf_counter(), []
    results, step = begin(features, start)
    first_s = time.perf_counter() - began
    while len(tokens) < MOST_TOKENS - len(start):
        tokens.append(int(results["logits"][0, -1].argmax()))
        if tokens[-1] == config["eos_token_id"]:
            break
        results = step(tokens[-1])
    return tokens, first_s, time.perf_counter() - began


def timed(folder, options):
    home, features, both = files.WHISPER_TINY.path, np.load(CLIP.path), list(models())
    config = json.loads((home / "generation_config.json").read_text())
    with remote_tune.Session(device="cpu", threads=1) as session:
        for model in both:
            if options.tune:
                remote_tune.tune_model(session, model, time_s=options.tune)
            remote_tune.export_library(model, folder / model.name, session, check=False)
    each = ours([folder / x.name / "libmodel.so" for x in both]), theirs([x.path for x in both])
    turns = [[transcribe(x, features, config) for x in each] for _ in range(ROUNDS)]
    words = [files.tokenizer(home).decode(x[0]) for x in turns[0]]
    assert words[0] == words[1], words
    first, whole = np.median([[x[1:] for x in turn] for turn in turns], 0).T * 1e3
    parts = {"a whole clip": whole, "to its first token": first}
    for name, (own, other) in (
        parts | {f"its {len(turns[0][0][0]) - 1} others": whole - first}
    ).items():
        row([f"Whisper-tiny, ms: {name}", f"{own:.0f}", f"{other:.0f}", f"{other / own:.2f}"])
    row(["Its words", words[0].strip(), "the same", ""])
