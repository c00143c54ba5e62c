"""Which nodes compute in float16, which stay float32, and which may do either."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto

import numpy as np
import onnx_ir as ir

from onnxfuse.graph import links
from onnxfuse.graph.facts import FLOATS, Fact, Facts, tensor_of
from onnxfuse.graph.nodes import LAYOUT, REDUCTIONS, attribute, kind, walk
from onnxfuse.graph.shapes import infer_model
from onnxfuse.shrink.encodings import FLOAT16_MAX, peak_of
from onnxfuse.shrink.readers import is_quantized
from onnxfuse.targets.functions import SIGNATURE

# Other inputs may give larger values than those that were observed.
SAFE_PEAK = FLOAT16_MAX / 2
_SMALLEST_NORMAL = 2.0**-14


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


# The operand that holds an additive mask, which is clamped on its way in.
MASK_OPERANDS = {
    "Attention": 3,
    "ms.FusedAttention": 3,
    "ms.Attention": 5,
    "ms.MultiHeadAttention": 5,
}
PRODUCTS = frozenset(MASK_OPERANDS) | _ops("""
    MatMul Gemm Conv ConvTranspose Einsum ms.FusedMatMul ms.FusedMatMulBias ms.GroupQueryAttention
    onnxfuse.MatMulBiasGelu onnxfuse.MatMulBiasFastGelu onnxfuse.MatMulBiasRelu
    onnxfuse.MatMulBiasSigmoid onnxfuse.MatMulBiasTanh
""")
# With stash_type 1, these take float16 and keep their statistics in float32.
NORMS = _ops("LayerNormalization RMSNormalization ms.LayerNormalization")
ARITHMETIC = NORMS | _ops("""
    Add Sub Mul Div Sum Sigmoid Tanh Erf Gelu LeakyRelu PRelu Elu HardSigmoid HardSwish AveragePool
    RotaryEmbedding Resize ms.RotaryEmbedding ms.Gelu ms.BiasGelu ms.FastGelu ms.QuickGelu
""")
# These give elements of their inputs, so they add no error of their own.
MOVEMENT = LAYOUT | _ops("""
    Identity Concat Split Slice Gather GatherND GatherElements ScatterND Expand Tile Pad Where
    Compress Trilu DepthToSpace SpaceToDepth Relu Neg Abs Max Min MaxPool
""")
STATISTICS = REDUCTIONS | _ops("""
    Softmax LogSoftmax CumSum GlobalAveragePool BatchNormalization InstanceNormalization
    GroupNormalization LpNormalization Exp Log Pow Sqrt Reciprocal
""")
_READS_NO_ELEMENTS = _ops("Shape Size")


class Role(Enum):
    NARROW = auto()
    WIDE = auto()
    EITHER = auto()


def element_types(model: ir.Model) -> Facts:
    facts = Facts(model.opset_imports.get("", 1))

    def like_first_input(node: ir.Node, facts: Facts) -> list[Fact]:
        return [Fact(facts.dtype(node.inputs[0]))] * len(node.outputs)

    facts.custom_ops = dict.fromkeys(PRODUCTS | {"onnxfuse.ExpSubScale"}, like_first_input)
    infer_model(model.graph, facts)
    return facts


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
        values = [value for index, value in operands if index != MASK_OPERANDS.get(op)]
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
        function = self._model.functions.get(node.op_identifier())
        if function is None:
            return node.op_type not in NORMS or _keeps_statistics_wide(node)
        return function.doc_string == SIGNATURE and all(map(_suits_any_float, function))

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


def _keeps_statistics_wide(node: ir.Node) -> bool:
    return attribute(node, "stash_type", 1) == 1 and len(node.outputs) == 1


def _suits_any_float(node: ir.Node) -> bool:
    """Whether a node of a function's body is as right for float16 as for float32."""
    if kind(node) == "Constant":
        return bool(attribute(node, "value").dtype not in FLOATS)
    return kind(node) != "Cast" and kind(node) not in STATISTICS


def _squares_for_a_norm(node: ir.Node) -> bool:
    readers = links.readers(node.outputs[0])
    return kind(node) == "Mul" and any(kind(reader) in REDUCTIONS for reader in readers)
