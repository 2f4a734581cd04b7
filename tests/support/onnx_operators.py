"""ONNX's operators, a family to a model, as the arguments of `onnx_text.write`."""

import numpy as np

_rng = np.random.default_rng(0)


def _bytes(dtype, *shape):
    limits = np.iinfo(dtype)
    return _rng.integers(limits.min, limits.max + 1, shape).astype(dtype)


FAMILIES = {}

# Each follows a convolution, so that it meets the changed layout.
FAMILIES["images"] = {
    "text": """
    x = Conv <pads = [1, 1, 1, 1]> (x_1x3x6x6, w_4x3x3x3)
    leaky = LeakyRelu <alpha = 0.1> (x)
    prelu = PRelu (x, w_4x1x1)
    hard_swish = HardSwish (x)
    erf = Erf (x)
    tanh = Tanh (x)
    gelu = Mul (erf, tanh)
    size = Abs (x)
    power = Pow (size, 1.5)
    open_clip = Clip (x, 0.1)
    is_positive = Greater (x, 0.0)
    where = Where (is_positive, x, -1.0)
    pad = Pad <mode = "reflect"> (x, [0, 0, 1, 2, 0, 0, 2, 1])
    slice = Slice (x, [1], [5], [3], [2])
    gather = Gather <axis = 1> (x, [3, 0])
    doubled = Resize (x, , [1.0, 1, 2, 2])
    bilinear = Resize <mode = "linear"> (x, , [1.0, 1, 1.5, 2])
    shuffle = DepthToSpace <blocksize = 2> (x)
    ceil_pool = MaxPool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (x)
    mean_pool = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (x)
    deconvolution = ConvTranspose <strides = [2, 2]> (x, w_4x2x2x2)
    same_pad = Conv <auto_pad = "SAME_UPPER"> (x, w_2x4x2x2)
    row = Reshape (x, [1, 4, -1])
    conv1d = Conv (row, w_2x4x3)
    layer_norm = LayerNormalization (x, w_6, w2_6)
    instance_norm = InstanceNormalization (x, w_4, w2_4)
    shape = Shape (x)
    own_shape = Reshape (row, shape)
    dropout = Dropout (x)
    log_softmax = LogSoftmax <axis = 1> (x)
    """
}

# What a 32-bit processor has no instruction for.
FAMILIES["numbers"] = {
    "text": """
    big = Mul (x_37, 1000000000000.0)
    long = Cast <to = 7> (big)
    back = Cast <to = 1> (longs)
    quotient = Div (longs, divisors)
    remainder = Mod (longs, divisors)
    short = Cast <to = 6> (divisors)
    short_quotient = Div (ints, short)
    tens = Mul (x_37, 10.0)
    rest = Mod <fmod = 1> (tens, 0.7)
    floor = Floor (tens)
    round = Round (tens)
    sine = Sin (tens)
    arc = Atan (tens)
    soft = Softplus (tens)
    best = ArgMax (x_37)
    """,
    "inputs": {
        "longs": _rng.integers(-(1 << 50), 1 << 50, 37),
        "divisors": _rng.integers(1, 999, 37) * _rng.choice([-1, 1], 37),
        "ints": _bytes("int32", 37),
    },
}

FAMILIES["sampling"] = {
    "opset": 20,
    "text": """
    grid = Mul (x_2x3x4x2, 1.6)
    plain = GridSample (x_2x4x5x7, grid)
    bordered = GridSample <mode = "nearest", padding_mode = "border"> (x_2x4x5x7, grid)
    mirrored = GridSample <mode = "cubic", padding_mode = "reflection", align_corners = 1> (x_2x4x5x7, grid)
    adaptive = RoiAlign <output_height = 2, output_width = 3> (x_2x4x5x7, regions, [1, 0, 1])
    adaptive_max = RoiAlign <mode = "max", output_height = 2> (x_2x4x5x7, regions, [1, 0, 1])
    stated = RoiAlign <sampling_ratio = 2, spatial_scale = 0.5, output_width = 2> (x_2x4x5x7, regions, [0, 0, 1])
    pooled = MaxRoiPool <pooled_shape = [2, 3]> (x_2x4x5x7, [[1.0, 0, 1, 6, 4], [0, 2.6, -1, 9, 2]])
    best, places = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x_1x2x4x6)
    unpooled = MaxUnpool <kernel_shape = [2, 2], strides = [2, 2]> (best, places)
    deformed = DeformConv <group = 2, offset_group = 2> (x_2x4x5x7, w_6x2x2x2, x_2x16x4x6, w_6, x_2x8x4x6)
    """,
    "inputs": {
        "regions": np.float32([[0.3, 1.2, 6.1, 4.4], [-30.2, -41.3, 52.4, 33.1], [2, 2, 2.5, 3]])
    },
}

