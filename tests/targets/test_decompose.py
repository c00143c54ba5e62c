"""`--target onnx` on contrib ops, against onnxruntime's own kernels for them."""

import numpy as np
import pytest

import onnxfuse
from tests.support import runtime
from tests.support.blocks import added_padding, cases, dense, encoder_layer
from tests.support.check import check, op_counts
from tests.support.graphs import Graph
from tests.support.judge import Original

INT32 = np.int32
SIZES = [{"B": 2, "S": 3, "L": 4, "P": 2}, {"B": 1, "S": 1, "L": 1, "P": 3}]

# Under the lower ceiling, the newer standard ops come back as plain arithmetic.
ceilings = pytest.mark.parametrize("opset", [17, 23])


def decompose(g, outputs, opset=23, sizes=SIZES):
    model, _ = check(g, outputs, None, sizes=sizes, target="onnx", opset=opset)
    assert [op for op in op_counts(model) if "." in op or op.startswith("Simplified")] == []


def ids(g, limit, *shape, dtype=INT32, low=0):
    return g.input(*shape, dtype=dtype, fill=lambda rng, sizes: rng.integers(low, limit, sizes))


def hidden(g, length="S"):
    return g.input("B", length, 8)


def vectors(g, count):
    return [g.weight(8) for _ in range(count)]


@ceilings
@cases(
    gelu=lambda g: g.op("ms.Gelu", hidden(g)),
    bias_gelu=lambda g: g.op("ms.BiasGelu", hidden(g), g.weight(8)),
    fast_gelu=lambda g: g.op("ms.FastGelu", hidden(g), g.weight(8)),
    quick_gelu=lambda g: g.op("ms.QuickGelu", hidden(g)),
    simplified_norm=lambda g: g.SimplifiedLayerNormalization(hidden(g), g.weight(8), stash_type=1),
    skip_norm=lambda g: g.op("ms.SkipLayerNormalization", hidden(g), hidden(g), *vectors(g, 3)),
    skip_norm_with_sum=lambda g: g.op(
        "ms.SkipLayerNormalization", hidden(g), g.input(1, "S", 8), *vectors(g, 3), outputs=4
    )[::3],
    skip_simplified_norm=lambda g: g.op(
        "ms.SkipSimplifiedLayerNormalization",
        hidden(g),
        hidden(g),
        *vectors(g, 2),
        epsilon=0.1,
        outputs=4,
    )[::3],
    embedding=lambda g: g.op(
        "ms.EmbedLayerNormalization",
        *(ids(g, 9, "B", "S"), ids(g, 2, "B", "S")),
        *(g.weight(9, 8), g.weight(6, 8), g.weight(2, 8), *vectors(g, 2)),
        g.mask("B", "S", dtype=INT32),
        outputs=3,
    ),
    embedding_with_positions=lambda g: g.op(
        "ms.EmbedLayerNormalization",
        *(ids(g, 9, "B", "S"), None, g.weight(9, 8), g.weight(6, 8), None, *vectors(g, 2)),
        *(None, ids(g, 6, 1, "S")),
        outputs=2,
    ),
)
def test_activations_and_norms(case, opset):
    g = Graph()
    decompose(g, case(g), opset)


@cases(
    scaled={"alpha": 0.5},
    transposed={"transA": 1, "transB": 1},
    batch_moved={"transBatchA": 1, "transBatchB": 1, "transB": 1},
)
def test_fused_matmul(case):
    g = Graph()
    decompose(g, g.op("ms.FusedMatMul", g.input(3, 3, 3, 3), g.input(3, 3, 3, 3), **case))


@cases(
    relu={"activation": "Relu", "transB": 1, "alpha": 2.0, "beta": 0.5},
    leaky={"activation": "LeakyRelu", "activation_alpha": 0.3},
    hard_sigmoid={"activation": "HardSigmoid", "activation_alpha": 0.3, "activation_beta": 0.4},
    selu={"activation": "Selu", "activation_alpha": 1.5, "activation_gamma": 0.9},
)
def test_fused_gemm(case):
    g = Graph()
    decompose(g, g.op("ms.FusedGemm", g.input("B", 8), g.weight(8, 8), g.weight(8), **case))


@cases(
    relu={"activation": "Relu"},
    leaky={"activation": "LeakyRelu", "activation_params": [0.3]},
    clip={"activation": "Clip", "activation_params": [-0.2, 0.4]},
    hard_swish={"activation": "HardSwish", "activation_params": [1 / 6, 0.5]},
)
def test_fused_conv_with_a_residual(case):
    g = Graph()
    x = g.input("B", 2, 4, 4)
    decompose(
        g, g.op("ms.FusedConv", x, g.weight(2, 2, 3, 3), g.weight(2), x, pads=[1] * 4, **case)
    )


def multi_head(g, *extra, length="L", **settings):
    inputs = [hidden(g)]
    # A shared name would not show that there are as many keys as queries.
    inputs += [op(inputs[0]) if length == "S" else hidden(g, length) for op in (g.Sin, g.Cos)]
    return g.op("ms.MultiHeadAttention", *inputs, *extra, num_heads=2, **settings)


def past(g, heads=2, size=4):
    return [g.input("B", heads, "P", size) for _ in range(2)]


