"""One small model for each form that onnxfuse writes, with a padded batch to run it on."""

import math
from functools import partial

import numpy as np

from tests.support import blocks, encoders
from tests.support.blocks import HEADS_FIRST, dense, scores_of
from tests.support.graphs import END, Graph

SIZES = [{"B": 3, "S": 5, "L": 7, "LONG": 128}]


def hidden(g):
    return g.input("B", "S", 8)


def lowest_padding(g, mask):
    return blocks.added_padding(g, mask, float(np.finfo(g.dtype).min))


def padding(g, length):
    return lowest_padding(g, g.mask("B", length))


def tanh_gelu(g, x):
    return 0.5 * x * (1.0 + g.Tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3.0)))


ACTIVATIONS = {
    "relu": lambda g, x: g.Relu(x),
    "sigmoid": lambda g, x: g.Sigmoid(x),
    "tanh": lambda g, x: g.Tanh(x),
    "leaky_relu": lambda g, x: g.LeakyRelu(x, alpha=0.2),
    "clip": lambda g, x: g.clip(x, 0.0, 0.6),
    "hard_sigmoid": lambda g, x: g.HardSigmoid(x, alpha=0.3),
    "hard_swish": lambda g, x: x * g.clip(x + 3.0, 0.0, 6.0) / 6.0,
    "gelu": blocks.gelu,
    "tanh_gelu": tanh_gelu,
    "silu": lambda g, x: x * g.Sigmoid(x),
    "quick_gelu": lambda g, x: x * g.Sigmoid(x * 1.702),
}


def activations(g):
    x = hidden(g)
    return [each(g, x) for each in ACTIVATIONS.values()]


def epilogues(*lead):
    def build(g):
        return [each(g, dense(g, g.input(*lead, 8), 8, 6)) for each in ACTIVATIONS.values()]

    return build


def gemm_with_settings(g):
    product = g.Gemm(g.input("B", 8), g.weight(6, 8), g.weight(6), transB=1, alpha=0.5, beta=2.0)
    return [g.Relu(product), g.Tanh(dense(g, g.input("B", 8))), dense(g, hidden(g))]


def convolutions(g):
    x = g.input("B", 3, 6, 6)
    return [each(g, g.Conv(x, g.weight(4, 3, 3, 3), g.weight(4))) for each in ACTIVATIONS.values()]


def folded_convolutions(g):
    padded = g.pad(g.input("B", 3, 6, 6), [0, 0, 1, 1] * 2)
    statistics = g.weight(4), g.weight(4), g.weight(4), g.weight(4, mean=2)
    flat = g.Conv(g.input("B", 16, 12), g.weight(16, 16, 3), g.weight(16), pads=[1, 1])
    return [
        g.Relu(g.BatchNormalization(g.Conv(padded, g.weight(4, 3, 3, 3)), *statistics)),
        g.Conv(g.Relu(flat), g.weight(16, 16, 3), pads=[1, 1]),
    ]


def norms(g):
    x = hidden(g)
    return [
        blocks.layer_norm(g, x + hidden(g)),
        blocks.normalised(g, x * 2.0, epsilon=0.1) * g.weight(8),
        blocks.normalised(g, g.input("B", 4, 8), -2, -1) * g.weight(4, 8) + g.weight(4, 8),
        blocks.normalised(g, g.input("B", 8)),
    ]


def rms_norms(g):
    return [blocks.rms_norm(g, hidden(g) + hidden(g)), blocks.rms_norm(g, g.input("B", 4), 4)]


def group_norm_of_rows(g):
    rows = g.reshape(g.input("B", 4, 3, 2), 0, 4, -1)
    normed = g.InstanceNormalization(g.reshape(rows, 0, 2, -1), np.ones(2), np.zeros(2))
    y = g.Reshape(normed, g.Shape(rows)) * g.weight(4, 1) + g.weight(4, 1)
    return [g.transpose(y, 0, 2, 1)]


