"""The constants at which a model changes its behaviour, and which inputs should therefore pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxfuse.data.case import Mark
from onnxfuse.data.invented.features import find_marks
from onnxfuse.graph.dataflow import (
    COMPARISONS,
    computed_values,
    data_values,
    scalar_constant,
    small_constant,
    stored_tensors,
    stored_weight,
    weight_shape,
)
from onnxfuse.graph.nodes import attribute, operand
from onnxfuse.run.values import Array, is_float
from onnxfuse.signature.decisions import GUARDS, form_of, has_attention

_BOUNDING = COMPARISONS | {"Clip", "Min", "Max"}
_BOUND_ATTRIBUTES = {"Clip": ("min", "max"), "ThresholdedRelu": ("alpha",), "Shrink": ("lambd",)}
_KNEES = {"HardSigmoid": (2.5,), "HardSwish": (3.0,)}
_HALVES = (0.5, 2.5, -1.5)  # Round goes to the even neighbour
_WINDOWS = ("local_window_size", "left_window_size", "right_window_size", "sliding_window")
# Larger numbers stand for "no limit", or fill a mask.
_NO_BOUND, _NO_LENGTH = 1e8, 1 << 24
_ROWS_AT_ONCE = 1024
# With these a value may hold an element for each pair of positions, or a run a step for each.
_PAIRING = {
    *("Softmax", "Trilu", "Range", "Einsum", "Loop", "Scan"),
    *("Unsqueeze", "Expand", "Tile", "ConstantOfShape", "Reshape", "Transpose"),
}


@dataclass
class Landmarks:
    bounds: set[float] = field(default_factory=set)  # that computed values are held against
    compared: set[float] = field(default_factory=set)  # that an input itself is compared with
    lengths: set[int] = field(default_factory=set)  # windows, and what sizes are held against
    cuts: set[int] = field(default_factory=set)  # other numbers, which may limit a length
    tables: list[ir.TensorProtocol] = field(default_factory=list)  # of which a run reads some rows
    marks: set[Mark] = field(default_factory=set)  # where the columns of the inputs lie
    guards: Counter[str] = field(default_factory=Counter)  # the tests for NaN and for infinity
    guards_rows: bool = False  # it may test for the NaN of a row that attention hides in full
    softmaxes: int = 0
    loops: int = 0
    weight_sizes: set[int] = field(default_factory=set)
    may_be_quadratic: bool = False
    has_softmax: bool = False


def find_landmarks(graph: ir.Graph) -> Landmarks:
    found = Landmarks()
    found.weight_sizes = {int(n) for each in stored_tensors(graph) for n in each.shape.numpy()}
    computed, data = computed_values(graph), data_values(graph)
    for node in graph.all_nodes():
        if node.outputs and node.outputs[0] in computed:
            _note_attributes(node, found)
            _note_operands(node, found, on_data=any(value in data for value in node.inputs))
            found.has_softmax |= node.op_type == "Softmax" or "Attention" in node.op_type
            found.may_be_quadratic |= node.op_type in _PAIRING or "Attention" in node.op_type
        found.loops += node.op_type == "Loop"
    found.marks = find_marks(graph)
    _note_guards(graph, data, found)
    found.bounds = {bound for bound in found.bounds if 0 < abs(bound) < _NO_BOUND}
    found.compared = {bound for bound in found.compared if abs(bound) < _NO_BOUND}
    found.lengths = {length for length in found.lengths if 1 < length < _NO_LENGTH}
    found.cuts = {length for length in found.cuts if 1 < length < _NO_LENGTH}
    return found


def unequal_rows(own: Landmarks, other: Landmarks) -> list[int]:
    """The first and the last row in which each pair of tables differs. Few inputs read those."""
    rows: list[int] = []
    for form in dict.fromkeys(_form(each) for each in own.tables if each.size):
        alike = ([t for t in side.tables if _form(t) == form] for side in (own, other))
        for left, right in zip(*alike, strict=False):
            # A table of positions may have an axis of 1 before its rows.
            old, new = (np.atleast_1d(each.numpy().squeeze()) for each in (left, right))
            differing = [
                start + int(row)
                for start in range(0, len(old), _ROWS_AT_ONCE)
                for row in _unequal(*(each[start : start + _ROWS_AT_ONCE] for each in (old, new)))
            ]
            rows += differing[:1] + differing[-1:] if 2 * len(differing) < len(old) else []
    return list(dict.fromkeys(rows))


def _form(tensor: ir.TensorProtocol) -> tuple[object, ...]:
    return tensor.dtype, *tensor.shape.numpy()


def _unequal(left: Array, right: Array) -> Array:
    return np.flatnonzero((left != right).reshape(len(left), -1).any(axis=1))


def _note_guards(graph: ir.Graph, data: set[ir.Value], found: Landmarks) -> None:
    """Attention has guards of its own, which a fused op spells otherwise."""
    nodes = list(graph.all_nodes())
    found.softmaxes = sum(node.op_type == "Softmax" for node in nodes)
    guards = [node for node in nodes if form_of(node) in GUARDS and node.inputs[0] in data]
    if guards and has_attention(graph):
        found.guards_rows, guards = True, list(filter(_cleans_an_input, guards))
    found.guards.update(str(form_of(node)) for node in guards)


def _cleans_an_input(guard: ir.Node) -> bool:
    fills = (scalar_constant(operand(user, 1)) for user in guard.outputs[0].consumers())
    is_mask = any(fill is not None and np.isinf(fill) for fill in fills)
    return not is_mask and any(value and value.is_graph_input() for value in guard.inputs)


def _note_attributes(node: ir.Node, found: Landmarks) -> None:
    for name in (*_BOUND_ATTRIBUTES.get(node.op_type, ()), "softcap"):
        if isinstance(bound := attribute(node, name), float):
            found.bounds.add(bound)
    found.bounds.update(_KNEES.get(node.op_type, ()))
    found.compared.update(_HALVES if node.op_type == "Round" else ())
    found.lengths.update(n for name in _WINDOWS if isinstance(n := attribute(node, name), int))
    if node.op_type == "Slice":
        found.cuts.update(abs(n) for name in ("starts", "ends") for n in attribute(node, name, ()))


def _note_operands(node: ir.Node, found: Landmarks, *, on_data: bool) -> None:
    op = node.op_type
    reads_input = any(value and value.is_graph_input() for value in node.inputs)
    if op in ("Slice", "Gather"):  # A stored mask or table of positions ends somewhere.
        found.cuts.update(
            weight_shape(operand(node, 0)) or () if op == "Slice" or not on_data else ()
        )
    if op.startswith(("Slice", "Gather")) and (table := stored_weight(operand(node, 0))):
        found.tables += [table] if len(table.shape) > 1 and table not in found.tables else []
    if op == "Slice":
        ends = {abs(int(n)) for n, _ in _constants(node.inputs[1:3])}
        found.cuts |= ends
        found.lengths |= ends - found.weight_sizes
    elif op == "Trilu":
        found.lengths.update(abs(int(n)) for n, _ in _constants(node.inputs[1:]))
    elif op in _BOUNDING:
        for number, is_whole in _constants(node.inputs):
            found.bounds.update([number] if on_data else [])
            found.compared.update([number] if reads_input and op in COMPARISONS else [])
            found.lengths.update([abs(int(number))] if is_whole or not on_data else [])
    elif op in ("Add", "Sub", "Mod", "Div"):
        for number, is_whole in _constants(node.inputs):
            if is_whole:
                found.cuts.add(abs(int(number)))
                is_size = abs(number) in found.weight_sizes
                found.lengths.update([] if is_size else [abs(int(number))])
            elif reads_input and op in ("Add", "Sub") and abs(number) > 3:
                found.bounds.add(number if op == "Sub" else -number)


def _constants(values: Sequence[ir.Value | None]) -> Iterator[tuple[float, bool]]:
    """The least and the greatest number of each small constant, and whether it is an integer."""
    for value in values:
        array = small_constant(value)
        if array is not None and array.size and (array.dtype.kind in "iu" or is_float(array.dtype)):
            numbers = array.astype(np.float64)
            for number in numbers if numbers.size <= 4 else (numbers.min(), numbers.max()):
                if np.isfinite(number):
                    yield float(number), array.dtype.kind in "iu"
