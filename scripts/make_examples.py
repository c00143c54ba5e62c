"""Write the example models. Their weights are random, and the same on every run.

python scripts/make_examples.py [OUT_DIR]
"""

import math
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from example_builder import Builder
from onnx import TensorProto

WIDTH, HEADS, LAYERS, VOCABULARY, POSITIONS = 64, 4, 2, 256, 512
HEAD_SIZE, HIDDEN, KV_HEADS = WIDTH // HEADS, 2 * WIDTH, 2
LOWEST = float(np.finfo(np.float32).min)
TOKENS = ["batch", "sequence"]


def layer_norm(b: Builder, name: str, x: str) -> str:
    with b.scope(name):
        centred = b.op("Sub", x, b.op("ReduceMean", x, axes=[-1]))
        variance = b.op("ReduceMean", b.op("Pow", centred, 2.0), axes=[-1])
        normal = b.op("Div", centred, b.op("Sqrt", b.op("Add", variance, 1e-12)))
        scaled = b.op("Mul", normal, b.weight("weight", WIDTH, mean=1))
        return b.op("Add", scaled, b.weight("bias", WIDTH))


def gelu(b: Builder, x: str) -> str:
    gate = b.op("Add", b.op("Erf", b.op("Div", x, math.sqrt(2))), 1.0)
    return b.op("Mul", b.op("Mul", x, gate), 0.5)


def encoder_layer(b: Builder, x: str, bias: str) -> str:
    with b.scope("attention"):
        q, k, v = (b.linear(name, x, WIDTH, WIDTH) for name in ("query", "key", "value"))
        q, v = b.split_heads(q, HEADS, HEAD_SIZE), b.split_heads(v, HEADS, HEAD_SIZE)
        k = b.split_heads(k, HEADS, HEAD_SIZE, perm=(0, 2, 3, 1))
        scores = b.op("Div", b.op("MatMul", q, k), math.sqrt(HEAD_SIZE))
        weights = b.op("Softmax", b.op("Add", scores, bias), axis=-1)
        context = b.merge_heads(b.op("MatMul", weights, v), WIDTH)
        x = layer_norm(b, "norm", b.op("Add", b.linear("output", context, WIDTH, WIDTH), x))
    with b.scope("feed_forward"):
        hidden = gelu(b, b.linear("up", x, WIDTH, HIDDEN))
        return layer_norm(b, "norm", b.op("Add", b.linear("down", hidden, HIDDEN, WIDTH), x))


def encoder(b: Builder) -> str:
    ids = b.input("input_ids", TOKENS, TensorProto.INT64)
    mask = b.input("attention_mask", TOKENS, TensorProto.INT64)
    keep = b.op("Cast", b.op("Unsqueeze", b.op("Unsqueeze", mask, [1]), [2]), to=TensorProto.FLOAT)
    bias = b.op("Mul", b.op("Sub", 1.0, keep), LOWEST)
    with b.scope("embeddings"):
        positions = b.op("Slice", [list(range(POSITIONS))], [0], b.shape(b.dim(ids, 1)), [1], [1])
        words = b.op("Gather", b.weight("words", VOCABULARY, WIDTH), ids)
        places = b.op("Gather", b.weight("positions", POSITIONS, WIDTH), positions)
        x = layer_norm(b, "norm", b.op("Add", words, places))
    for index in range(LAYERS):
        with b.scope(f"layer.{index}"):
            x = encoder_layer(b, x, bias)
    return x


def tiny_bert(b: Builder) -> None:
    b.output(encoder(b), "last_hidden_state", [*TOKENS, WIDTH])


def tiny_classifier(b: Builder) -> None:
    first_token = b.op("Gather", encoder(b), 0, axis=1)
    pooled = b.op("Tanh", b.gemm("pooler", first_token, WIDTH, WIDTH))
    b.output(b.gemm("classifier", pooled, WIDTH, 3), "logits", ["batch", 3])


def rms_norm(b: Builder, name: str, x: str) -> str:
    with b.scope(name):
        mean_square = b.op("ReduceMean", b.op("Pow", x, 2.0), axes=[-1])
        inverse = b.op("Div", 1.0, b.op("Sqrt", b.op("Add", mean_square, 1e-6)))
        return b.op("Mul", b.weight("weight", WIDTH, mean=1), b.op("Mul", x, inverse))


def rotary_tables(b: Builder, positions: str) -> tuple[str, str]:
    frequencies = b.initializer("frequencies", 1e4 ** -(np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE))
    steps = b.op("Cast", b.op("Unsqueeze", positions, [2]), to=TensorProto.FLOAT)
    half = b.op("Mul", steps, frequencies)
    angles = b.op("Concat", half, half, axis=-1)
    return b.op("Unsqueeze", b.op("Cos", angles), [1]), b.op("Unsqueeze", b.op("Sin", angles), [1])


