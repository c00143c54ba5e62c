"""Works out what each input means, from the ops that read it. Names are only a hint."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import onnx_ir as ir

from onnxfuse.graph.dataflow import (
    COMPARISONS,
    MOVERS,
    scalar_constant,
    small_constant,
    weight_shape,
)
from onnxfuse.graph.interface import Port
from onnxfuse.graph.nodes import attribute, operand
from onnxfuse.run.values import is_float

Kind = Literal[
    "data", "positive", "index", "position", "mask", "bias", "length", "last", "total", "shape"
]

_KIND_BY_SLOT: dict[tuple[str, int], Kind] = {
    ("LSTM", 4): "length",
    ("GRU", 4): "length",
    ("RNN", 4): "length",
    ("ReverseSequence", 1): "length",
    ("GroupQueryAttention", 5): "last",
    ("GroupQueryAttention", 6): "total",
    ("GroupQueryAttention", 9): "position",
    ("MultiHeadAttention", 4): "mask",
    ("MultiHeadAttention", 5): "bias",
    ("EmbedLayerNormalization", 7): "mask",
    ("Reshape", 1): "shape",
    ("Log", 0): "positive",
    ("Sqrt", 0): "positive",
    ("BatchNormalization", 4): "positive",
}
# (op, slot of the indices) -> slot of the table whose rows they pick
_TABLE_BY_SLOT = {
    ("Gather", 1): 0,
    ("GatherElements", 1): 0,
    ("GatherBlockQuantized", 1): 0,
    ("EmbedLayerNormalization", 0): 2,
    ("EmbedLayerNormalization", 1): 4,
    ("EmbedLayerNormalization", 8): 3,
    ("RotaryEmbedding", 1): 2,
    ("RotaryEmbedding", 3): 1,
}
_VOCABULARIES = [
    *("keys_strings", "keys_int64s", "cats_strings", "cats_int64s", "classes_strings"),
    *("pool_strings", "pool_int64s", "string_vocabulary", "int64_vocabulary", "stopwords"),
]
_TEXT_STEPS = frozenset({"StringNormalizer", "Tokenizer", "StringSplit", "ArrayFeatureExtractor"})
_SAMPLE_RATES = (16000, 8000)
_LARGEST_SETTING = 4


@dataclass(frozen=True)
class Role:
    kind: Kind = "data"
    limit: int | None = None  # indices must stay below it
    # Values that the graph treats specially: compared with, or listed in a vocabulary.
    choices: list[Any] = field(default_factory=list)
    span: tuple[float, float] | None = None  # where a tree ensemble's thresholds lie


@dataclass(frozen=True)
class Read:
    """A node that reads an input's elements, with `offset` added to them on the way."""

    node: ir.Node
    slot: int
    offset: int

    @property
    def place(self) -> tuple[str, int]:
        return self.node.op_type, self.slot

    @property
    def other(self) -> ir.Value | None:
        return operand(self.node, 1 - self.slot) if self.slot < 2 else None


def find_role(value: ir.Value, port: Port) -> Role:
    reads = list(_reads(value, port))
    words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", port.name).lower()))
    if port.dtype is None:
        return Role()
    if port.dtype.kind == "b":
        return Role("mask" if len(port.shape or ()) >= 2 else "data")
    if is_float(port.dtype) and "map" not in port.containers:
        return Role(_float_kind(port, reads, words), span=_threshold_span(reads))
    choices = list(dict.fromkeys(choice for read in reads for choice in _choices(read)))
    if port.dtype.kind not in "iu":
        return Role(choices=choices)
    if words & {"sr", "rate", "samplerate"}:
        choices = list(dict.fromkeys([*choices, *_SAMPLE_RATES]))
    limit = min((rows for read in reads if (rows := _table_rows(read))), default=None)
    return Role(_integer_kind(port, reads, words, limit), limit, choices)


def _reads(value: ir.Value, port: Port) -> Iterator[Read]:
    integer = port.dtype is not None and port.dtype.kind in "iu"
    pending, seen = [(value, 0)], {value}
    while pending:
        current, offset = pending.pop()
        for node, slot in current.uses():
            read = Read(node, slot, offset)
            yield read
            step = _step(read, integer)
            for output in node.outputs if step is not None else ():
                if output not in seen:
                    seen.add(output)
                    pending.append((output, offset + (step or 0)))


def _step(read: Read, integer: bool) -> int | None:
    """What a node adds to the elements that it passes on, or None if it does more than that."""
    op_type, slot = read.place
    if op_type == "Concat" or (slot == 0 and (op_type in MOVERS or op_type in _TEXT_STEPS)):
        return 0
    if integer and op_type == "Where" and slot > 0:
        return 0
    if integer and (op_type == "Add" or read.place == ("Sub", 0)):
        amount = scalar_constant(read.other)
        if amount is not None and amount.is_integer():
            return int(amount if op_type == "Add" else -amount)
    return None


