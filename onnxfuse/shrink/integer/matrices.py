"""Finds the weight matrix of a product or of an embedding look-up."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse.graph.facts import Array, Facts, dims_of, tensor_of
from onnxfuse.graph.nodes import attribute, kind, made_by, operands
from onnxfuse.ops.products import EPILOGUES, LINEAR_FUNCTIONS, Linear
from onnxfuse.shrink.readers import is_quantized

PRODUCTS = {"MatMul", "Gemm", "ms.FusedGemm"} | LINEAR_FUNCTIONS


@dataclass(frozen=True)
class Matrix:
    """A stored weight, as the right operand of a product sees it."""

    weight: ir.Value
    transposed: bool

    @property
    def tensor(self) -> ir.TensorProtocol:
        assert self.weight.const_value is not None
        return self.weight.const_value

    @property
    def dims(self) -> tuple[int, ...]:
        return dims_of(self.tensor)[:: -1 if self.transposed else 1]

    def numpy(self) -> Array:
        return self.tensor.numpy().T if self.transposed else self.tensor.numpy()


def weight_matrix(node: ir.Node) -> Matrix | None:
    """The float32 matrix that this node multiplies its first input by."""
    if kind(node) not in PRODUCTS or is_quantized(node):
        return None
    linear = Linear.of(node)
    if linear.settings.keys() - {"transB"} or linear.activation not in ("", *EPILOGUES):
        return None
    if tensor_of(linear.a) is not None:
        return None
    return stored_matrix(linear.b, bool(linear.transposed_b))


def looked_up_matrix(node: ir.Node, facts: Facts) -> Matrix | None:
    """The float32 matrix whose columns this node picks, as a product tied to it would see it."""
    if kind(node) != "Gather" or is_quantized(node) or facts.rank(node.inputs[1]) is None:
        return None
    return stored_matrix(operands(node)[0], True) if attribute(node, "axis", 0) in (0, -2) else None


def stored_matrix(value: ir.Value, transposed: bool) -> Matrix | None:
    if (swap := made_by(value, "Transpose")) and list(attribute(swap, "perm", [1, 0])) == [1, 0]:
        value, transposed = operands(swap)[0], not transposed
    tensor = tensor_of(value)
    suits = tensor is not None and tensor.dtype == ir.DataType.FLOAT and len(tensor.shape) == 2
    return Matrix(value, transposed) if suits else None