FAMILIES["sequential"] = {
    "text": """
    lstm, lstm_h, lstm_c = LSTM <hidden_size = 3, direction = "bidirectional"> (x_4x2x5, w_2x12x5, w_2x12x3, w_2x24, lengths, x_2x2x3, x2_2x2x3, w_2x9)
    gru, gru_h = GRU <hidden_size = 3, linear_before_reset = 1, clip = 0.9> (x_4x2x5, w_1x9x5, w_1x9x3, w_1x18)
    rnn = RNN <hidden_size = 3, direction = "reverse", activations = ["LeakyRelu"], activation_alpha = [0.3]> (x_4x2x5, w_1x3x5, w_1x3x3)
    top, top_places = TopK <axis = 0, largest = 0> (x_4x2x5, [3])
    totals = CumSum <reverse = 1, exclusive = 1> (x_4x2x5, 2)
    added = ScatterElements <axis = 1, reduction = "add"> (x_2x5, [[1, 1], [-1, 0]], x_2x2)
    written = ScatterND (x_4x2x5, [[3, 1], [0, 0]], x_2x5)
    window = HannWindow (12)
    frames = STFT (x_2x40x1, 5, window)
    spectrum = DFT <inverse = 1> (x_2x7x2)
    """,
    "inputs": {"lengths": np.int32([4, 2])},
}

FAMILIES["structure"] = {
    "text": """
    rows = SplitToSequence <keepdims = 0> (x_3x4)
    fewer = SequenceErase (rows, 1)
    more = SequenceInsert (fewer, x_4, -1)
    mapped = SequenceMap (more) <body = g (float[4] one) => (float[4] negated) { negated = Neg (one) }>
    joined = ConcatFromSequence <axis = 1, new_axis = 1> (mapped)
    count = SequenceLength (fewer)
    last = SequenceAt (more, count)
    is_pair = Equal (count, 2)
    chosen = If (is_pair) <then_branch = g () => (float[4] a) { a = Exp (x_4) }, else_branch = g () => (float[4] b) { b = Hardmax (x_4) }>
    power, powers = Loop (count, is_pair, x_4) <body = g (int64 n, bool on, float[4] p) => (bool still, float[4] q, float[4] r) { still = Identity (on) q = Mul (p, x_4) r = Neg (p) }>
    total, partial = Scan (x_4, x_3x4) <num_scan_inputs = 1, scan_input_directions = [1], body = g (float[4] s, float[4] t) => (float[4] u, float[4] v) { u = Add (s, t) v = Identity (u) }>
    leaked = local.Leak <slope = 0.25> (x_4)
    defaulted = local.Leak (x_4)
    determinant = Det (w_3x3)
    scaled = Mul (x_4, determinant)
    chained = Einsum <equation = "bij,jk,kk->ib"> (x_2x3x4, w_4x5, x_5x5)
    """,
    "functions": [
        """<domain: "local", opset_import: ["" : 17]> Leak <slope: float = 0.5> (x) => (y) {
            y = LeakyRelu <alpha: float = @slope> (x) }"""
    ],
}

