"""Random nodes of each op that has a kernel: every attribute and optional input, in combination."""

import random

import numpy as np
import onnx
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from tests.support import runtime
from tests.support.graphs import Graph, element_type

INT32, INT64, UINT8 = np.int32, np.int64, np.uint8
REFUSALS = (
    errors.Fail,
    errors.InvalidArgument,
    errors.InvalidGraph,
    errors.NotImplemented,
    errors.RuntimeException,
)
DRAWS = {}
# tests/rules/test_gated.py holds these against their definitions.
WITHOUT_CPU_KERNELS = ("SwiGLU", "ms.SwiGLU", "ms.BiasSplitGelu")


class Draw(Graph):
    """A graph of one node. Its sizes B, S, L and P are fixed in some draws and named in others."""

    def __init__(self, op, seed, *, empty=True):
        self.random = random.Random(f"{op} {seed}")
        super().__init__(24, self.pick(np.float32, np.float32, np.float16), seed)
        lengths = (1, 1, 2, 2, 3, 3, 4, *[0] * empty)
        self.size_of = {name: self.pick(*lengths) for name in "BSLP"}
        self.is_dynamic, self.kind = self.pick(True, False), op
        self.results = DRAWS[op](self)

    def pick(self, *choices):
        return self.random.choice(choices)

    def maybe(self, make):
        return make() if self.pick(True, False) else None

    def filled(self, name):
        """The kernel would crash if this size were 0."""
        self.size_of[name] = self.size_of[name] or 1

    def x(self, *shape, **more):
        return self.input(
            *(d if self.is_dynamic else self.size_of.get(d, d) for d in shape), **more
        )

    def ids(self, limit, *shape, dtype=INT64, low=0):
        return self.x(*shape, dtype=dtype, fill=lambda rng, n: rng.integers(low, limit, n))

    def bytes(self, *shape, dtype=UINT8):
        return self.ids(60, *shape, dtype=dtype)

    def scale(self, *shape, dtype=np.float32):
        return self.const(self.rng.uniform(0.01, 0.05, shape), dtype)

    def zero(self, *shape, dtype=UINT8):
        return self.const(self.rng.integers(1, 7, shape), dtype)

    def node(self, *inputs, outputs=1, **choices):
        """An attribute that is given as a tuple is drawn from it. None leaves it out."""
        inputs = list(inputs)
        while inputs[-1] is None:
            inputs.pop()
        drawn = {k: self.pick(*v) if isinstance(v, tuple) else v for k, v in choices.items()}
        results = self.op(self.kind, *inputs, outputs=outputs, **drawn)
        return results if outputs > 1 else [results]

    def untyped(self):
        """The model, with nothing declared of its outputs."""
        inputs = [
            helper.make_tensor_value_info(name, element_type(dtype), shape)
            for name, (shape, dtype, _) in self.inputs.items()
        ]
        outputs = [onnx.ValueInfoProto(name=value.name) for value in self.results]
        graph = helper.make_graph(self.nodes, "draw", inputs, outputs, self.initializers)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=13)


def runnable(op, count, **settings):
    """Those of the first draws that the kernel accepts, each with its results as `expected`."""
    for seed in range(count):
        g = Draw(op, seed, **settings)
        try:
            g.expected = runtime.run(g.untyped(), g.feeds([g.size_of]))
        except REFUSALS:
            continue
        yield g


def draws(ops):
    return lambda draw: DRAWS.update(dict.fromkeys(ops.split(), draw))


FLAG, SCALES, EPSILONS = (None, 0, 1), (None, 0.3), (None, 0.5)


