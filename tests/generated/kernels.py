"""Ops that come fused already: those of the newest opsets, and onnxruntime's own."""

import numpy as np


def _heads(g, x, count, size):
    return g.transpose(g.reshape(g.dense(x, g.width, count * size), 0, 0, count, size), 0, 2, 1, 3)


def _square_mask(g, x):
    """Of shape [batch, 1, length, length], and true for the keys that count."""
    keys = g.cast(g.unsqueeze(g.padding, 1, 2), bool)
    return g.Expand(keys, g.sizes(g.size(x, 1), g.size(x, 1)))


def _attention(g, x):
    heads, size = g.pick(1, 2, 4), g.pick(2, 4)
    shared = g.pick(heads, 1)
    optional = {"is_causal": 1, "scale": 0.3, "softcap": g.pick(0.0, 2.0), "softmax_precision": 1}
    if g.opset >= 25:
        optional |= {name: g.pick(-1, 0, 2) for name in ("left_window_size", "right_window_size")}
    settings = {name: value for name, value in optional.items() if g.chance(0.3)}
    mask = g.either(
        list, lambda: [_square_mask(g, x)], lambda: [g.Where(_square_mask(g, x), 0.0, -4.0)]
    )
    if g.chance(0.5):
        inputs = (g.dense(x, g.width, count * size) for count in (heads, shared, shared))
        y = g.Attention(*inputs, *mask, q_num_heads=heads, kv_num_heads=shared, **settings)
    else:
        y = g.Attention(
            *(_heads(g, x, n, size) for n in (heads, shared, shared)), *mask, **settings
        )
        y = g.reshape(g.transpose(y, 0, 2, 1, 3), 0, 0, heads * size)
    return g.dense(y, heads * size, g.width)


def _rotary(g, x, op):
    ids = g.Expand(g.Range(0, g.size(x, 1), 1), g.sizes(g.size(x, 0), 1))
    turned = g.pick(0, 2) if g.width > 4 else 0
    tables = [g.weight(8, (turned or g.width // 2) // 2) for _ in range(2)]
    inputs = (ids, *tables) if op.startswith("ms.") else (*tables, ids)
    return g.op(op, x, *inputs, num_heads=2, interleaved=g.pick(0, 1), rotary_embedding_dim=turned)


def _multi_head(g, x):
    inputs = [g.dense(x, g.width, g.width) for _ in range(3)]
    inputs.append(g.weight(3 * g.width) if g.chance(0.4) else None)
    inputs.append(g.cast(g.padding, np.int32) if g.chance(0.4) else None)
    inputs.append(g.Where(_square_mask(g, x), 0.0, -4.0) if g.chance(0.4) else None)
    settings = {"num_heads": g.pick(1, 2), "scale": g.pick(0.0, 0.3), "mask_filter_value": -8.0}
    return g.op("ms.MultiHeadAttention", *inputs, **settings)


def _rows(g, count):
    return [g.weight(g.width, mean=0.5) for _ in range(count)]


def _contrib(g, x):
    def flat_product():
        inputs = g.reshape(x, -1, g.width), g.weight(g.width, g.width), *_rows(g, g.pick(0, 1))
        settings = {"activation": g.pick("Relu", "Tanh"), "transB": g.pick(0, 1), "alpha": 0.5}
        return g.Reshape(g.op("ms.FusedGemm", *inputs, **settings), g.Shape(x))

    def skip_norm(op, *counts):
        return g.op(op, x, g.Tanh(x), *_rows(g, g.pick(*counts)), epsilon=1e-2)

    return [
        lambda: g.op(g.pick("ms.Gelu", "ms.FastGelu", "ms.QuickGelu"), x),
        lambda: g.op(g.pick("ms.BiasGelu", "ms.FastGelu"), x, *_rows(g, 1)),
        lambda: skip_norm("ms.SkipLayerNormalization", 1, 2, 3),
        lambda: skip_norm("ms.SkipSimplifiedLayerNormalization", 1, 2),
        lambda: g.op("ms.FusedMatMul", x, g.weight(g.width, g.width), alpha=0.5, transB=1),
        flat_product,
        lambda: _multi_head(g, x),
        lambda: _rotary(g, x, "ms.RotaryEmbedding"),
    ]


def kernel(g, x):
    choices = _contrib(g, x) if g.dtype == np.float32 else [lambda: g.Tanh(x)]
    if g.opset >= 23:
        scale = g.pick((g.width,), (1, 1, g.width), (1,))
        choices += [lambda: g.RMSNormalization(x, g.weight(*scale, mean=1), epsilon=1e-2)] * 2
    if g.opset >= 23 and not g.is_double:
        choices += [lambda: _attention(g, x)] * 6 + [lambda: _rotary(g, x, "RotaryEmbedding")]
    if g.opset == 24 and g.dtype == np.float32:
        choices.append(lambda: g.Swish(x, alpha=g.pick(1.0, 0.5)))
    return g.either(*choices)
