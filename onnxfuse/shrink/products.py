"""Finds the products with a weight matrix, also inside calls of our functions."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse.graph import links
from onnxfuse.graph.facts import Array, tensor_of
from onnxfuse.graph.nodes import attribute, kind, made_by, operand
from onnxfuse.shrink.editing import Editor, dims_of
from onnxfuse.shrink.readers import is_quantized
from onnxfuse.targets.functions import SIGNATURE

_PRODUCTS = ("MatMul", "Gemm", "ms.FusedGemm")
# The activations of FusedGemm that are standard ops without attributes.
_ACTIVATIONS = (None, "Relu", "Sigmoid", "Tanh")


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


def weight_matrix(node: ir.Node, model: ir.Model) -> Matrix | None:
    """The float32 matrix that this node multiplies its first input by."""
    product, right = _product_in(node, model), operand(node, 1)
    if product is None or right is None or is_quantized(node) or not _is_plain(product):
        return None
    transposed = bool(attribute(product, "transB", 0))
    if (swap := made_by(right, "Transpose")) and list(attribute(swap, "perm", [1, 0])) == [1, 0]:
        right, transposed = swap.inputs[0], not transposed
    tensor = tensor_of(right)
    if right is None or tensor is None or tensor_of(node.inputs[0]) is not None:
        return None
    suits = tensor.dtype == ir.DataType.FLOAT and len(tensor.shape) == 2
    return Matrix(right, transposed) if suits else None


def _is_plain(product: ir.Node) -> bool:
    return (
        not attribute(product, "transA", 0)
        and attribute(product, "alpha", 1.0) == attribute(product, "beta", 1.0) == 1
        and attribute(product, "activation") in _ACTIVATIONS
    )


def _product_in(node: ir.Node, model: ir.Model) -> ir.Node | None:
    """The node itself, or the one in its function's body that multiplies the first two inputs."""
    function = model.functions.get(node.op_identifier())
    if function is None:
        return node if kind(node) in _PRODUCTS else None
    if function.doc_string != SIGNATURE or function.attributes or len(function.inputs) < 2:
        return None
    product = links.only_reader(function.inputs[1])
    if product is None or kind(product) not in _PRODUCTS:
        return None
    return product if list(product.inputs[:2]) == list(function.inputs[:2]) else None


def exposed_product(node: ir.Node, editor: Editor) -> ir.Node:
    """Write a call's body in its place, and return the product in it."""
    function = editor.model.functions.get(node.op_identifier())
    if function is None:
        return node
    product, at = _product_in(node, editor.model), editor.before(node)
    values: dict[ir.Value | None, ir.Value | None] = dict(
        zip(function.inputs, node.inputs, strict=False)
    )
    copies = {}
    for inner in function:
        inputs = [values.get(value) for value in inner.inputs]
        copies[inner] = at.node(kind(inner), inputs, len(inner.outputs), inner.attributes.values())
        values.update(zip(inner.outputs, copies[inner].outputs, strict=True))
    editor.replace_node(node, [made for value in function.outputs if (made := values[value])])
    assert product is not None
    return copies[product]