def projecting(g, *extra, width=24, **settings):
    inputs = hidden(g), g.weight(8, width), g.weight(width)
    return g.op("ms.Attention", *inputs, *extra, num_heads=2, **settings)


@ceilings
@cases(
    plain=multi_head,
    bias=lambda g: multi_head(g, g.weight(24), scale=0.3),
    padding=lambda g: multi_head(g, None, g.mask("B", "L", dtype=INT32), mask_filter_value=-9.0),
    lengths=lambda g: multi_head(g, None, ids(g, 2, "B", low=1)),
    attention_bias=lambda g: multi_head(g, None, None, g.input(1, 2, "S", "L")),
    causal=lambda g: multi_head(g, length="S", unidirectional=1),
    causal_with_padding=lambda g: multi_head(
        g, None, g.mask("B", "S", dtype=INT32), length="S", unidirectional=1
    ),
    cache=lambda g: multi_head(g, *[None] * 3, *past(g), length="S", unidirectional=1, outputs=3),
    split_keys=lambda g: g.op(
        "ms.MultiHeadAttention", hidden(g), *past(g), g.weight(24), num_heads=2
    ),
    projecting=projecting,
    projecting_with_padding=lambda g: projecting(g, g.mask("B", "S", dtype=INT32)),
    projecting_with_lengths=lambda g: projecting(g, ids(g, 2, "B", low=1)),
    projecting_unevenly=lambda g: projecting(g, width=20, qkv_hidden_sizes=[4, 4, 12]),
    projecting_with_cache=lambda g: projecting(
        g, None, g.input(2, "B", 2, "P", 4), unidirectional=1, outputs=2
    ),
)
def test_attention(case, opset):
    g = Graph()
    decompose(g, case(g), opset)


@ceilings
@pytest.mark.parametrize("interleaved", [0, 1])
@cases(
    merged=(("B", "S", 8), ("B", "S"), 2, {}),
    split=(("B", 2, "S", 4), ("B", "S"), 2, {}),
    offset=(("B", "S", 8), (1,), 2, {}),
    partial=(("B", "S", 8), ("B", "S"), 1, {"rotary_embedding_dim": 2, "num_heads": 2}),
)
def test_rotary(case, interleaved, opset):
    (shape, positions, half, settings), g = case, Graph()
    inputs = (
        g.input(*shape),
        ids(g, 5, *positions, dtype=np.int64),
        g.weight(9, half),
        g.weight(9, half),
    )
    decompose(g, g.op("ms.RotaryEmbedding", *inputs, interleaved=interleaved, **settings), opset)


@ceilings
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("rotary", [0, 1])
def test_grouped_query_attention(rotary, packed, opset):
    g = Graph()
    x, cache = g.input("B", "S", 128 if packed else 64), past(g, size=16)
    others = [None if packed else g.input("B", "S", 32) for _ in range(2)]
    total = g.cast(g.size(x, 1) + g.size(cache[0], 2), INT32)
    lengths = g.Expand(total - INT32(1), g.sizes(g.size(x, 0)))
    tables = [g.weight(9, 8) for _ in range(2 * rotary)]
    settings = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": rotary, "outputs": 3}
    outputs = g.op(
        "ms.GroupQueryAttention", x, *others, *cache, lengths, total, *tables, **settings
    )
    sizes = [{"B": 2, "S": 3, "P": 0}, {"B": 2, "S": 1, "P": 3}, {"B": 1, "S": 2, "P": 2}]
    decompose(g, outputs, opset, sizes)


def test_causal_attention_across_lengths_is_exact_or_refused():
    """With more keys than queries and no past, the kernel follows neither usual alignment."""
    g = Graph()
    original = Original(g.model(multi_head(g, unidirectional=1)), g.feeds(SIZES))
    try:
        result, _ = onnxfuse.optimize(original.model, target="onnx", verify=False)
    except onnxfuse.InputError as error:
        assert "MultiHeadAttention" in str(error)
    else:
        actual = runtime.run(result, original.feeds)
        assert runtime.first_difference(original.expected, actual) is None


@pytest.mark.parametrize("first", ["fused", "ort"])
def test_our_own_output_comes_back_as_standard_ops(first):
    g = Graph()
    mask = added_padding(g, g.mask("B", "S"))
    y = g.Relu(dense(g, g.Gather(encoder_layer(g, hidden(g), lambda s: s + mask), 0, axis=1)))
    model, _ = check(g, y, None, target=first)
    result, _ = Original(model, g.feeds()).optimize(target="onnx")
    counts = op_counts(result)
    assert (counts["Attention"], counts["LayerNormalization"], counts["Gelu"]) == (1, 2, 1)


@cases(
    unknown=(lambda g: g.op("ms.Inverse", g.input(3, 3)), r"Inverse.*no standard form"),
    statistics=(
        lambda g: g.op("ms.SkipLayerNormalization", hidden(g), hidden(g), g.weight(8), outputs=3)[
            1
        ],
        r"SkipLayerNormalization.*is read",
    ),
)
def test_an_op_with_no_standard_form_is_an_error(case):
    (build, message), g = case, Graph()
    with pytest.raises(onnxfuse.InputError, match=message):
        onnxfuse.optimize(g.model(build(g)), target="onnx", verify=False)
