"""Shapes of the ops that compute: standard, contrib and private."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.graph.dims import Dim, Shape
from onnxfuse.graph.facts import Fact, Facts, fixed
from onnxfuse.graph.nodes import (
    BROADCASTING,
    COMPARISONS,
    REDUCTIONS,
    UNARY,
    attribute,
    kind,
    operand,
    operands,
)
from onnxfuse.graph.shapes.registry import infers, like_input, need, shape_of


@infers(
    UNARY,
    "Softmax LogSoftmax CumSum Trilu ScatterND ScatterElements InstanceNormalization",
    "RotaryEmbedding ms.RotaryEmbedding private.Rotary private.LayerNorm private.RMSNorm",
    "ms.LayerNormalization",
)
def same_shape(node: ir.Node, facts: Facts) -> Fact:
    fact = facts[node.inputs[0]]
    if node.op_type == "Cast":
        return Fact(ir.DataType(attribute(node, "to")), fact.shape)
    return Fact(ir.DataType.BOOL if node.op_type in ("IsNaN", "IsInf") else fact.dtype, fact.shape)


@infers("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def normalization(node: ir.Node, facts: Facts) -> Fact:
    return Fact(facts.dtype(node.inputs[1]), facts.shape(node.inputs[0]))


@infers("ms.SkipLayerNormalization ms.SkipSimplifiedLayerNormalization")
def skip_normalization(node: ir.Node, facts: Facts) -> list[Fact]:
    result = like_input(node, facts, facts.shape(node.inputs[0]))
    return [result, Fact(), Fact(), result]


@infers("ms.EmbedLayerNormalization")
def embed_normalization(node: ir.Node, facts: Facts) -> list[Fact]:
    ids = shape_of(node, facts)
    result = Fact(facts.dtype(node.inputs[2]), ids + shape_of(node, facts, 2)[1:])
    return [result, Fact(ir.DataType.INT32, ids[:1]), result]


@infers(BROADCASTING)
def broadcasting(node: ir.Node, facts: Facts) -> Fact:
    values = operands(node)
    typed = {"Where": values[1:], "Pow": values[:1]}.get(node.op_type, values)
    dtype = next((found for value in typed if (found := facts.dtype(value))), None)
    shapes = [facts.shape(value) for value in values]
    shape = None if None in shapes else facts.symbols.broadcast_shapes(*map(need, shapes))
    return Fact(ir.DataType.BOOL if node.op_type in COMPARISONS else dtype, shape)


@infers(REDUCTIONS)
def reduction(node: ir.Node, facts: Facts) -> Fact:
    dims, axes = shape_of(node, facts), need(facts.reduced_axes(node))
    keep = attribute(node, "keepdims", 1)
    indexed = enumerate(dims, -len(dims))
    return like_input(
        node, facts, (1 if i in axes else d for i, d in indexed if keep or i not in axes)
    )


def _product_shape(a: Shape, b: Shape, facts: Facts) -> Shape:
    batch = facts.symbols.broadcast_shapes(a[:-2], b[:-2])
    return batch + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


@infers("MatMul MatMulInteger ms.MatMulIntegerToFloat ms.DynamicQuantizeMatMul ms.FusedMatMulBias")
def matmul(node: ir.Node, facts: Facts) -> Fact:
    a, b = facts[node.inputs[0]], facts[node.inputs[1]]
    dtype = {
        "MatMulInteger": ir.DataType.INT32,
        "MatMulIntegerToFloat": facts.dtype(operand(node, 2)),
    }.get(node.op_type, a.dtype or b.dtype)
    known = a.shape is not None and b.shape is not None
    return Fact(dtype, _product_shape(need(a.shape), need(b.shape), facts) if known else None)


@infers("Gemm ms.FusedGemm ms.FusedMatMul private.Linear")
def gemm(node: ir.Node, facts: Facts) -> list[Fact]:
    need((not attribute(node, "transBatchA") and not attribute(node, "transBatchB")) or None)
    a, b = (
        (*dims[:-2], *dims[:-3:-1]) if attribute(node, flag) else dims
        for dims, flag in ((shape_of(node, facts), "transA"), (shape_of(node, facts, 1), "transB"))
    )
    return [like_input(node, facts, _product_shape(a, b, facts))] * 2


@infers("ms.MatMulNBits")
def matmul_nbits(node: ir.Node, facts: Facts) -> Fact:
    return like_input(node, facts, (*shape_of(node, facts)[:-1], attribute(node, "N")))


def _windows(node: ir.Node, facts: Facts, kernel: Shape) -> list[Dim]:
    """The spatial size of a convolution or a pool."""
    count, sizes = len(kernel), shape_of(node, facts)[2:]
    padding = attribute(node, "auto_pad", "NOTSET")
    pads = attribute(node, "pads", [0] * 2 * count)
    strides = attribute(node, "strides", [1] * count)
    dilations = attribute(node, "dilations", [1] * count)
    extra = attribute(node, "output_padding", [0] * count)
    result = []
    for i, (size, width) in enumerate(zip(sizes, need(fixed(kernel)), strict=True)):
        reach = dilations[i] * (width - 1) + 1 - pads[i] - pads[i + count]
        if node.op_type == "ConvTranspose":
            need((padding in ("NOTSET", "VALID") and "output_shape" not in node.attributes) or None)
            result.append(strides[i] * (size - 1) + reach + extra[i])
        else:
            reach = 1 if padding.startswith("SAME") else reach
            result.append(facts.symbols.floor_divide(size - reach + strides[i], strides[i]))
    return result


@infers("Conv ConvTranspose ms.FusedConv")
def convolution(node: ir.Node, facts: Facts) -> Fact:
    weight = shape_of(node, facts, 1)
    transposed = node.op_type == "ConvTranspose"
    channels = weight[1] * attribute(node, "group", 1) if transposed else weight[0]
    spatial = _windows(node, facts, weight[2:])
    return like_input(node, facts, (shape_of(node, facts)[0], channels, *spatial))


@infers("MaxPool AveragePool")
def pool(node: ir.Node, facts: Facts) -> Fact:
    need((not attribute(node, "ceil_mode") and len(node.outputs) == 1) or None)
    spatial = _windows(node, facts, tuple(attribute(node, "kernel_shape")))
    return like_input(node, facts, (*shape_of(node, facts)[:2], *spatial))


@infers("private.Attention ms.FusedAttention")
def attention(node: ir.Node, facts: Facts) -> Fact:
    shapes = [need(facts.shape(value)) for value in operands(node)]
    leading = [shape[:-2] for shape in shapes]
    if attribute(node, "groups", 1) > 1:
        leading[1:3] = [(*shape[:-1], 1) for shape in leading[1:3]]
    batch = facts.symbols.broadcast_shapes(*leading)
    return like_input(node, facts, (*batch, shapes[0][-2], shapes[2][-1]))


@infers("ms.MultiHeadAttention ms.GroupQueryAttention ms.Attention Attention")
def attention_kernel(node: ir.Node, facts: Facts) -> list[Fact]:
    query, symbols = shape_of(node, facts), facts.symbols
    heads = attribute(node, "num_heads") or attribute(node, "q_num_heads")
    shared = attribute(node, "kv_num_heads", heads)
    if kind(node) == "ms.Attention":
        sizes = attribute(node, "qkv_hidden_sizes")
        width = sizes[2] if sizes else symbols.floor_divide(shape_of(node, facts, 1)[1], 3)
    elif operand(node, 2) is None:
        need(len(query) == 3 or None)
        width = symbols.floor_divide(query[2], heads + 2 * shared) * heads
    elif len(query) == 4:
        width = shape_of(node, facts, 2)[-1]
    else:
        value = shape_of(node, facts, 2)
        width = (value[3] if len(value) == 4 else symbols.floor_divide(value[2], shared)) * heads
    return [like_input(node, facts, (*query[:-1], width))]
