"""Ops that quantize, and products of quantized operands."""

from __future__ import annotations

import sys
from collections.abc import Callable

import onnx_ir as ir

from onnxfuse.graph.dims import Shape
from onnxfuse.graph.facts import Fact, Facts
from onnxfuse.graph.nodes import attribute, operand, operands
from onnxfuse.ops.definition import NotInferableError, Results, Trait, define, need, shape_of
from onnxfuse.ops.products import flagged_product
from onnxfuse.ops.spelling import DeclinedError, Speller

FLOAT, UINT8 = ir.DataType.FLOAT, ir.DataType.UINT8
_Sizes = Callable[[ir.Node, Facts], Shape]


def _result(source: int | ir.DataType, sizes: _Sizes) -> Callable[[ir.Node, Facts], Fact]:
    """A result of this type, or of that of this input. The type holds where no shape is known."""

    def infer(node: ir.Node, facts: Facts) -> Fact:
        known = isinstance(source, ir.DataType)
        dtype = ir.DataType(source) if known else facts.dtype(node.inputs[source])
        try:
            return Fact(dtype, sizes(node, facts))
        except NotInferableError:
            return Fact(dtype)

    return infer


def _product(second: int) -> _Sizes:
    def sizes(node: ir.Node, facts: Facts) -> Shape:
        return flagged_product(node, shape_of(node, facts), shape_of(node, facts, second), facts)

    return sizes


def _broadcast(*indices: int) -> _Sizes:
    return lambda node, facts: facts.symbols.broadcast_shapes(
        *(shape_of(node, facts, index) for index in indices)
    )


def _packed_product(node: ir.Node, facts: Facts) -> Shape:
    width = attribute(node, "N" if attribute(node, "transB", 1) else "K")
    return (*shape_of(node, facts)[:-1], width)


def _gathered(node: ir.Node, facts: Facts) -> Shape:
    table = list(shape_of(node, facts))
    if need(facts.dtype(node.inputs[0])) == UINT8:
        table[-1] *= 8 // attribute(node, "bits", 4)  # Each byte holds several numbers.
    axis = range(len(table))[attribute(node, "gather_axis", 0)]
    return (*table[:axis], *shape_of(node, facts, 1), *table[axis + 1 :])


def _joined(node: ir.Node, facts: Facts) -> Shape:
    shapes = [need(facts.shape(value)) for value in node.inputs[2::3]]
    dims, axis = list(shapes[0]), attribute(node, "axis")
    dims[axis] = sum(shape[axis] for shape in shapes)
    return tuple(dims)


def _pooled(node: ir.Node, facts: Facts) -> Shape:
    dims, is_global = shape_of(node, facts), "Global" in node.op_type
    kept = (0, len(dims) - 1 if attribute(node, "channels_last") else 1)
    return tuple(
        dim if axis in kept else 1 if is_global else facts.symbols.unknown()
        for axis, dim in enumerate(dims)
    )


def _same_rank(node: ir.Node, facts: Facts) -> Shape:
    batch, *rest = shape_of(node, facts)
    return (batch, *(facts.symbols.unknown() for _ in rest))


def _attended(node: ir.Node, facts: Facts) -> Shape:
    width = facts.symbols.floor_divide(shape_of(node, facts, 1)[1], 3)
    return (*shape_of(node, facts)[:2], width)


def _embedded(node: ir.Node, facts: Facts) -> Shape:
    return shape_of(node, facts) + shape_of(node, facts, 2)[1:]


def quantize(node: ir.Node, facts: Facts) -> Fact:
    asked, zero = attribute(node, "output_dtype"), operand(node, 2)
    dtype = ir.DataType(asked) if asked else UINT8 if zero is None else facts.dtype(zero)
    return Fact(dtype, facts.shape(node.inputs[0]))


def dequantize(node: ir.Node, facts: Facts) -> Fact:
    asked = attribute(node, "output_dtype")
    dtype = ir.DataType(asked) if asked else facts.dtype(node.inputs[1])
    return Fact(dtype, facts.shape(node.inputs[0]))


def quantized_gemm(node: ir.Node, facts: Facts) -> Fact:
    return _result(FLOAT if operand(node, 8) is None else 8, _product(3))(node, facts)


def recurrent(node: ir.Node, facts: Facts) -> list[Fact]:
    length, batch, _ = shape_of(node, facts)
    state = (shape_of(node, facts, 1)[0], batch, attribute(node, "hidden_size"))
    return [Fact(FLOAT, (length, *state)), Fact(FLOAT, state), Fact(FLOAT, state)]