FAMILIES["transformers"] = {
    "text": """
    embedded, counts = com.microsoft.EmbedLayerNormalization (words, segments, w_9x8, w_6x8, w_2x8, w_8, w2_8, mask)
    skipped, , , residual = com.microsoft.SkipLayerNormalization (x_2x5x8, x2_2x5x8, w_8, w2_8, w3_8)
    simplified = com.microsoft.SkipSimplifiedLayerNormalization (x_2x5x8, x2_2x5x8, w_8, w3_8)
    masked = com.microsoft.Attention <num_heads = 2> (x_2x5x8, w_8x24, w_24, mask, , x_1x2x5x5)
    causal, present = com.microsoft.Attention <num_heads = 2, unidirectional = 1> (x_2x5x8, w_8x24, w_24, ends, x_2x2x2x3x4)
    crossed = com.microsoft.MultiHeadAttention <num_heads = 4, scale = 0.3> (x_2x3x8, x_2x5x8, x2_2x5x8, w_24, mask)
    exact = com.microsoft.BiasGelu (x_2x5x8, w_8)
    fast = com.microsoft.FastGelu (x_2x5x8, w_8)
    quick = com.microsoft.QuickGelu (x_2x5x8)
    turned = com.microsoft.FusedMatMul <transB = 1, alpha = 0.5> (x_2x3x8, x_2x5x8)
    """,
    "inputs": {
        "words": _rng.integers(0, 9, (2, 5), "int32"),
        "segments": _rng.integers(0, 2, (2, 5), "int32"),
        "mask": np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]),
        "ends": np.int32([8, 6]),
    },
}

FAMILIES["quantized"] = {
    "text": """
    whole = QuantizeLinear <axis = 1> (x_2x3x4, [0.011, 0.007, 0.004], signed_zeros)
    real = DequantizeLinear (image, 0.02, zero)
    bytes, step, origin = DynamicQuantizeLinear (x_3x40)
    sums = MatMulInteger (bytes, matrix, origin)
    deep = MatMulInteger (high, column)
    deep_window = ConvInteger <group = 2> (high_image, high_filters)
    convolved = QLinearConv <pads = [1, 0, 1, 2], strides = [1, 2]> (image, 0.02, zero, filters, [0.011, 0.007, 0.004], signed_zeros, 0.13, zero, bias)
    multiplied = QLinearMatMul (bytes, 0.02, zero, matrix, 0.01, signed_zero, 0.21, zero)
    dense = com.microsoft.QGemm (bytes, 0.02, zero, matrix, 0.01, signed_zero, bias, 0.21, zero)
    dynamic = com.microsoft.DynamicQuantizeMatMul (x_3x40, matrix, [0.011, 0.007, 0.004], , w_3)
    rescaled = com.microsoft.MatMulIntegerToFloat (bytes, matrix, step, 0.01, origin)
    sum = com.microsoft.QLinearAdd (image, 0.0213, zero, other, 0.0171, zero, 0.0307, zero)
    squashed = com.microsoft.QLinearSigmoid (image, 0.0213, zero, 0.00413, zero)
    mean = com.microsoft.QLinearGlobalAveragePool <channels_last = 0> (image, 0.0213, zero, 0.0071, zero)
    both = com.microsoft.QLinearConcat <axis = 1> (0.0307, zero, image, 0.0213, zero, other, 0.0171, zero)
    """,
    "inputs": {
        "image": _bytes("uint8", 1, 4, 5, 6),
        "other": _bytes("uint8", 1, 4, 5, 6),
        # Their sums pass 2**24, where float32 skips odd numbers.
        "high": _bytes("uint8", 2, 1500) | 224,
        "high_image": _bytes("uint8", 1, 300, 3, 4) | 224,
    },
    "constants": {
        "zero": np.uint8(121),
        "signed_zero": np.int8(0),
        "signed_zeros": np.int8([0, 0, 0]),
        "matrix": _bytes("int8", 40, 3) // 2,  # with 8 bits, ONNX Runtime's sums saturate on x86
        "column": _bytes("uint8", 1500, 3) | 224,
        "filters": _bytes("int8", 3, 4, 3, 3) // 2,
        "high_filters": _bytes("uint8", 4, 150, 3, 3) | 224,
        "bias": np.int32([900, -4000, 17]),
    },
}
