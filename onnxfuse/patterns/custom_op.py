"""The types and shapes of an op that onnxfuse does not know."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse.errors import InputError
from onnxfuse.graph.dims import Dim, Shape
from onnxfuse.graph.facts import Fact, Facts
from onnxfuse.graph.nodes import label
from onnxfuse.ops.definition import ShapeFunction
from onnxfuse.patterns.declaration import (
    STANDARD_DOMAINS,
    DeclarationError,
    guess,
    split_id,
    text,
    texts,
)

_ANY_AXES, _ANY_SIZE = "...", "?"
_TYPE = re.compile(r"\s*(?P<dtype>\w+)\s*\[(?P<axes>[^][]*)]\s*")
_AXIS = re.compile(r"[0-9]+|[^\W\d]\w*|\?|\.\.\.")
_DTYPES = {dtype.name.lower(): dtype for dtype in ir.DataType if dtype} | {
    "float32": ir.DataType.FLOAT,
    "float64": ir.DataType.DOUBLE,
}


@dataclass(frozen=True)
class CustomOp:
    """Declares the op "domain::Op" by its types, such as "float[batch,length,64]".

    A name stands for one size within a node, `?` for any size, and `...` for any run of axes.
    """

    id: str
    inputs: Sequence[str]
    outputs: Sequence[str]

    def __post_init__(self) -> None:
        if split_id("id", text("id", self.id))[0] in STANDARD_DOMAINS:
            raise DeclarationError(f"'{self.id}' needs a custom domain, as in my.domain::Op", "id")
        for field in ("inputs", "outputs"):
            object.__setattr__(self, field, texts(field, getattr(self, field)))
            for each in getattr(self, field):
                _parse(field, each)
        if not self.outputs:
            raise DeclarationError("'outputs' is empty", "outputs")


@dataclass(frozen=True)
class _Type:
    spelling: str
    dtype: ir.DataType
    axes: tuple[str, ...]


def _parse(field: str, spelling: str) -> _Type:
    def wrong(cause: str) -> DeclarationError:
        return DeclarationError(f"in '{spelling}', {cause}", field, spelling)

    found = _TYPE.fullmatch(spelling)
    if found is None:
        raise wrong("expected a type and a shape, such as float[batch,64] or float[...]")
    if found["dtype"] not in _DTYPES:
        raise wrong(f"there is no element type '{found['dtype']}'{guess(found['dtype'], _DTYPES)}")
    axes = tuple(each.strip() for each in found["axes"].split(",")) if found["axes"].strip() else ()
    for axis in axes:
        if not _AXIS.fullmatch(axis):
            raise wrong(f"the axis '{axis}' must be a number, a name, ? or ...")
    if axes.count(_ANY_AXES) > 1:
        raise wrong("... can stand only once")
    return _Type(spelling, _DTYPES[found["dtype"]], axes)


def shape_function(op: CustomOp) -> ShapeFunction:
    inputs = [_parse("inputs", each) for each in op.inputs]
    outputs = [_parse("outputs", each) for each in op.outputs]

    def infer(node: ir.Node, facts: Facts) -> list[Fact]:
        # Rules would build on a wrong declaration, so one that the model contradicts is an error.
        subject = f"{op.id} '{label(node)}'"
        if len(node.inputs) > len(inputs) or len(node.outputs) > len(outputs):
            raise InputError(
                f"{subject} has {len(node.inputs)} inputs and {len(node.outputs)} outputs, "
                f"but is declared with {len(inputs)} and {len(outputs)}"
            )
        bound: dict[str, Shape] = {}
        for value, declared in zip(node.inputs, inputs, strict=False):
            if value is not None and not _bind(declared, facts[value], bound):
                raise InputError(
                    f"{subject} is declared to read {declared.spelling}, "
                    f"but '{value.name}' is {_spell(facts[value])}"
                )
        return [Fact(each.dtype, _resolve(each, bound, facts)) for each in outputs]

    return infer


def _bind(declared: _Type, fact: Fact, bound: dict[str, Shape]) -> bool:
    """Note the sizes that the names stand for. False if the value cannot be of this type."""
    if fact.dtype not in (None, declared.dtype):
        return False
    if fact.shape is None:
        return True
    spare = len(fact.shape) - len(declared.axes)
    if spare < -1 or (spare and _ANY_AXES not in declared.axes):
        return False
    rest = fact.shape
    for axis in declared.axes:
        count = spare + 1 if axis == _ANY_AXES else 1
        sizes, rest = rest[:count], rest[count:]
        if axis == _ANY_SIZE:
            continue
        wanted = (int(axis),) if axis.isdigit() else bound.setdefault(axis, sizes)
        if len(wanted) != len(sizes) or any(map(_differ, wanted, sizes)):
            return False
    return True


def _differ(a: Dim, b: Dim) -> bool:
    return isinstance(a, int) and isinstance(b, int) and a != b


def _resolve(declared: _Type, bound: dict[str, Shape], facts: Facts) -> Shape | None:
    if _ANY_AXES in declared.axes and _ANY_AXES not in bound:
        return None
    shape: list[Dim] = []
    for axis in declared.axes:
        if axis.isdigit():
            shape.append(int(axis))
        elif axis == _ANY_SIZE:
            shape.append(facts.symbols.unknown())
        else:
            shape += bound.setdefault(axis, (facts.symbols.unknown(),))
    return tuple(shape)


def _spell(fact: Fact) -> str:
    sizes = [_ANY_AXES] if fact.shape is None else map(str, fact.shape)
    axes = ",".join(_ANY_SIZE if "#" in size else size for size in sizes)
    return f"{fact.dtype.name.lower() if fact.dtype else 'tensor'}[{axes}]"