def group_norm_of_images(g):
    x = g.Conv(g.input("B", 3, 6, 6), g.weight(4, 3, 3, 3))
    return [blocks.group_norm(g, x, 4, 2)]


def channels_last(g):
    def conv(x, channels):
        y = g.Conv(g.transpose(x, 0, 3, 1, 2), g.weight(4, channels, 1, 1))
        return g.transpose(y, 0, 2, 3, 1) + g.weight(4)

    x = g.Max(g.Min(conv(g.input("B", 6, 6, 3), 3), 0.9), -0.5)
    x = g.pad(x * g.Sigmoid(conv(g.mean(x, 1, 2), 4)), [0, 1, 0, 0, 0, 0, 1, 0], 0.5)
    return [conv(g.Softmax(g.Concat(x, g.Tanh(x), axis=3), axis=3), 8)]


def padded_pools(g):
    x, pads = g.input("B", 3, 6, 6), [0, 0, 1, 0, 0, 0, 1, 1]
    window = {"kernel_shape": [3, 3], "strides": [2, 2]}
    return [g.AveragePool(g.pad(x, pads), **window), g.MaxPool(g.pad(g.Relu(x), pads), **window)]


def transposed_products(g):
    rows = g.input("B", 8)
    return [g.transpose(hidden(g), 0, 2, 1) @ hidden(g), g.Tanh(rows) @ g.Transpose(rows)]


def attention_with_a_weak_fill(g):
    query, key, value = (g.input("B", 2, 5, 4) for _ in range(3))
    keep = np.tril(np.ones((5, 5)))
    return [g.Softmax(scores_of(g, query, key) * keep - 1e4 * (1 - keep), axis=-1) @ value]


def exp_sub_scale(g):
    return [(g.Exp(hidden(g)) - hidden(g)) * 0.3]


def attention(*mask, keys="S"):
    def build(g):
        query = g.input("B", 2, "S", 4)
        key, value = (g.input("B", 2, keys, 4) for _ in range(2))
        scores = scores_of(g, query, key)
        return [g.Softmax(scores + g.input(*mask) if mask else scores, axis=-1) @ value]

    return build


def attention_without_heads(g):
    query, key, value = (hidden(g) for _ in range(3))
    scores = query @ g.transpose(key, 0, 2, 1) * 0.5 + g.input("B", 1, "S")
    return [g.Softmax(scores, axis=-1) @ value]


def grouped_attention_with_cache(g):
    def repeated(x):
        copies = g.Expand(g.unsqueeze(x, 2), [1, 1, 2, 1, 1])
        return g.reshape(copies, 0, 4, -1, 4)

    key, value = (g.Concat(g.input("B", 2, 2, 4), g.input("B", 2, 5, 4), axis=2) for _ in range(2))
    scores = scores_of(g, g.input("B", 4, 5, 4), repeated(key))
    masked = scores + padding(g, 7)
    return [g.Softmax(masked, axis=-1) @ repeated(value), key, value]


def rotary(g):
    x = g.transpose(g.reshape(g.input("B", "S", 16), 0, 0, 2, 8), *HEADS_FIRST)
    angles = g.input("B", "S", 4)
    cos, sin = (g.unsqueeze(op(g.Concat(angles, angles, axis=-1)), 1) for op in (g.Cos, g.Sin))
    turned = g.Concat(-g.slice(x, 3, 4, END), g.slice(x, 3, 0, 4), axis=-1)
    return [x * cos + turned * sin]


def encoder(g):
    mask = padding(g, "S")
    x = hidden(g)
    for _ in range(2):
        x = blocks.encoder_layer(g, x, lambda scores: scores + mask)
    return x


def long_padded_rows(bias_of):
    """Where onnxruntime's CPU is named, these go row by row."""

    def unequal(rng, shape):
        positions = np.arange(shape[1])
        return np.resize([positions < 70, positions >= 100, positions % 9 == 0], shape)

    def build(g):
        mask = {"dtype": np.int64, "fill": unequal}
        return [encoders.encoder(g, bias_of, shape=("B", "LONG"), **mask)]

    return build


