"""Finds the products with a weight matrix."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse.graph.facts import Array, dims_of, tensor_of
from onnxfuse.graph.nodes import attribute, kind, made_by, operands
from onnxfuse.ops.products import EPILOGUES, LINEAR_FUNCTIONS, Linear
from onnxfuse.shrink.readers import is_quantized

_PRODUCTS = {"MatMul", "Gemm", "ms.FusedGemm"} | LINEAR_FUNCTIONS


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
    if kind(node) not in _PRODUCTS or is_quantized(node):
        return None
    linear = Linear.of(node)
    if linear.settings.keys() - {"transB"} or linear.activation not in ("", *EPILOGUES):
        return None
    right, transposed = linear.b, bool(linear.transposed_b)
    if (swap := made_by(right, "Transpose")) and list(attribute(swap, "perm", [1, 0])) == [1, 0]:
        right, transposed = operands(swap)[0], not transposed
    tensor = tensor_of(right)
    if tensor is None or tensor_of(linear.a) is not None:
        return None
    suits = tensor.dtype == ir.DataType.FLOAT and len(tensor.shape) == 2
    return Matrix(right, transposed) if suits else None
