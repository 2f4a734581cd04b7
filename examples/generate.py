"""Continue a text with an exported decoder. docs/decoders.md has the command that exports one.

pip install "tokenizers>=1"
python generate.py out tokenizer.json "Once upon a time"
"""

import runpy
import sys

import numpy as np

MOST_NEW_TOKENS = 60


def generate(model, prompt):
    """Yield the likeliest next token, again and again. A long prompt goes in pieces."""
    model.reset()
    most, waiting, past = model.inputs["input_ids"].shape[1], list(prompt), 0
    while True:
        tokens, waiting = waiting[:most], waiting[most:]
        places = np.arange(past, past := past + len(tokens))
        given = {"input_ids": [tokens], "attention_mask": [[1] * past], "position_ids": [places]}
        logits = model.run({name: given[name] for name in model.inputs})["logits"]
        if not waiting:
            waiting = [int(logits[0, -1].argmax())]
            yield waiting[0]


if __name__ == "__main__":
    from tokenizers import Tokenizer

    folder, vocabulary, text = sys.argv[1:]
    words = Tokenizer.from_file(vocabulary).compile()
    with runpy.run_path(f"{folder}/model_numpy.py")["Model"]() as model:
        tokens = generate(model, words.encode(text).ids)
        print(text + words.decode([next(tokens) for _ in range(MOST_NEW_TOKENS)]))
