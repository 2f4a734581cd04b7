"""A one-layer TFLite file, written with the schema's own builder."""

import flatbuffers
import numpy as np
import tflite

SCALES = {"x": 0.05, "w": 0.02, "b": 0.001, "y": 0.1}


def dense_layer(path, weight, bias, name="x"):
    """y = x w' + b. With int8 weights it is a full-integer model with the scales above."""
    builder, quantized = flatbuffers.Builder(0), weight.dtype == np.int8

    def table(kind, **fields):
        getattr(tflite, f"{kind}Start")(builder)
        for field, value in fields.items():
            getattr(tflite, f"{kind}Add{field}")(builder, value)
        return getattr(tflite, f"{kind}End")(builder)

    def numbers(values, dtype="i4"):
        return builder.CreateNumpyVector(np.array(values, dtype))

    def tables(items):
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return builder.EndVector()

    def tensor(role, shape, buffer):
        fields = {
            "Name": builder.CreateString(name if role == "x" else role),
            "Shape": numbers(shape),
        }
        if quantized:
            scale, zero = numbers([SCALES[role]], "f4"), numbers([0], "i8")
            fields["Quantization"] = table("QuantizationParameters", Scale=scale, ZeroPoint=zero)
            fields["Type"] = tflite.TensorType.INT32 if role == "b" else tflite.TensorType.INT8
        return table("Tensor", Buffer=buffer, **fields)

    outs, ins = weight.shape
    buffers = [
        table("Buffer"),
        *(table("Buffer", Data=numbers(list(x.tobytes()), "u1")) for x in (weight, bias)),
    ]
    tensors = [
        tensor("x", [1, ins], 0),
        tensor("w", weight.shape, 1),
        tensor("b", [outs], 2),
        tensor("y", [1, outs], 0),
    ]
    operator = table(
        "Operator",
        Inputs=numbers([0, 1, 2]),
        Outputs=numbers([3]),
        BuiltinOptionsType=tflite.BuiltinOptions.FullyConnectedOptions,
        BuiltinOptions=table("FullyConnectedOptions"),
    )
    graph = table(
        "SubGraph",
        Tensors=tables(tensors),
        Inputs=numbers([0]),
        Outputs=numbers([3]),
        Operators=tables([operator]),
    )
    dense = tflite.BuiltinOperator.FULLY_CONNECTED
    code = table("OperatorCode", DeprecatedBuiltinCode=dense, BuiltinCode=dense)
    model = table(
        "Model",
        Version=3,
        OperatorCodes=tables([code]),
        Subgraphs=tables([graph]),
        Buffers=tables(buffers),
    )
    builder.Finish(model, b"TFL3")
    path.write_bytes(builder.Output())
    return path


def outputs_of(session, model, inputs):
    from remote_tune.models.running import assemble_best

    compiled = assemble_best(model, session.target)
    done = session.execute(compiled.program, {**inputs, **compiled.constants}, samples=1)
    assert done.latency_ms is not None, done.message
    return done.outputs