def standard_quantization(node: ir.Node, build: Speller) -> Results:
    (x, scale), zero = operands(node)[:2], operand(node, 2)
    dtype = build.facts.dtype(scale)
    if dtype is None or (
        (zero or node.op_type != "QuantizeLinear") and not build.facts.dtype(zero or x)
    ):
        raise DeclinedError("the element type is not known")
    # These kernels divide in float32, where the standard op would round to float16.
    scale, axis = (
        build.cast(scale, FLOAT),
        attribute(node, "axis", 1) if build.shape(scale) else None,
    )
    if node.op_type == "QuantizeLinear":
        return build.op(
            node.op_type, x if dtype == FLOAT else build.cast(x, FLOAT), scale, zero, axis=axis
        )
    return build.cast(build.op(node.op_type, x, scale, zero, axis=axis), dtype)


def integer_product(node: ir.Node, build: Speller) -> Results:
    if node.op_type == "DynamicQuantizeMatMul":
        a, a_scale, a_zero = build.node("DynamicQuantizeLinear", node.inputs[:1], (), 3).outputs
        b, b_scale, b_zero, bias = (operand(node, index) for index in range(1, 5))
        zeros = [a_zero, b_zero]
    else:
        a, b, a_scale, b_scale = operands(node)[:4]
        zeros, bias = [operand(node, 4), operand(node, 5)], operand(node, 6)
    if min(len(build.shape(a)), len(build.shape(b))) < 2 or build.facts.dtype(b_scale) != FLOAT:
        raise DeclinedError("it is not a product of matrices in float32")
    if bias and (build.shape(a_scale) not in ((), (1,)) or len(build.shape(b_scale)) > 1):
        raise DeclinedError("the kernel applies a scale of this shape to its bias too")
    y = build.cast(build.op("MatMulInteger", a, b, *zeros), FLOAT)
    y = build.op("Mul", y, build.op("Mul", a_scale, b_scale))
    return y if bias is None else build.op("Add", y, bias)


_BLOCKS, _WINDOW = "axis block_size output_dtype", "auto_pad kernel_shape pads strides"
define("QuantizeLinear", quantize, Trait.QUANTIZE, f"{_BLOCKS} saturate precision", inputs=3)
define("DequantizeLinear", dequantize, Trait.DEQUANTIZE, _BLOCKS, inputs=3)
define(
    "ms.QuantizeLinear", quantize, Trait.QUANTIZE, "axis", inputs=3, expansion=standard_quantization
)
define(
    "ms.DequantizeLinear",
    dequantize,
    Trait.DEQUANTIZE,
    "axis",
    inputs=3,
    expansion=standard_quantization,
)
define("DynamicQuantizeLinear")

define("MatMulInteger", _result(ir.DataType.INT32, _product(1)), inputs=4)
define("ms.MatMulInteger16", _result(ir.DataType.INT32, _product(1)), inputs=2)
define("ms.MatMulIntegerToFloat", _result(2, _product(1)), inputs=7, expansion=integer_product)
define("ms.DynamicQuantizeMatMul", _result(2, _product(1)), inputs=5, expansion=integer_product)
define("ms.QGemm", quantized_gemm, attributes="alpha transA transB", inputs=9)
define(
    "ms.MatMulNBits",
    _result(2, _packed_product),
    Trait.WEIGHT_PRODUCT,
    "K N bits block_size accuracy_level weight_prepacked",
    inputs=6,
)
define(
    "ms.MatMulBnb4",
    _result(2, _packed_product),
    attributes="K N block_size quant_type training_mode transB",
    inputs=3,
)
define(
    "ms.GatherBlockQuantized",
    _result(2, _gathered),
    attributes="bits block_size gather_axis quantize_axis",
    inputs=4,
)

define("ms.QLinearAdd ms.QLinearMul", _result(0, _broadcast(0, 3)), inputs=8)
define("ms.QLinearWhere", _result(1, _broadcast(0, 1, 4)), inputs=9)
define(
    "ms.QLinearSigmoid ms.QLinearLeakyRelu ms.QLinearSoftmax",
    _result(0, shape_of),
    attributes="alpha axis opset",
    inputs=5,
)
define("ms.QLinearConcat", _result(1, _joined), attributes="axis", inputs=sys.maxsize)
define(
    "ms.QLinearAveragePool ms.QLinearGlobalAveragePool",
    _result(0, _pooled),
    attributes=f"{_WINDOW} ceil_mode channels_last count_include_pad",
    inputs=5,
)
define(
    "ms.QLinearConv",
    _result(7, _same_rank),
    attributes=f"{_WINDOW} channels_last dilations group",
    inputs=9,
)
define(
    "ms.QAttention",
    _result(2, _attended),
    attributes="""num_heads scale mask_filter_value unidirectional do_rotary
    past_present_share_buffer""",
    inputs=9,
)
define("ms.QEmbedLayerNormalization", _result(FLOAT, _embedded), attributes="epsilon", inputs=18)
define(
    "ms.DynamicQuantizeLSTM",
    recurrent,
    attributes="""activations activation_alpha activation_beta clip direction hidden_size
    input_forget""",
    inputs=12,
    outputs=3,
)