@draws("Gelu HardSwish Swish ms.Gelu ms.QuickGelu ms.BiasGelu ms.FastGelu")
def _activation(g):
    settings = {
        "Gelu": {"approximate": (None, "none", "tanh")},
        "Swish": {"alpha": SCALES},
        "ms.QuickGelu": {"alpha": (None, 1.0, -0.5)},
    }
    width = g.pick(1, 8)
    biased = g.kind == "ms.BiasGelu" or (g.kind == "ms.FastGelu" and g.pick(True, False))
    x = g.x(*g.pick((), ("B", "S")), width, fill=lambda rng, n: rng.uniform(-5, 5, n))
    return g.node(x, g.weight(width) if biased else None, **settings.get(g.kind, {}))


@draws("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _norm(g):
    shapes = ((4,), (4,), (1,), (), ("S", 4), ("S", 1), (1, 1, 4), ("B", 1, 4), ("B", "S", 4))
    mixed = g.kind == "SimplifiedLayerNormalization" and g.pick(0, 0, 1)
    scale = g.x(*g.pick(*shapes), dtype=np.float32 if mixed else None)
    bias = g.maybe(lambda: g.x(*g.pick(*shapes))) if g.kind == "LayerNormalization" else None
    settings = {"axis": (None, -1, 2, 1, -2, 0), "stash_type": (None, 1, 10, 11, 16)}
    return g.node(g.x("B", "S", 4), scale, bias, epsilon=EPSILONS, **settings)


@draws("ms.SkipLayerNormalization ms.SkipSimplifiedLayerNormalization")
def _skip_norm(g):
    x = g.x(*g.pick(("B", "S"), ("B", "S"), ("S",)), 8)
    g.filled("L")
    skip = g.x(*g.pick(("B", "S"), (1, "S"), ("S",), ("L", "S")), 8)
    more = [g.maybe(lambda: g.weight(8)) for _ in range(1 if "Simplified" in g.kind else 2)]
    return g.node(x, skip, g.weight(8), *more, epsilon=EPSILONS, outputs=g.pick(1, 4))[::3]


@draws("ms.EmbedLayerNormalization")
def _embedding(g):
    segments = g.maybe(lambda: g.ids(2, "B", "S", dtype=INT32))
    return g.node(
        *(g.ids(9, "B", "S", dtype=INT32), segments, g.weight(9, 8), g.weight(6, 8)),
        *(segments and g.weight(2, 8), g.weight(8), g.weight(8)),
        g.maybe(lambda: g.ids(3, "B", "S", dtype=INT32)),
        g.maybe(lambda: g.ids(6, g.pick(1, "B"), "S", dtype=INT32)),
        epsilon=EPSILONS,
        mask_index_type=FLAG,
        outputs=g.pick(2, 3),
    )


@draws("ms.FusedMatMul ms.TransposeMatMul")
def _fused_matmul(g):
    shapes = ((3,), (3, 3), (3, 3, 3), (1, 3, 3), ("B", 3, 3), ("S", 3), (3, 3, 3, 3))
    flags = dict.fromkeys(("transBatchA", "transBatchB") * ("Fused" in g.kind), (None, *FLAG))
    a = g.pick(*shapes)
    b = g.pick(a, g.pick(*shapes))
    return g.node(g.x(*a), g.x(*b), alpha=SCALES, transA=FLAG, transB=FLAG, **flags)


@draws("ms.FusedGemm")
def _fused_gemm(g):
    names = "Relu Tanh Sigmoid Softplus Softsign LeakyRelu Elu Celu ThresholdedRelu Selu"
    g.dtype, flipped = np.dtype(np.float32), g.pick(*FLAG)
    return g.node(
        *(g.x(4, "B") if flipped else g.x("B", 4), g.weight(4, 4)),
        g.maybe(lambda: g.x(*g.pick((4,), (), ("B", 1), ("B", 4)))),
        activation=(*names.split(), "HardSigmoid"),
        **{"activation_alpha": 0.3, "activation_beta": 0.4, "activation_gamma": 0.9},
        **{"transA": flipped, "transB": FLAG, "alpha": SCALES, "beta": (None, 0.0, 0.5)},
    )


@draws("ms.FusedConv")
def _fused_conv(g):
    numbers = {"LeakyRelu": [0.3], "HardSigmoid": [0.3, 0.4], "Clip": [-0.2, 0.4]}
    numbers |= {"HardSwish": g.pick([1 / 6, 0.5], [0.3, 0.4])}
    name, groups = g.pick("Relu", "Tanh", "Sigmoid", *numbers), g.pick(None, 2)
    window = g.pick({"pads": [1] * 4}, {"auto_pad": "SAME_LOWER"}, {"pads": [2] * 4})
    window["dilations"] = [2, 2] if window.get("pads") == [2] * 4 else None
    strides = g.pick(None, [2, 2])
    return g.node(
        *(g.x("B", 2, 4, 4), g.weight(2, 1 if groups else 2, 3, 3), g.maybe(lambda: g.weight(2))),
        g.maybe(lambda: g.x("B", 2, *[2 if strides else 4] * 2)),
        **{"activation": name, "activation_params": numbers.get(name), "group": groups},
        **{"strides": strides, "kernel_shape": (None, [3, 3]), **window},
    )


@draws("RotaryEmbedding ms.RotaryEmbedding")
def _rotary(g):
    x, turned = g.x(*g.pick(("B", "S", 16), ("B", 2, "S", 8))), g.pick(None, 0, 4, 8)
    half = g.pick(4, (turned or 8) // 2, (turned or 4) // 2)
    settings = {"interleaved": FLAG, "num_heads": (None, 2, 2), "rotary_embedding_dim": turned}
    if g.kind == "RotaryEmbedding":
        ids = g.maybe(lambda: g.ids(9, "B", "S"))
        tables = [g.weight(9, half) if ids else g.x("B", "S", half) for _ in range(2)]
        return g.node(x, *tables, ids, **settings)
    ids = g.ids(5, *g.pick(("B", "S"), ("B", "S"), (1,), (), (1, 1)))
    settings |= {"scale": (None, 0.0, 1.0), "is_packed_batching": (None, 0)}
    return g.node(x, ids, g.weight(9, half), g.weight(9, half), **settings)


def _keys(g, new, *, past):
    """The number of all keys, as a size of its own."""
    g.size_of["T"] = g.size_of[new] + g.size_of["P"] * bool(past)
    return "T" if past else new


def _added_mask(g, heads, keys, ranks=(4,)):
    shape = (g.pick(1, "B"), g.pick(1, heads), g.pick("S", "S", "S", 1), keys)
    return shape[-g.pick(*ranks) :]


def _hiding(rng, shape):
    return np.where(rng.random(shape) < 0.4, -np.inf, rng.standard_normal(shape))


@draws("Attention")
def _attention(g):
    g.opset = g.pick(23, 24, 25)
    shared, width, past = g.pick(1, 2, 4), g.pick(4, 6), g.pick(True, False)
    parts = ((4, "S", 4), (shared, "L", 4), (shared, "L", width))
    is_split = g.pick(True, False)
    qkv = [g.x("B", n, s, d) if is_split else g.x("B", s, n * d) for n, s, d in parts]
    keys = _keys(g, "L", past=past)
    shape = _added_mask(g, 4, g.pick(keys, keys, keys, keys, 1), (2, 3, 4))
    mask = g.pick(
        None, {}, {"fill": _hiding}, {"dtype": bool, "fill": lambda r, n: r.random(n) < 0.6}
    )
    windows = ("left_window_size", "right_window_size") * (g.opset > 24)
    return g.node(
        *(*qkv, None if mask is None else g.x(*shape, **mask)),
        *(g.x("B", shared, "P", size) for size in (4, width) if past),
        **({} if is_split else {"q_num_heads": 4, "kv_num_heads": shared}),
        **dict.fromkeys(windows, (None, -1, 0, 1)),
        **{"scale": SCALES, "is_causal": FLAG, "softcap": (None, 0.0)},
        **{"softmax_precision": (None, 1, 10, 11, 16), "qk_matmul_output_mode": (None, 0, 3)},
        outputs=3 if past else g.pick(1, 3),
    )


def _padding(g, keys):
    shape = g.pick(("B",), ("B", keys), ("B", keys), ("B", "S", keys), ("B", 1), (1, keys))
    return g.ids(6 if len(shape) == 1 else 3, *shape, dtype=INT32, low=g.pick(0, 0, -1))


# Beside the default filter value, the scores of a hidden row would be mostly rounding.
_CONTRIB = {"num_heads": 2, "scale": (*SCALES, 0.0), "mask_filter_value": -2.0}


@draws("ms.MultiHeadAttention")
def _multi_head(g):
    g.dtype, new, width = np.dtype(np.float32), g.pick("S", "L"), g.pick(4, 4, 6)
    is_split, past = g.pick(0, 0, 1), g.pick(0, 0, 1)
    g.filled("L")
    keys = _keys(g, new, past=past)
    return g.node(
        g.x("B", "S", 8),
        *(g.x("B", 2, new, size) if is_split else g.x("B", new, 2 * size) for size in (4, width)),
        *(g.maybe(lambda: g.weight(16 + 2 * width)), g.maybe(lambda: _padding(g, keys))),
        g.maybe(lambda: g.x(*_added_mask(g, 2, keys))),
        *(g.x("B", 2, "P", size) for size in (4, width) if past),
        **{"unidirectional": FLAG, "outputs": g.pick(1, 3, 3), **_CONTRIB},
    )


@draws("ms.Attention")
def _projecting(g):
    sizes, past = g.pick(None, None, [4, 4, 12]), g.pick(0, 0, 1)
    width, keys = sum(sizes or [24]), _keys(g, "S", past=past)
    return g.node(
        *(g.x("B", "S", 8), g.weight(8, width), g.weight(width)),
        *(g.maybe(lambda: _padding(g, keys)), g.x(2, "B", 2, "P", 4) if past else None),
        g.maybe(lambda: g.x(*_added_mask(g, 2, keys))),
        **{"do_rotary": (None, 0), "past_present_share_buffer": (None, 0), **_CONTRIB},
        **{"qkv_hidden_sizes": sizes, "rotary_embedding_dim": (None, 32), "unidirectional": FLAG},
        outputs=2 if past else g.pick(1, 1, 2),
    )


@draws("ms.GroupQueryAttention")
def _grouped(g):
    g.filled("B")
    shared, packed, past, rotary = g.pick(1, 2), g.pick(0, 1), g.pick(0, 1, 1), g.pick(*FLAG, 1)
    sizes = g.size_of
    # The past may be a buffer with room to spare, and sequences may be shorter than the longest.
    total = sizes["T"] = sizes["S"] + past * g.pick(sizes["P"], g.random.randint(0, sizes["P"]))
    least = sizes["S"] if total > sizes["S"] else 1
    lengths = [g.pick(total, g.random.randint(min(least, total), total)) for _ in range(sizes["B"])]
    half = g.pick(16, 8)
    inert = dict.fromkeys(("qk_output", "kv_cache_bit_width", "sliding_window_cache"), (None, 0))
    inert |= dict.fromkeys(("k_quant_type", "v_quant_type"), (None, "NONE"))
    inert |= dict.fromkeys(("q_norm_epsilon", "k_norm_epsilon", "qk_norm_epsilon"), EPSILONS)
    inert |= {
        "softcap": (None, 0.0),
        "smooth_softmax": (None, 0, -1),
        "local_window_size": (None, -1),
    }
    return g.node(
        g.x("B", "S", 32 * (2 + 2 * shared * packed)),
        *(None if packed else g.x("B", "S", 32 * shared) for _ in range(2)),
        *(g.x("B", shared, "P", 32) if past else None for _ in range(2)),
        g.x("B", dtype=INT32, fill=lambda *_: np.array(lengths) - 1),
        g.x(*g.pick((), (1,)), dtype=INT32, fill=lambda _, n: np.full(n, total)),
        *(g.weight(12, half) if rotary else None for _ in range(2)),
        g.maybe(lambda: g.ids(5, "B", g.pick("S", "T"))),
        g.maybe(lambda: g.x(*_added_mask(g, 2, "T"))),
        **{"num_heads": 2, "kv_num_heads": shared, "scale": SCALES, "causal": FLAG, **inert},
        **{"do_rotary": rotary, "rotary_interleaved": FLAG, "outputs": 3},
    )


@draws("ms.Trilu")
def _trilu(g):
    return g.node(g.x("B", "S", "L"), g.maybe(lambda: g.ids(3, low=-2)), upper=FLAG)


@draws("ms.GatherND")
def _gather_nd(g):
    return g.node(g.x(3, 3, "S"), g.ids(3, "B", g.pick(1, 2), dtype=g.pick(INT32, INT64), low=-3))


@draws("ms.QuantizeLinear ms.DequantizeLinear QuantizeLinear DequantizeLinear")
def _quantization(g):
    nibbles = (helper.tensor_dtype_to_np_dtype(each) for each in (21, 22))
    dtype, shape = g.pick(UINT8, np.int8, np.uint16, np.int16, *nibbles), g.pick((), (1,), (4,))
    x = g.zero(2, 4, 4, dtype=dtype) if "Deq" in g.kind else g.x("B", 4, 4)
    inputs = x, g.scale(*shape, dtype=g.dtype), g.maybe(lambda: g.zero(*shape, dtype=dtype))
    (y,) = g.node(*inputs, axis=(None, 1, -1))
    # onnxruntime returns no 4-bit array.
    return [g.cast(y, np.float32) if np.dtype(dtype).kind not in "iu" else y]


@draws("MatMulInteger ms.MatMulIntegerToFloat ms.DynamicQuantizeMatMul ms.MatMulInteger16")
def _integer_product(g):
    rows, columns = g.pick(("S",), ("B", "S")), g.pick((), (1,), (3,))
    dtype = np.int16 if "16" in g.kind else g.pick(UINT8, np.int8)
    b, b_zero = g.bytes(4, 3, dtype=dtype), g.maybe(lambda: g.zero(*columns, dtype=dtype))
    bias = g.maybe(lambda: g.scale(3))
    if "Dynamic" in g.kind:
        return g.node(g.x(*rows, 4, dtype=np.float32), b, g.scale(*columns), b_zero, bias)
    a = g.bytes(*rows, 4, dtype=np.int16 if "16" in g.kind else UINT8)
    if "Float" not in g.kind:
        return g.node(a, b)
    a_scale = g.x(*g.pick((), (1,), (*rows, 1)), dtype=np.float32)
    return g.node(a, b, a_scale, g.scale(*columns), g.maybe(g.zero), b_zero, bias)


def _quantized(g, *shape):
    return g.bytes(*shape), g.scale(), g.zero()


@draws("ms.QGemm")
def _quantized_gemm(g):
    flipped, result = g.pick(*FLAG), g.maybe(lambda: (g.scale(), g.zero())) or ()
    a, b = _quantized(g, *((4, "B") if flipped else ("B", 4))), _quantized(g, 3, 4)
    return g.node(*a, *b, g.zero(3, dtype=INT32), *result, transA=flipped, transB=1)


@draws("GroupNormalization")
def _group_norm(g):
    g.filled("B")
    g.filled("S")
    inputs = g.x("B", 4, *g.pick(("S", 3), (5,), (2, "S", 2))), g.weight(4), g.weight(4)
    return g.node(*inputs, num_groups=(1, 2, 4), epsilon=EPSILONS, stash_type=(None, 1))


@draws("ms.MatMulNBits")
def _n_bits(g):
    inputs = g.x(*g.pick((), ("B", "S")), 32), g.zero(3, 1, 16), g.scale(3, dtype=g.dtype)
    return g.node(*inputs, K=32, N=3, bits=4, block_size=32)


@draws("ms.MatMulBnb4")
def _bnb4(g):
    flag = g.pick(*FLAG)
    inputs = g.x("B", "S", 2 if flag == 0 else 16), g.zero(16), g.scale(2, dtype=g.dtype)
    return g.node(*inputs, K=16, N=2, block_size=16, quant_type=(0, 1), transB=flag)


@draws("ms.GatherBlockQuantized")
def _quantized_table(g):
    dtype, bits = g.pick(UINT8, helper.tensor_dtype_to_np_dtype(22)), g.pick(None, 2, 4, 8)
    width = 4 * (bits or 4) if dtype is UINT8 else 32
    inputs = g.zero(5, width, dtype=dtype), g.ids(5, "B", "S"), g.scale(5, 2, dtype=g.dtype)
    return g.node(*inputs, bits=bits, block_size=16, gather_axis=(None, 0, 1), quantize_axis=1)


@draws("ms.QLinearAdd ms.QLinearMul ms.QLinearWhere ms.QLinearConcat")
def _quantized_pair(g):
    a, result = _quantized(g, "B", 1, 4), (g.scale(), g.zero())
    if "Concat" in g.kind:
        return g.node(*result, *a, *_quantized(g, "B", "S", 4), axis=(1, -2))
    condition = [g.ids(2, "L", 1, 1, 1, dtype=bool)] if "Where" in g.kind else []
    return g.node(*condition, *a, *_quantized(g, "S", 1), *result)


@draws(
    """ms.QLinearSigmoid ms.QLinearLeakyRelu ms.QLinearSoftmax ms.QLinearAveragePool
    ms.QLinearGlobalAveragePool ms.QLinearConv"""
)
def _quantized_layer(g):
    settings = {
        "ms.QLinearSoftmax": {"opset": 13},
        "ms.QLinearAveragePool": {"kernel_shape": [2, 2], "channels_last": FLAG},
        "ms.QLinearGlobalAveragePool": {"channels_last": FLAG},
        "ms.QLinearConv": {"channels_last": FLAG},
    }
    weight = _quantized(g, 2, 3, 2, 2) if "Conv" in g.kind else ()
    inputs = *_quantized(g, "B", 3, 4, 3), *weight, g.scale(), g.zero()
    return g.node(*inputs, **settings.get(g.kind, {}))


@draws("ms.QAttention")
def _quantized_attention(g):
    g.filled("B")
    inputs = g.bytes("B", "S", 8), g.bytes(8, 12), g.scale(12), g.scale(), g.scale()
    return g.node(*inputs, num_heads=2)


@draws("ms.QEmbedLayerNormalization")
def _quantized_embedding(g):
    ids, tables = g.ids(5, "B", "S", dtype=INT32), (g.zero(5, 8), g.zero(5, 8), None)
    scales, zeros = ([make(), make(), None, make(), make()] for make in (g.scale, g.zero))
    return g.node(ids, None, *tables, g.zero(8), g.zero(8), None, *scales, *zeros, outputs=2)[:1]


@draws("ms.DynamicQuantizeLSTM")
def _quantized_lstm(g):
    g.filled("B")
    ways = g.pick(1, 2)
    x, weights = g.x("S", "B", 3, dtype=np.float32), [g.zero(ways, n, 8) for n in (3, 2)]
    scales = [make(ways) for make in (g.scale, g.zero) * 2]
    settings = {"hidden_size": 2, "direction": "forward" if ways == 1 else "bidirectional"}
    return g.node(x, *weights, *[None] * 5, *scales, outputs=3, **settings)
