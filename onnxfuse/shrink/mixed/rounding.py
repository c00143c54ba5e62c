"""Makes the CPU provider round as a float16 device does.

It computes chains of float16 nodes in float32 and drops the Casts between them, which hides both
rounding and overflow. So the rounding is spelt in float32 arithmetic, which it cannot drop.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfuse.graph import links
from onnxfuse.graph.nodes import kind, walk
from onnxfuse.shrink.editing import Cursor, Editor, dims_of, lazy
from onnxfuse.shrink.mixed.policy import MOVEMENT, element_types
from onnxfuse.verify.graphs import inline_functions

_CONSTANTS = {
    "splitter": 2.0**13 + 1,  # Veltkamp's splitting then keeps 11 of float32's 24 bits
    "coarse": 0.75,  # a float32 near it has steps of 2⁻²⁴, as a subnormal float16 has
    "smallest_normal": 2.0**-14,
    "overflow": 65520.0,
    "infinity": np.inf,
}


class Rounder:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._constants = {
            name: editor.constant(np.float32(number), name) for name, number in _CONSTANTS.items()
        }

    def rounded(self, x: ir.Value, at: Cursor) -> ir.Value:
        """The nearest float16 to each element of a float32 tensor, as float32."""
        splitter, coarse, smallest_normal, overflow, infinity = self._constants.values()
        spread, size = at.op("Mul", x, splitter), at.op("Abs", x)
        normal = at.op("Sub", spread, at.op("Sub", spread, x))
        subnormal = at.op("Sub", at.op("Add", x, coarse), coarse)
        finite = at.op("Where", at.op("Less", size, smallest_normal), subnormal, normal)
        return at.op("Where", at.op("Less", size, overflow), finite, at.op("Mul", x, infinity))

    def round_result(self, value: ir.Value, dtype: ir.DataType) -> None:
        """Round a node's output, of type `dtype`, before anything reads it."""
        at = self._editor.after(value)
        first = at.node("Cast", [value], attributes=[ir.AttrInt64("to", int(ir.DataType.FLOAT))])
        last = at.cast(self.rounded(first.outputs[0], at), dtype)
        links.swap_producers(value, last)
        links.set_input(first, 0, last)


def rounded_weight(tensor: ir.TensorProtocol, at: Cursor) -> ir.Value:
    """Stored as float16, so that there is no rounding left for the runtime to drop."""
    stored = lazy(tensor.numpy, ir.DataType.FLOAT16, dims_of(tensor))
    return at.cast(at.editor.constant(stored, "rounded"), ir.DataType.FLOAT)


def force_rounding(model: ir.Model) -> None:
    """Round every float16 result, in place. What a kernel does inside itself stays unseen."""
    inline_functions(model)
    facts, rounder = element_types(model), Rounder(Editor(model))
    for node in list(walk(model.graph)):
        for value in () if kind(node) in MOVEMENT | {"Constant"} else node.outputs:
            if value.name and facts.dtype(value) == ir.DataType.FLOAT16:
                rounder.round_result(value, ir.DataType.FLOAT16)