def _table_rows(read: Read) -> int | None:
    if read.place == ("OneHot", 0):
        return int(scalar_constant(operand(read.node, 1)) or 0) or None
    if read.place not in _TABLE_BY_SLOT:
        return None
    shape = weight_shape(operand(read.node, _TABLE_BY_SLOT[read.place]))
    axis = attribute(read.node, "axis", attribute(read.node, "gather_axis", 0))
    if not shape or not -len(shape) <= axis < len(shape):
        return None
    return max(int(shape[axis]) - read.offset, 1)


def _choices(read: Read) -> Iterator[Any]:
    for name in _VOCABULARIES:
        for entry in attribute(read.node, name, ()):
            yield entry.decode(errors="replace") if isinstance(entry, bytes) else entry
    if read.node.op_type not in COMPARISONS or (constant := small_constant(read.other)) is None:
        return
    if constant.dtype.kind in "OS":
        yield from (text.decode() if isinstance(text, bytes) else text for text in constant)
    elif constant.dtype.kind in "iu" and (constant.size == 1 or read.node.op_type == "Equal"):
        yield from (int(number) - read.offset for number in constant)


def _threshold_span(reads: list[Read]) -> tuple[float, float] | None:
    thresholds = [t for read in reads for t in attribute(read.node, "nodes_values", ())]
    thresholds = [threshold for threshold in thresholds if math.isfinite(threshold)]
    if not thresholds:
        return None
    margin = (max(thresholds) - min(thresholds)) / 8 or 1.0
    return min(thresholds) - margin, max(thresholds) + margin


def _slot_kind(reads: list[Read]) -> Kind | None:
    return next((_KIND_BY_SLOT[read.place] for read in reads if read.place in _KIND_BY_SLOT), None)


def _float_kind(port: Port, reads: list[Read], words: set[str]) -> Kind:
    if (kind := _slot_kind(reads)) in ("positive", "bias"):
        return kind or "data"
    if any(_is_inverted(read) and _feeds_huge_factor(read.node) for read in reads):
        return "mask"
    if "mask" in words and port.shape:
        added = any(read.place in (("Add", 0), ("Add", 1), ("Attention", 3)) for read in reads)
        return "bias" if added else "mask"
    # A few numbers that only multiply are settings, such as a temperature or a speed.
    sizes = [dim if isinstance(dim, int) else math.inf for dim in port.shape or ()]
    users = {read.node.op_type for read in reads} - MOVERS
    if port.shape is not None and len(sizes) <= 1 and math.prod(sizes) <= _LARGEST_SETTING:
        return "positive" if users and users <= {"Mul", "Div", "Pow", "Resize"} else "data"
    return "data"


def _integer_kind(port: Port, reads: list[Read], words: set[str], limit: int | None) -> Kind:
    rank = len(port.shape or ())
    if kind := _slot_kind(reads):
        return kind
    if rank and (words & {"position", "positions", "pos"} or any(map(_makes_angles, reads))):
        return "position"
    if limit is not None:
        return "index"
    if rank and "mask" in words:
        return "mask"
    per_row = rank == 1 or (port.shape or ())[1:] == (1,)
    if per_row and any(map(_bounds_a_range, reads)):
        return "length"
    if words & {"len", "lens", "length", "lengths"}:
        return "length"
    return "mask" if rank >= 2 and any(map(_acts_as_mask, reads)) else "data"


def _is_inverted(read: Read) -> bool:
    return read.place == ("Sub", 1) and scalar_constant(read.other) == 1


def _feeds_huge_factor(node: ir.Node) -> bool:
    return any(
        user.op_type == "Mul" and (scalar_constant(operand(user, 1 - slot)) or 0) <= -1e3
        for user, slot in node.outputs[0].uses()
    )


def _acts_as_mask(read: Read) -> bool:
    if read.node.op_type == "Cast":
        return bool(attribute(read.node, "to") == ir.DataType.BOOL)
    if read.node.op_type == "Equal":
        return scalar_constant(read.other) in (0, 1)
    return _is_inverted(read) or read.place == ("Attention", 3)


def _bounds_a_range(read: Read) -> bool:
    ordering = read.node.op_type in COMPARISONS - {"Equal"}
    return ordering and scalar_constant(read.other) is None


def _makes_angles(read: Read) -> bool:
    """Whether a sine or cosine of multiples of the input is taken, as in rotary embeddings."""
    if read.node.op_type == "RotaryEmbedding":
        return True
    if read.node.op_type not in ("Mul", "MatMul", "Einsum"):
        return False
    nodes = [read.node]
    for _ in range(4):
        nodes = [user for node in nodes for user in node.outputs[0].consumers()]
        if any(node.op_type in ("Sin", "Cos") for node in nodes):
            return True
        nodes = [node for node in nodes if node.op_type in MOVERS or node.op_type == "Concat"]
    return False
