"""Which nodes compute in float16, which stay float32, and which may do either."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto

import numpy as np
import onnx_ir as ir

from onnxfuse.graph import links
from onnxfuse.graph.facts import FLOATS, Facts, tensor_of
from onnxfuse.graph.nodes import attribute, kind, walk
from onnxfuse.ops import MASK_INPUTS, NORMS, REDUCTIONS, Trait, having
from onnxfuse.shrink.keeping import is_kept
from onnxfuse.shrink.readers import is_quantized
from onnxfuse.shrink.storage.encodings import FLOAT16_MAX, peak_of

# Other inputs may give larger values than those that were observed.
SAFE_PEAK = FLOAT16_MAX / 2
_SMALLEST_NORMAL = 2.0**-14


PRODUCTS, ARITHMETIC = having(Trait.PRODUCT), having(Trait.HALF_SAFE)
MOVEMENT, STATISTICS = having(Trait.MOVEMENT), having(Trait.STATISTIC)
_READS_NO_ELEMENTS = ("Shape", "Size")


class Role(Enum):
    NARROW = auto()
    WIDE = auto()
    EITHER = auto()


def typed_operands(node: ir.Node) -> list[tuple[int, ir.Value]]:
    """The operands whose float type is the node's own."""
    inputs = () if kind(node) in _READS_NO_ELEMENTS else node.inputs
    inputs = inputs[:1] if kind(node) == "Resize" else inputs
    return [(index, value) for index, value in enumerate(inputs) if value is not None]


class Policy:
    """Gives a role to every node; one that has nothing to do with float32 counts as wide."""

    def __init__(self, model: ir.Model, facts: Facts, peaks: Mapping[str, float]) -> None:
        """`peaks` holds the largest magnitude that was seen in values of the main graph."""
        self.facts, self._model, self._peaks = facts, model, peaks
        self.roles: dict[ir.Node, Role] = {}
        self.overflowing: list[ir.Node] = []
        # Positions and sizes as floats. float16 counts exactly only up to 2048.
        self._counted: set[ir.Value] = set()
        # Values that were not observed, and are made from a constant that float16 cannot hold.
        self._huge: set[ir.Value] = set()
        self._constant_peaks: dict[ir.Value, float] = {}
        for node in walk(model.graph):
            self.roles[node] = self._role(node)

    def operands(self, node: ir.Node) -> list[tuple[int, ir.Value]]:
        return [each for each in typed_operands(node) if self.is_float32(each[1])]

    def results(self, node: ir.Node) -> list[ir.Value]:
        return [value for value in node.outputs if value.name and self.is_float32(value)]

    def is_float32(self, value: ir.Value) -> bool:
        return self.facts.dtype(value) == ir.DataType.FLOAT

    def _role(self, node: ir.Node) -> Role:
        op, operands = kind(node), self.operands(node)
        if self._counts(node):
            self._counted.update(node.outputs)
            return Role.WIDE
        if op not in PRODUCTS | ARITHMETIC | MOVEMENT or not operands or not self._can_narrow(node):
            return Role.WIDE
        if is_kept(node):
            return Role.WIDE
        values = [value for index, value in operands if index != MASK_INPUTS.get(op)]
        if any(map(self._overflows, (*values, *self.results(node)))):
            if op in PRODUCTS:
                self.overflowing.append(node)
            elif op not in NORMS | {"Max", "Min"}:
                self._huge.update(node.outputs)
            return Role.WIDE
        if op in ARITHMETIC and (any(map(self._vanishes, values)) or _squares_for_a_norm(node)):
            return Role.WIDE
        is_table = op == "Gather" and tensor_of(node.inputs[0]) is not None
        return Role.NARROW if op in PRODUCTS or is_table else Role.EITHER

    def _counts(self, node: ir.Node) -> bool:
        if kind(node) == "Range":
            return True
        if kind(node) == "Cast":
            return self.facts.dtype(node.inputs[0]) not in (*FLOATS, ir.DataType.UINT8)
        computed = [value for _, value in self.operands(node) if not _is_constant(value)]
        return bool(computed) and self._counted.issuperset(computed)

    def _can_narrow(self, node: ir.Node) -> bool:
        values = [
            *(value for _, value in typed_operands(node)),
            *(v for v in node.outputs if v.name),
        ]
        dtypes = {self.facts.dtype(value) for value in values}
        if None in dtypes or dtypes & set(FLOATS) != {ir.DataType.FLOAT} or is_quantized(node):
            return False
        # With stash_type 1, a norm takes float16 and keeps its statistics in float32.
        alone = attribute(node, "stash_type", 1) == 1 and len(node.outputs) == 1
        foreign = node.op_identifier() in self._model.functions
        return not foreign and (alone or kind(node) not in NORMS)

    def _peak(self, value: ir.Value) -> float | None:
        tensor = tensor_of(value)
        if tensor is None:
            return self._peaks.get(value.name or "") if value.graph is self._model.graph else None
        if value not in self._constant_peaks:
            self._constant_peaks[value] = peak_of(tensor.numpy())
        return self._constant_peaks[value]

    def _overflows(self, value: ir.Value) -> bool:
        peak = self._peak(value)
        return value in self._huge if peak is None else peak > SAFE_PEAK or bool(np.isnan(peak))

    def _vanishes(self, value: ir.Value) -> bool:
        """An epsilon, for one."""
        return tensor_of(value) is not None and 0 < (self._peak(value) or 0) < _SMALLEST_NORMAL


def _is_constant(value: ir.Value) -> bool:
    return tensor_of(value) is not None


def _squares_for_a_norm(node: ir.Node) -> bool:
    readers = links.readers(node.outputs[0])
    return kind(node) == "Mul" and any(kind(reader) in REDUCTIONS for reader in readers)
