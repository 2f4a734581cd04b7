"""What the check knows of the operators of ONNX and TFLite, by their names in a file."""

# These round once, a sum that is seldom near a tie.
PRODUCTS = {
    *("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"),
    *("QLinearConv", "QLinearMatMul", "QGemm", "Conv", "Gemm", "MatMul"),
}
# The runtime works these out in fixed point, and rounds several times. In steps.
ROUGH = {"HARD_SWISH": 2, "LOG_SOFTMAX": 2, "RESIZE_BILINEAR": 2, "SOFTMAX": 2}
# These round their floats to int8 inside, where a tie may go either way.
QUANTIZING = {"DynamicQuantizeMatMul": 2e-3, "DynamicQuantizeLSTM": 2e-2}
# This does so too if its file allows it, and the model then counts as quantised.
MAY_QUANTIZE = {"MatMulNBits": 5e-3}
# A QDQ file wraps each float operator in these, and the three stand for one operator on integers.
DEQUANTIZE, QUANTIZE = "DequantizeLinear", "QuantizeLinear"
CASTS = {"Cast", "CastLike", "CAST"}
# Runtimes approximate these to an absolute error, so their smallest results have no right digit.
SATURATING = {
    *("Sigmoid", "Tanh", "Erf", "Gelu", "FastGelu", "BiasGelu", "QuickGelu", "Mish", "Softplus"),
    *("Swish", "HardSigmoid", "HardSwish", "LogSoftmax", "Elu", "Selu", "Celu"),
    *("LSTM", "GRU", "RNN", "LOGISTIC", "TANH", "GELU", "HARD_SWISH", "LOG_SOFTMAX", "ELU"),
}
# These jump on scores, overlaps or coordinates that they compute themselves.
INEXACT_JUMPING = {
    *("NonMaxSuppression", "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5"),
    *("TFLite_Detection_PostProcess", *QUANTIZING),
}
# These jump from one float result to another. So does any that turns floats into integers.
JUMPING = {
    *("Floor", "Ceil", "Round", "Sign", "Mod", "Hardmax", "Shrink", "ThresholdedRelu", "OneHot"),
    *("GridSample", "RoiAlign", "MaxRoiPool", *INEXACT_JUMPING),
    *("FLOOR", "CEIL", "ROUND", "SIGN", "FLOOR_DIV", "FLOOR_MOD", "FAKE_QUANT", "ATAN2"),
    "MaxPoolingWithArgmax2D",
}
# Each value of their results is one of their operands', or its negative.
MOVES = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Concat", "Split"),
    *("Slice", "Gather", "GatherElements", "GatherND", "Expand", "Tile", "Pad", "Where", "Dropout"),
    *("DepthToSpace", "SpaceToDepth", "Neg", "Abs", "Relu", "Clip", "Min", "Max", "MaxPool"),
    *("ReduceMin", "ReduceMax", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "CONCATENATION"),
    *("PACK", "UNPACK", "SPLIT", "SPLIT_V", "SLICE", "STRIDED_SLICE", "GATHER", "GATHER_ND", "PAD"),
    *("TILE", "BROADCAST_TO", "SELECT", "SELECT_V2", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "NEG"),
    *("ABS", "RELU", "RELU6", "MINIMUM", "MAXIMUM", "MAX_POOL_2D", "REDUCE_MIN", "REDUCE_MAX"),
}
# IEEE 754 fixes every bit of their results.
EXACT = {"Add", "Sub", "Div", "Sqrt", "ADD", "SUB", "DIV", "SQRT"}
# And of these, though a compiler may join one to a sum or to another, and round only once.
MULTIPLYING = {"Mul", "MUL"}
# An output is judged in parts if one of the first gave it, and only the others came after.
JOINING = {"Concat", "CONCATENATION", "PACK"}
REARRANGING = {
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather"),
    *("GatherElements", "GatherND", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE"),
    *("STRIDED_SLICE", "GATHER", "GATHER_ND"),
}
ELEMENTWISE = {
    *("Identity", "Cast", "Add", "Sub", "Mul", "Div", "Clip", "Relu", "Sigmoid", "CAST", "ADD"),
    *("SUB", "MUL", "DIV", "MINIMUM", "MAXIMUM", "RELU", "LOGISTIC"),
}
