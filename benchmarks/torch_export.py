"""Export a Hugging Face model to ONNX, as a user would. It runs where PyTorch is installed.

python -I benchmarks/torch_export.py vit|whisper FILE.onnx
"""

import sys

import torch
import transformers


def vit():
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return model, "pixel_values", (1, 3, 224, 224), "logits"


def whisper():
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return model, "input_features", (1, 80, 3000), "last_hidden_state"


if __name__ == "__main__":
    model, source, shape, result = {"vit": vit, "whisper": whisper}[sys.argv[1]]()
    torch.onnx.export(
        model.eval(),
        (torch.zeros(shape),),
        sys.argv[2],
        input_names=[source],
        output_names=[result],
        external_data=False,
    )