def one_hot_products(g):
    ids = g.input("B", "S", dtype=np.int64, fill=lambda rng, shape: rng.integers(-2, 8, shape))
    hot = g.cast(g.Equal(g.unsqueeze(ids, 2), np.arange(6)))
    shared = g.weight(6, 8)
    return [hot @ g.weight(6, 4), hot @ shared, g.input("B", 6) @ shared]


def weights_before_quantizers(g):
    grid = np.float32(1 / 64), np.int8(0)
    integers = g.QuantizeLinear(g.const(g.rng.standard_normal((8, 24)), np.float32), *grid)
    return [hidden(g) @ g.cast(g.DequantizeLinear(integers, *grid))]


def wide_layers(g):
    return [dense(g, g.Relu(dense(g, g.input("B", "S", 128), 128, 128)), 128, 128)]


def wide_layers_of_rows(g):
    return [dense(g, g.Relu(dense(g, g.input("B", 128), 128, 128)), 128, 128)]


def wide_layers_of_one_row(g):
    return [dense(g, g.Relu(dense(g, g.input(1, 128), 128, 128)), 128, 128)]


def wide_tied_table(g):
    table = g.weight(96, 128)
    ids = g.input("B", "S", dtype=np.int64, fill=lambda rng, shape: rng.integers(0, 96, shape))
    return [g.Tanh(dense(g, g.Gather(table, ids), 128, 128)) @ g.transpose(table, 1, 0)]


def wide_layer_with_spikes(g):
    x = g.input("B", "S", 128)
    return [dense(g, x * x * x * x * x, 128, 128)]


def wide_turned_products(g):
    left = g.weight(64, 64, spread=0.1) @ g.input("B", 64, "S")
    rows = g.Gemm(g.input(64, "S"), g.weight(64, 64, spread=0.1), g.weight(64), transA=1, alpha=0.5)
    return [left, g.Relu(rows) @ g.weight(64, 64, spread=0.1) + rows]


def wide_float16_layers(g):
    x = g.cast(g.input("B", "S", 64), np.float16)
    for _ in range(2):
        x = g.Relu(x @ g.const(g.rng.standard_normal((64, 64)) / 8, np.float16))
    return [g.cast(x)]


def wide_lstm(g):
    weights = (g.weight(2, 256, size, spread=0.1) for size in (16, 64))
    x, bias = g.input("S", "B", 16), g.weight(2, 512)
    return g.LSTM(x, *weights, bias, hidden_size=64, direction="bidirectional", outputs=3)


