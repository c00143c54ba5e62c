"""What a runtime can do beyond having a kernel of some name."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum

import onnx_ir as ir

from onnxfuse.graph.facts import Facts, array_of
from onnxfuse.graph.nodes import attribute, kind, made_by, operand


class Feature(Enum):
    """A profile lists these in lower case. Each value says what needs the feature."""

    FUNCTIONS = "a local function"
    OVERLOADS = "an overload of a function"
    CONTRIB_OPS = "onnxruntime's own ops"
    TUNED_FOR_CPU = "rewrites for the speed of onnxruntime's CPU kernels"
    COMPUTED_WEIGHTS = "weights that are computed at load"
    WIDENED_FLOAT16 = "float16 in a kernel for float32"
    READ_OUTPUTS = "a graph output that another node reads"
    RESPELLED_GROUP_NORM = "a GroupNorm in other Reshapes than its exporter wrote"
    OWN_SHAPES = "the shapes of two inputs whose axes have the same names"
    SHARED_MASK = "one mask for the whole batch"
    MASK_WITHOUT_HEADS = "a mask for each row of the batch that its heads share"
    LOWEST_MASK = "a row that is masked whole with the lowest float32"
    SPLIT_KEYS = "keys that are split into heads"
    EMPTY_UNMASKED_ATTENTION = "an empty sequence, with merged heads and no mask"
    EMPTY_BATCH_ATTENTION = "attention over an empty batch"
    EMPTY_STANDARD_ATTENTION = "the standard Attention over an empty batch or sequence"
    BRANCHED_ATTENTION = "attention on a cache in its branch"
    CENTRED_LAYER_NORM = "a LayerNorm of rows whose mean is far above their spread"
    ANY_FUSED_GEMM = "transposes, factors or an activation other than Relu"
    CONV_ACTIVATIONS = "an activation other than Relu"
    CONV_HARD_SWISH = "the activation HardSwish"
    COUNTED_PADDING = "an average that counts its padding"
    CHANNELS_LAST_NEAREST = "a Resize of images with their channels last"
    CHANNELS_LAST_LINEAR = "a linear Resize of images with their channels last"
    EIGHT_BIT_BLOCKS = "weights of 8 bits"
    OFFSET_INTEGERS = "uint8 or int32, or a zero point other than 0"


def features_of(node: ir.Node, facts: Facts) -> Iterator[Feature]:
    """The forms of its op that this node has, and that some kernel gets wrong or refuses."""
    op = kind(node)
    if op == "ms.MultiHeadAttention":
        mask, query = facts.shape(operand(node, 5)) or (), facts.shape(node.inputs[0])
        no_heads = mask[1:2] == (1,) and attribute(node, "num_heads") != 1
        if mask[:1] == (1,) and (no_heads or not query or query[0] != 1):
            yield Feature.SHARED_MASK
        elif no_heads:
            yield Feature.MASK_WITHOUT_HEADS
        if facts.rank(operand(node, 1)) == 4:
            yield Feature.SPLIT_KEYS
    elif op == "ms.FusedConv" and (activation := attribute(node, "activation", "Relu")) != "Relu":
        yield Feature.CONV_HARD_SWISH if activation == "HardSwish" else Feature.CONV_ACTIVATIONS
    elif op == "ms.FusedGemm":
        defaults = {"activation": "Relu", "alpha": 1, "beta": 1, "transA": 0, "transB": 0}
        if any(attribute(node, name, usual) != usual for name, usual in defaults.items()):
            yield Feature.ANY_FUSED_GEMM
    elif op == "ms.MatMulNBits" and attribute(node, "bits") == 8:
        yield Feature.EIGHT_BIT_BLOCKS
    elif op in ("QuantizeLinear", "DequantizeLinear") and not _is_symmetric(node, facts):
        yield Feature.OFFSET_INTEGERS
    elif op == "If" and _only_guards_attention(node):
        yield Feature.BRANCHED_ATTENTION


def _only_guards_attention(node: ir.Node) -> bool:
    branches = (attribute(node, name, ()) for name in ("then_branch", "else_branch"))
    taken, other = ([*map(kind, each)] for each in branches)
    return "Attention" in taken and other == ["Expand"]


def _is_symmetric(node: ir.Node, facts: Facts) -> bool:
    integers = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
    if facts.dtype(integers) in (ir.DataType.UINT8, ir.DataType.INT32):
        return False
    zero = operand(node, 2)
    while cast := made_by(zero, "Cast", "Identity"):
        zero = cast.inputs[0]
    values = array_of(zero)
    return zero is None or (values is not None and not values.astype("float32").any())
