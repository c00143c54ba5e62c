"""What is known of an op. Each op is defined once, in the module of its family."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from functools import cache
from typing import TypeVar

import onnx_ir as ir
from onnx.defs import OpSchema

from onnxfuse.graph import links
from onnxfuse.graph.dims import Dim, Shape
from onnxfuse.graph.facts import Fact, Facts
from onnxfuse.graph.nodes import PRIVATE, kind
from onnxfuse.graph.schemas import schema_at
from onnxfuse.ops.spelling import Speller

T = TypeVar("T")
ShapeFunction = Callable[[ir.Node, Facts], Fact | Sequence[Fact]]
# The node's outputs in simpler ops. Those that are None or missing must be unread.
Results = ir.Value | Sequence[ir.Value | None]
Expansion = Callable[[ir.Node, Speller], Results]

# Before 7, arithmetic broadcasts by other rules. Later ones may change any op.
KNOWN_OPSETS = range(7, 30)


class Trait(Flag):
    NONE = 0
    UNARY = auto()  # the result at a position depends only on the first input there
    BROADCASTING = auto()  # the same, for all inputs once they are broadcast
    ROW_BIAS = auto()  # but its second input must be a vector
    ALONG_AXIS = auto()  # it works along the axis that `axis` names, and treats all others alike
    BY_AXIS = auto()  # it treats each axis as its settings for that axis say
    ACTIVATION = auto()
    REDUCTION = auto()
    NORM = auto()  # it normalises each row of its first input
    PRODUCT = auto()  # it sums products of floats
    WEIGHT_PRODUCT = auto()  # it multiplies each row of its first input by a matrix
    MOVEMENT = auto()  # it returns elements of its inputs, so it adds no error
    HALF_SAFE = auto()  # arithmetic that may run in float16
    STATISTIC = auto()  # arithmetic that float16 overflows or blurs
    RANDOM = auto()
    QUANTIZE = auto()
    DEQUANTIZE = auto()
    FUNCTION = auto()  # a file that holds it must define it as a function


@dataclass(frozen=True)
class Op:
    shape: ShapeFunction | None  # without one, onnx's inference is used
    traits: Trait
    attributes: frozenset[str]
    values: Mapping[str, tuple[object, ...]]  # attributes that rules know at these values only
    opsets: range  # those at which rules know what the op means
    # How many inputs and outputs rules know. Without a number, they know no optional one.
    inputs: int | None
    outputs: int | None
    expansion: Expansion | None
    mask: int | None  # the input that holds an additive attention mask
    flops: int  # for each element of the first input
    axes: int | None  # the input that names the axes which the settings are for
    per_axis: tuple[int, ...]  # the inputs that otherwise list one or two numbers for every axis

    def lists(self, node: ir.Node) -> bool:
        """Whether the node has no attribute that came after this definition was written."""
        listed = (name in self.attributes or name in self.values for name in node.attributes)
        return Trait.FUNCTION in self.traits or all(listed)


OPS: dict[str, Op] = {}


def define(
    names: str,
    shape: ShapeFunction | None = None,
    traits: Trait = Trait.NONE,
    attributes: str = "",
    *,
    values: Mapping[str, tuple[object, ...]] | None = None,
    opsets: range = KNOWN_OPSETS,
    inputs: int | None = None,
    outputs: int | None = None,
    expansion: Expansion | None = None,
    mask: int | None = None,
    flops: int = 0,
    axes: int | None = None,
    per_axis: tuple[int, ...] = (),
) -> None:
    """Ops and attributes are separated by spaces, and ops are named as `kind` names them."""
    known = frozenset(attributes.split())
    parts = inputs, outputs, expansion, mask, flops, axes, per_axis
    op = Op(shape, traits, known, values or {}, opsets, *parts)
    for name in names.split():
        assert name not in OPS, f"{name} is defined twice"
        OPS[name] = op


def having(traits: Trait) -> frozenset[str]:
    """The ops that have any of these traits."""
    return frozenset(name for name, op in OPS.items() if op.traits & traits)


def unhandled_part(node: ir.Node, opset: int | None = None) -> str | None:
    """What keeps rules from acting on a node: its op, version, an attribute, input or output.

    A rule that only looks ahead may leave out the opset, since its commit asks again with it.
    """
    op = OPS.get(kind(node))
    if op is None:
        return "its op has no definition"
    # We write these ourselves. The further attributes of a call only fill in its function's body.
    if node.domain == PRIVATE or Trait.FUNCTION in op.traits:
        return None
    if not node.domain and opset is not None and opset not in op.opsets:
        return f"it is the version of opset {opset}"
    for name, found in node.attributes.data.items():
        if name in op.values and found.value not in op.values[name]:
            return f"it uses {name}={found.value}"
        if found.is_ref() or (name not in op.attributes and name not in op.values):
            return f"it uses {name}"
    inputs, outputs = (1, 1) if node.domain else _required(node.op_type)
    inputs, outputs = op.inputs or inputs, op.outputs or outputs
    for index, value in enumerate(node.inputs[inputs:], inputs):
        if value is not None:
            return f"it uses input {index}"
    read = filter(links.is_used, node.outputs[outputs:])
    return next((f"its output '{value.name}' is read" for value in read), None)


@cache
def _required(op_type: str) -> tuple[int, int]:
    """How many inputs and outputs a standard op has, apart from the optional ones."""
    schema = schema_at(op_type, KNOWN_OPSETS[-1])
    if schema is None:
        return 1, 1
    variadic = OpSchema.FormalParameterOption.Variadic
    return (
        sys.maxsize if any(x.option == variadic for x in schema.inputs) else schema.min_input,
        sys.maxsize if any(x.option == variadic for x in schema.outputs) else schema.min_output,
    )


class NotInferableError(Exception):
    """A shape function lacks something that it needs."""


def need(known: T | None) -> T:
    if known is None:
        raise NotInferableError
    return known


def shape_of(node: ir.Node, facts: Facts, index: int = 0) -> Shape:
    return need(facts.shape(node.inputs[index]))


def like_input(node: ir.Node, facts: Facts, shape: Iterable[Dim] | None) -> Fact:
    """A result with the first input's type."""
    return Fact(facts.dtype(node.inputs[0]), None if shape is None else tuple(shape))


def same_shape(node: ir.Node, facts: Facts) -> Fact:
    return like_input(node, facts, facts.shape(node.inputs[0]))
