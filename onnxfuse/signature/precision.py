"""Follows floating-point types through a graph, to find how precise each output can be."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from onnxfuse.graph.dataflow import COMPARISONS, MOVERS, SHAPE_READERS, computed_values, values_read
from onnxfuse.graph.facts import constant_tensor
from onnxfuse.graph.nodes import attribute, operand, subgraphs

# The relative L2 error that rounding may cause in each type.
RELATIVE = {"float64": 1e-6, "float32": 2.5e-5, "float16": 4e-3, "bfloat16": 2e-2}
_BY_PRECISION = (ir.DataType.DOUBLE, ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_DISCRETE = COMPARISONS | SHAPE_READERS | {"ArgMax", "ArgMin", "NonZero", "IsNaN", "IsInf"}
_NOT_FLOAT = _DISCRETE | {"NonMaxSuppression", "QuantizeLinear", "DynamicQuantizeLinear"}
_TYPE_SLOT = {"Where": 1, "CastLike": 1, "OneHot": 2}
_EXACT = MOVERS | {"Concat", "Where", "Neg", "Abs", "Relu", "SequenceConstruct", "ConstantOfShape"}


@dataclass(frozen=True)
class Segment:
    """A stretch of an output that is joined from pieces of different precision."""

    axis: int
    indices: range
    narrowest: str


@dataclass(frozen=True)
class Precision:
    narrowest: str  # the least precise type that the output's values were rounded to
    segments: tuple[Segment, ...] = ()  # those that are more precise than that


def float_types(graph: ir.Graph) -> dict[ir.Value, ir.DataType]:
    """The type of each value that is seen to be a float. onnx's inference stops at contrib ops."""
    types: dict[ir.Value, ir.DataType] = {}
    for node in graph.all_nodes():
        for value in filter(None, node.inputs):
            if value.dtype in _BY_PRECISION:
                types[value] = value.dtype
        dtype = _result_type(node, types)
        for value in node.outputs if node.op_type == "Split" else node.outputs[:1]:
            if (found := value.dtype or dtype) in _BY_PRECISION:
                types[value] = found
        if node.op_type.startswith("Skip") and len(node.outputs) > 3 and dtype:
            types[node.outputs[3]] = dtype
    return types


def _result_type(node: ir.Node, types: dict[ir.Value, ir.DataType]) -> ir.DataType | None:
    op = node.op_type
    if (tensor := constant_tensor(node)) is not None:
        return tensor.dtype
    if op == "Cast":
        return next((each for each in _BY_PRECISION if each == attribute(node, "to")), None)
    if op == "ConstantOfShape":
        return getattr(attribute(node, "value"), "dtype", ir.DataType.FLOAT)
    if op in _NOT_FLOAT or op.startswith("QLinear") or op in ("If", "Loop", "Scan"):
        return None
    if op in MOVERS or op in _TYPE_SLOT or op == "Pow":
        source = operand(node, _TYPE_SLOT.get(op, 0))
        return types.get(source) if source else None
    return next((types[value] for value in node.inputs if value in types), None)


def output_precisions(model: ir.Model) -> dict[str, Precision]:
    """Weights that are stored narrow do not count, nor does a mask that is cast to a float."""
    ranks: dict[ir.Value, int] = {}
    _rank_values(model.graph, float_types(model.graph), computed_values(model.graph), ranks)
    found = {}
    for output in model.graph.outputs:
        rank, node, segments = ranks.get(output, 0), output.producer(), []
        pieces = list(filter(None, node.inputs)) if node and node.op_type == "Concat" else []
        # An output is no more precise than its own type, so only a wide one can have such pieces.
        floor = _BY_PRECISION.index(output.dtype) if output.dtype in _BY_PRECISION else rank
        if node and rank > floor and any(ranks.get(piece, 0) < rank for piece in pieces):
            ShapeInferencePass(check_type=False, strict_mode=False)(model)
            axis, start = attribute(node, "axis"), 0
            for piece in pieces:
                if piece.shape is None or not isinstance(size := piece.shape[axis], int):
                    break
                if (own := ranks.get(piece, 0)) < rank:
                    segments.append(Segment(axis, range(start, start + size), _name(own)))
                start += size
        found[output.name or ""] = Precision(_name(rank), tuple(segments))
    return found


def _name(rank: int) -> str:
    return _BY_PRECISION[rank].numpy().name


def _rank_values(
    graph: ir.Graph,
    types: dict[ir.Value, ir.DataType],
    computed: set[ir.Value],
    ranks: dict[ir.Value, int],
) -> None:
    for node in graph:
        if node.op_type in _DISCRETE or not node.outputs or node.outputs[0] not in computed:
            continue
        for body in subgraphs(node):
            _rank_values(body, types, computed, ranks)
        inner = [value for body in subgraphs(node) for value in body.outputs]
        rank = max((ranks.get(value, 0) for value in (*values_read(node), *inner)), default=0)
        converts = node.op_type in ("Cast", "CastLike") and node.inputs[0] in types
        if (converts or node.op_type not in _EXACT) and node.outputs[0] in types:
            rank = max(rank, _BY_PRECISION.index(types[node.outputs[0]]))
        ranks.update(dict.fromkeys(node.outputs, rank))