def wide_conv(g, x, channels, side, **settings):
    weights = g.weight(32, channels, side, side, spread=1 / (side * channels**0.5))
    return g.Conv(x, weights, g.weight(32), pads=[side // 2] * 4, **settings)


def wide_convolutions(g):
    conv = partial(wide_conv, g)
    x = g.MaxPool(g.Relu(conv(g.input("B", 3, 12, 12), 3, 3)), kernel_shape=[2, 2], strides=[2, 2])
    inner = g.clip(conv(g.Relu(conv(x, 32, 3)), 1, 3, group=32), 0.0, 6.0)
    return [conv(g.Relu(conv(inner, 32, 1) + x), 32, 1)]


def wide_gated_convolutions(g):
    conv, silu = partial(wide_conv, g), ACTIVATIONS["silu"]
    kept, worked = g.split(silu(g, conv(g.input("B", 4, 6, 6), 4, 3)), 1, 16, 16)
    x = g.Concat(kept, g.LeakyRelu(conv(worked, 16, 1), alpha=0.1), axis=1)
    x = conv(g.Resize(x, None, np.float32([1, 1, 2, 2])), 48, 1)
    x = conv(ACTIVATIONS["hard_swish"](g, x) * 1.1 + 0.05, 1, 3, group=32)
    x = x * g.HardSigmoid(conv(g.GlobalAveragePool(x), 32, 1))
    return [conv(g.Relu(conv(x, 32, 1)), 32, 1)]


FORMS = {
    "activations": activations,
    "epilogues_of_rows": epilogues("B"),
    "epilogues_of_sequences": epilogues("B", "S"),
    "gemm_with_settings": gemm_with_settings,
    "convolutions": convolutions,
    "folded_convolutions": folded_convolutions,
    "norms": norms,
    "rms_norms": rms_norms,
    "group_norm_of_rows": group_norm_of_rows,
    "group_norm_of_images": group_norm_of_images,
    "channels_last": channels_last,
    "padded_pools": padded_pools,
    "transposed_products": transposed_products,
    "attention_with_a_weak_fill": attention_with_a_weak_fill,
    "exp_sub_scale": exp_sub_scale,
    "attention_unmasked": attention(keys="L"),
    "attention_with_padding": attention("B", 1, 1, "S"),
    "attention_with_row_masks": attention("B", 1, "S", "L", keys="L"),
    "attention_with_head_masks": attention(1, 2, "S", "S"),
    "attention_with_one_mask": attention("S", "S"),
    "attention_with_every_mask": attention("B", 2, "S", "S"),
    "attention_without_heads": attention_without_heads,
    "grouped_attention_with_cache": grouped_attention_with_cache,
    "rotary": rotary,
    "one_hot_products": one_hot_products,
    "weights_before_quantizers": weights_before_quantizers,
    "encoder": lambda g: [encoder(g)],
    "encoder_of_first_token": lambda g: [g.Gather(encoder(g), 0, axis=1)],
    "rows_without_a_mask": long_padded_rows(lowest_padding),
    "rows_with_a_bias": long_padded_rows(
        lambda g, mask: lowest_padding(g, mask) + encoders.slopes(g, mask)
    ),
}
# Large enough for --precision to narrow.
WIDE_FORMS = {
    each.__name__: each
    for each in (
        wide_layers,
        wide_layers_of_rows,
        wide_layers_of_one_row,
        wide_tied_table,
        wide_layer_with_spikes,
        wide_turned_products,
        wide_float16_layers,
        wide_lstm,
        wide_convolutions,
        wide_gated_convolutions,
    )
}
# The forms that only a flag writes. They change results, so each is compared with itself.
FLAGGED = [
    ("encoder", {"skip_padding": True}),
    *(("wide_layers", {"precision": each}) for each in ("fp16", "int8", "int8-dynamic")),
    *(("wide_layers", {"precision": each}) for each in ("int4", "mixed-fp16")),
    ("wide_layers_of_rows", {"precision": "int8-dynamic"}),
    ("wide_layers_of_one_row", {"precision": "int8-dynamic"}),
    *(("wide_tied_table", {"precision": each}) for each in ("int8-dynamic", "int4")),
    ("wide_turned_products", {"precision": "int8-dynamic"}),
    ("wide_float16_layers", {"precision": "int8-dynamic"}),
    ("wide_lstm", {"precision": "int8-dynamic"}),
    ("encoder", {"precision": "mixed-fp16"}),
    # Those with a budget are given inputs. The last two mix their channels.
    ("wide_layers", {"precision": "int8-static", "max_error": 0.2}),
    ("wide_convolutions", {"precision": "int8-static", "max_error": 0.2}),
    ("wide_gated_convolutions", {"precision": "int8-static", "max_error": 0.2}),
    ("wide_turned_products", {"precision": "int8-static", "max_error": 0.2}),
    ("wide_layer_with_spikes", {"precision": "int8-dynamic", "max_error": 0.0075}),
    ("wide_tied_table", {"precision": "int4", "max_error": 0.3}),
]


def form(name, opset=14, dtype=np.float32):
    """The model and its feed."""
    g = Graph(opset, dtype)
    model = g.model(*(FORMS | WIDE_FORMS)[name](g), sizes=SIZES)
    return model, g.feeds(SIZES)[0]
