"""What holds for a value on every input: its type, its shape and, for sizes, its data."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from onnxfuse.graph.dims import Dim, Shape, Symbols
from onnxfuse.graph.nodes import attribute, kind, operand

Array: TypeAlias = npt.NDArray[Any]

FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)
INDEX_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
# The most elements that are followed symbolically.
MAX_DATA = 64
# Below this, float32 holds every whole number.
WHOLE_FLOATS = 1 << 24
_MAX_CHANNELS = 8
_CONSTANT_TYPES = {"value_float": np.float32, "value_int": np.int64}


@dataclass(frozen=True, slots=True, eq=False)
class Fact:
    dtype: ir.DataType | None = None
    shape: Shape | None = None
    data: Array | None = None  # of Dim objects


UNKNOWN = Fact()


class Facts:
    """The facts about all values of one model."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.symbols = Symbols()
        # Where to read each symbol at run time: an input of the main graph, and an axis.
        self.sources: dict[str, tuple[ir.Value, int]] = {}
        # With attention, Reshape and Concat are taken to treat empty tensors like any other.
        self.has_attention = False
        # Types and shapes that the user declared for custom ops, by op.
        self.custom_ops: dict[str, Any] = {}
        self.bounds: dict[ir.Value, tuple[float, float]] = {}
        self._known: dict[ir.Value, Fact] = {}

    def __getitem__(self, value: ir.Value | None) -> Fact:
        if value is None:
            return UNKNOWN
        fact = self._known.get(value)
        if fact is None:
            tensor = tensor_of(value)
            if tensor is None:
                return UNKNOWN
            fact = self._known[value] = _constant_fact(tensor)
        return fact

    def __setitem__(self, value: ir.Value, fact: Fact) -> None:
        self._known[value] = fact

    def __contains__(self, value: ir.Value) -> bool:
        return value in self._known

    def forget(self, values: Iterable[ir.Value]) -> None:
        for value in values:
            self._known.pop(value, None)

    def shape(self, value: ir.Value | None) -> Shape | None:
        return self[value].shape

    def nominal(self, value: ir.Value | None) -> Shape | None:
        """The shape if axes of one name are equally long. A rewrite must be right otherwise too."""
        shape = self[value].shape
        return None if shape is None else tuple(map(self.symbols.nominal, shape))

    def rank(self, value: ir.Value | None) -> int | None:
        shape = self[value].shape
        return None if shape is None else len(shape)

    def dtype(self, value: ir.Value | None) -> ir.DataType | None:
        return self[value].dtype

    def nbytes(self, value: ir.Value) -> int | None:
        """The size of a value whose shape is fixed."""
        fact = self[value]
        shape = fixed(fact.shape)
        if shape is None or fact.dtype is None or fact.dtype == ir.DataType.STRING:
            return None
        return math.ceil(math.prod(shape) * fact.dtype.itemsize)

    def dims(self, value: ir.Value | None) -> list[Dim] | None:
        """The elements of a small integer tensor."""
        data = self[value].data
        return None if data is None else list(data.flat)

    def ints(self, value: ir.Value | None) -> list[int] | None:
        dims = fixed(self.dims(value))
        return None if dims is None else list(dims)

    def setting(self, node: ir.Node, name: str, index: int) -> list[int] | None:
        """Integers that are an attribute in old opsets and an input in new ones.

        The list is empty if the node has neither, and None if they are not constant.
        """
        if name in node.attributes:
            return list(attribute(node, name))
        return [] if operand(node, index) is None else self.ints(node.inputs[index])

    def reduced_axes(self, node: ir.Node) -> tuple[int, ...] | None:
        """The axes of a reduction, counted from the end, in order."""
        axes, rank = self.setting(node, "axes", 1), self.rank(node.inputs[0])
        if node.op_type == "GlobalAveragePool":
            return None if rank is None else tuple(range(2 - rank, 0))
        if axes is None:
            return None
        if not axes and attribute(node, "noop_with_empty_axes"):
            return ()
        if rank is None:
            return tuple(sorted(axes)) if axes and max(axes) < 0 else None
        if any(not -rank <= axis < rank for axis in axes):
            return None
        return tuple(sorted({axis % rank - rank for axis in axes or range(rank)}))

    def may_be_long(self, dim: Dim) -> bool:
        """Whether it counts the samples of a signal, which float32 cannot after 17 minutes."""
        sources = (self.sources.get(axis) for axis in self.symbols.origins(dim))
        return any(
            fact.dtype in (*FLOATS, ir.DataType.INT16)
            and len(fact.shape or ()) <= 3
            and all(size <= _MAX_CHANNELS for size in fact.shape or () if isinstance(size, int))
            for fact in (self[source[0]] for source in sources if source)
        )

    def fits_into(self, value: ir.Value, shape: Shape | None) -> bool:
        """Whether broadcasting `value` against `shape` is sure to give `shape`."""
        own = self.shape(value)
        if own is None or shape is None:
            return own == ()
        return self.symbols.broadcast_shapes(shape, own) == shape


def tensor_of(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The contents of a constant. An initializer that the caller may override is not one."""
    return None if value is None or value.is_graph_input() else value.const_value


def constant_tensor(node: ir.Node | None) -> ir.TensorProtocol | None:
    """What a Constant node holds, unless that is text or sparse."""
    if node is None or kind(node) != "Constant":
        return None
    for name, dtype in _CONSTANT_TYPES.items():
        if (held := attribute(node, name, attribute(node, f"{name}s"))) is not None:
            return ir.Tensor(np.array(held, dtype))
    tensor: ir.TensorProtocol | None = attribute(node, "value")
    return tensor


def array_of(value: ir.Value | None) -> Array | None:
    tensor = tensor_of(value)
    return None if tensor is None else tensor.numpy()


def dims_of(tensor: ir.TensorProtocol) -> tuple[int, ...]:
    return tuple(tensor.shape.numpy())


def lazy(compute: Callable[[], Array], dtype: ir.DataType, dims: Sequence[int]) -> ir.LazyTensor:
    """A tensor that is computed each time that it is written, and never kept."""

    def make() -> ir.TensorProtocol:
        return ir.Tensor(np.asarray(compute(), dtype.numpy(), order="C").reshape(dims))

    return ir.LazyTensor(make, dtype, ir.Shape(dims))


def scalar_of(value: ir.Value | None) -> float | None:
    """The number in a constant of one element, whatever its rank."""
    tensor = tensor_of(value)
    if tensor is None or tensor.size != 1 or tensor.dtype == ir.DataType.STRING:
        return None
    number = tensor.numpy().item()
    return None if isinstance(number, complex) else float(number)


def fixed(dims: Shape | list[Dim] | None) -> tuple[int, ...] | None:
    """The dimensions, if all are plain numbers."""
    if dims is None or not all(isinstance(dim, int) for dim in dims):
        return None
    return tuple(dims)  # type: ignore[arg-type]


def as_data(dims: Any) -> Array:
    return np.array(dims, dtype=object)


def _constant_fact(tensor: ir.TensorProtocol) -> Fact:
    followed = tensor.dtype in INDEX_TYPES and tensor.size <= MAX_DATA
    data = tensor.numpy().astype(np.int64).astype(object) if followed else None
    return Fact(tensor.dtype, tuple(tensor.shape.numpy()), data)