def rotate(b: Builder, x: str, cos: str, sin: str) -> str:
    low = b.op("Slice", x, [0], [HEAD_SIZE // 2], [3], [1])
    high = b.op("Slice", x, [HEAD_SIZE // 2], [np.iinfo(np.int64).max], [3], [1])
    turned = b.op("Concat", b.op("Neg", high), low, axis=-1)
    return b.op("Add", b.op("Mul", x, cos), b.op("Mul", turned, sin))


def repeat_heads(b: Builder, x: str) -> str:
    batch, length = b.dim(x, 0), b.dim(x, 2)
    grouped = b.shape(batch, KV_HEADS, HEADS // KV_HEADS, length, HEAD_SIZE)
    repeated = b.op("Expand", b.op("Unsqueeze", x, [2]), grouped)
    return b.op("Reshape", repeated, b.shape(batch, HEADS, length, HEAD_SIZE))


def causal_bias(b: Builder, ids: str, mask: str, past: str) -> str:
    seen = b.dim(past, 2)
    total = b.op("Add", seen, b.dim(ids, 1))
    queries = b.op("Unsqueeze", b.op("Range", seen, total, 1), [1])
    earlier = b.op("LessOrEqual", b.op("Range", 0, total, 1), queries)
    real = b.op("Cast", b.op("Unsqueeze", mask, [1, 2]), to=TensorProto.BOOL)
    return b.op("Where", b.op("And", earlier, real), 0.0, LOWEST)


def cached_attention(
    b: Builder, x: str, past: list[str], bias: str, tables: tuple[str, str]
) -> tuple[str, list[str]]:
    def project(name: str, heads: int) -> str:
        flat = b.linear(name, x, WIDTH, heads * HEAD_SIZE, bias=False)
        return b.split_heads(flat, heads, HEAD_SIZE)

    q = rotate(b, project("query", HEADS), *tables)
    k = b.op("Concat", past[0], rotate(b, project("key", KV_HEADS), *tables), axis=-2)
    v = b.op("Concat", past[1], project("value", KV_HEADS), axis=-2)
    product = b.op("MatMul", q, b.op("Transpose", repeat_heads(b, k), perm=[0, 1, 3, 2]))
    weights = b.op("Softmax", b.op("Add", b.op("Mul", product, HEAD_SIZE**-0.5), bias), axis=-1)
    context = b.merge_heads(b.op("MatMul", weights, repeat_heads(b, v)), WIDTH)
    return b.linear("output", context, WIDTH, WIDTH, bias=False), [k, v]


def gated_feed_forward(b: Builder, x: str) -> str:
    gate, up = (b.linear(name, x, WIDTH, HIDDEN, bias=False) for name in ("gate", "up"))
    hidden = b.op("Mul", b.op("Mul", gate, b.op("Sigmoid", gate)), up)
    return b.linear("down", hidden, HIDDEN, WIDTH, bias=False)


def tiny_decoder(b: Builder) -> None:
    ids = b.input("input_ids", TOKENS, TensorProto.INT64)
    mask = b.input("attention_mask", ["batch", "total"], TensorProto.INT64)
    positions = b.input("position_ids", TOKENS, TensorProto.INT64)
    slots = [f"{index}.{kind}" for index in range(LAYERS) for kind in ("key", "value")]
    pasts = [b.input(f"past_key_values.{s}", ["batch", KV_HEADS, "past", HEAD_SIZE]) for s in slots]
    with b.scope("mask"):
        bias = causal_bias(b, ids, mask, pasts[0])
    with b.scope("rotary"):
        tables = rotary_tables(b, positions)
    x = b.op("Gather", b.weight("words", VOCABULARY, WIDTH, spread=1), ids)
    presents = []
    for index in range(LAYERS):
        with b.scope(f"layer.{index}/attention"):
            past = pasts[2 * index : 2 * index + 2]
            attended, present = cached_attention(b, rms_norm(b, "norm", x), past, bias, tables)
            x = b.op("Add", x, attended)
        with b.scope(f"layer.{index}/feed_forward"):
            x = b.op("Add", x, gated_feed_forward(b, rms_norm(b, "norm", x)))
        presents += present
    logits = b.linear("head", rms_norm(b, "norm", x), WIDTH, VOCABULARY, bias=False)
    b.output(logits, "logits", [*TOKENS, VOCABULARY])
    for slot, value in zip(slots, presents, strict=True):
        b.output(value, f"present.{slot}", ["batch", KV_HEADS, "total", HEAD_SIZE])


def tiny_convnet(b: Builder) -> None:
    x = b.input("image", ["batch", 3, 32, 32])
    for index, (into, out) in enumerate([(3, 16), (16, 32), (32, 32)]):
        with b.scope(f"block.{index}"):
            kernel = b.weight("weight", out, into, 3, 3, spread=(9 * into) ** -0.5)
            x = b.op("Conv", x, kernel, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
            means = {"scale": 1, "shift": 0, "mean": 0, "variance": 1}
            statistics = [b.weight(name, out, mean=mean) for name, mean in means.items()]
            x = b.op("Relu", b.op("BatchNormalization", x, *statistics, epsilon=1e-5))
    features = b.op("Flatten", b.op("GlobalAveragePool", x))
    hidden = b.op("Relu", b.gemm("hidden", features, 32, 64))
    b.output(b.gemm("classifier", hidden, 64, 10), "logits", ["batch", 10])


EXAMPLES: list[Callable[[Builder], None]] = [tiny_bert, tiny_classifier, tiny_decoder, tiny_convnet]


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for example in EXAMPLES:
        builder = Builder(seed=0)
        example(builder)
        path = folder / f"{example.__name__}.onnx"
        onnx.save(builder.model(example.__name__, opset=14), path)
        print(f"{path}: {path.stat().st_size / 1e3:.0f} kB")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "models")
