"""Stores each weight once. No number that the model computes with changes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable
from functools import partial
from hashlib import blake2b
from operator import methodcaller

import numpy as np
import onnx_ir as ir

from onnxfuse.engine import driver
from onnxfuse.engine.builder import Builder
from onnxfuse.engine.workspace import Workspace
from onnxfuse.files import FileTensor
from onnxfuse.graph import links
from onnxfuse.graph.facts import FLOATS, INDEX_TYPES, Array, dims_of
from onnxfuse.graph.nodes import kind
from onnxfuse.runtimes.features import Feature
from onnxfuse.shrink.readers import may_be_computed, own_weights

# A node costs about a hundred bytes, and hides its weight from whoever reads the graph.
MIN_TRANSPOSED_BYTES = 4096
MIN_UNIFORM_BYTES = 16384

_SAMPLES = 6
_CONSTANT_OF_SHAPE_OPSET = 9
_FILLABLE = {*FLOATS, *INDEX_TYPES} - {ir.DataType.BFLOAT16}

Weight = tuple[ir.Value, ir.TensorProtocol]


def compact(workspace: Workspace, *, fills: bool = True) -> dict[str, int]:
    """Returns the bytes saved by cause. With `fills`, a weight of one value is made at load."""
    saved = Counter[str]()
    for group in _lookalikes(workspace.graph):
        distinct = _merge_equal(group, workspace, saved)
        if workspace.target.allows(Feature.COMPUTED_WEIGHTS):
            stored = _fill_uniform(distinct, workspace, saved) if fills else distinct
            _merge_transposed(stored, workspace, saved)
    workspace.tidy(reorder=bool(saved))
    return dict(saved)


def _lookalikes(graph: ir.Graph) -> list[list[Weight]]:
    """Groups of weights that may be equal, or transposed copies, or of one value."""
    by_form: dict[Hashable, list[Weight]] = defaultdict(list)
    for value, tensor in own_weights(graph):
        if tensor.dtype != ir.DataType.STRING and tensor.size:
            dims = dims_of(tensor)
            form = tuple(sorted(dims)) if len(dims) == 2 else dims
            by_form[tensor.dtype, form].append((value, tensor))
    by_sample: dict[tuple[Hashable, tuple[bytes, ...]], list[Weight]] = defaultdict(list)
    for key, weights in by_form.items():
        for value, tensor in weights:
            if len(weights) > 1 or _may_fill(tensor):
                by_sample[key, _sample(tensor)].append((value, tensor))
    return [
        group for (_, sample), group in by_sample.items() if len(group) > 1 or len(set(sample)) == 1
    ]


def _may_fill(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype in _FILLABLE and tensor.nbytes >= MIN_UNIFORM_BYTES


def _sample(tensor: ir.TensorProtocol) -> tuple[bytes, ...]:
    """A few elements. Of a matrix they are on the diagonal, which transposing keeps."""
    if tensor.dtype.bitwidth < 8:
        return ()
    dims, width = dims_of(tensor), int(tensor.dtype.itemsize)
    count, stride = (min(dims), dims[1] + 1) if len(dims) == 2 else (tensor.size, 1)
    places = [(count - 1) * step // (_SAMPLES - 1) * stride for step in range(_SAMPLES)]
    if isinstance(tensor, FileTensor):
        span = tensor.span
        return tuple(span.file.read(span.offset + place * width, width) for place in places)
    return tuple(element.tobytes() for element in tensor.numpy().flat[places])


def _bits(tensor: ir.TensorProtocol) -> Array:
    """The elements as raw bits, so that NaN equals itself and −0 differs from 0."""
    return tensor.numpy().view(f"u{int(tensor.dtype.itemsize)}")


def _digest(tensor: ir.TensorProtocol) -> bytes:
    digest = blake2b()
    for chunk in tensor.span.chunks() if isinstance(tensor, FileTensor) else [tensor.tobytes()]:
        digest.update(chunk)
    return digest.digest()


def _same(weight: ir.Value, _build: Builder) -> ir.Value:
    return weight


def _merge_equal(group: list[Weight], workspace: Workspace, saved: Counter[str]) -> list[Weight]:
    shapes = Counter(dims_of(tensor) for _, tensor in group)
    firsts: dict[Hashable, Weight] = {}
    for value, tensor in group:
        dims = dims_of(tensor)
        key = dims, _digest(tensor) if shapes[dims] > 1 else None
        first = firsts.setdefault(key, (value, tensor))[0]
        if first is not value:
            driver.recompute(value, partial(_same, first), workspace)
            saved["equal weights"] += tensor.nbytes
    return list(firsts.values())


def _fill_uniform(group: list[Weight], workspace: Workspace, saved: Counter[str]) -> list[Weight]:
    """Returns the weights that are still stored."""
    stored = []
    for value, tensor in group:
        allowed = workspace.facts.opset >= _CONSTANT_OF_SHAPE_OPSET and may_be_computed(value)
        element = _only_element(tensor) if allowed and _may_fill(tensor) else None
        if element is None:
            stored.append((value, tensor))
            continue
        driver.recompute(value, partial(_filled, element, dims_of(tensor)), workspace)
        saved["constants of one value"] += tensor.nbytes
    return stored


def _filled(element: Array, dims: tuple[int, ...], build: Builder) -> ir.Value:
    return build.op("ConstantOfShape", build.const(dims), value=ir.Tensor(element))


def _only_element(tensor: ir.TensorProtocol) -> Array | None:
    if len(set(_sample(tensor))) > 1:
        return None
    bits = _bits(tensor)
    return bits.flat[:1].view(tensor.dtype.numpy()) if bits.min() == bits.max() else None


def _merge_transposed(group: list[Weight], workspace: Workspace, saved: Counter[str]) -> None:
    matrices = [
        (value, tensor)
        for value, tensor in group
        if tensor.dtype in FLOATS
        and len(tensor.shape) == 2
        and tensor.nbytes >= MIN_TRANSPOSED_BYTES
    ]
    # A table stays as it is: a runtime that folds nothing can still transpose within a product.
    matrices.sort(key=lambda each: not any(kind(n) == "Gather" for n in links.readers(each[0])))
    kept: list[Weight] = []
    for value, tensor in matrices:
        twins = (other for other, data in kept if _are_transposed(tensor, data))
        twin = next(twins, None) if may_be_computed(value) else None
        if twin is None:
            kept.append((value, tensor))
        else:
            driver.recompute(value, methodcaller("swap", twin), workspace)
            saved["transposed weights"] += tensor.nbytes


def _are_transposed(a: ir.TensorProtocol, b: ir.TensorProtocol) -> bool:
    if dims_of(a) != dims_of(b)[::-1]:
        return False
    tall, wide = (a, b) if dims_of(a)[0] >= dims_of(a)[1] else (b, a)
    whole = _bits(wide)
    rows, columns = dims_of(tall)
    # Piece by piece, which stays in the cache and holds only one of the two in memory.
    step = max(1, (1 << 18) // columns)
    held = None if isinstance(tall, FileTensor) else _bits(tall)
    for start in range(0, rows, step):
        wanted = whole[:, start : start + step].T
        if held is not None:
            found = held[start : start + step]
        else:
            assert isinstance(tall, FileTensor)
            offset = tall.span.offset + start * columns * whole.itemsize
            found = np.frombuffer(tall.span.file.read(offset, wanted.nbytes), whole.dtype)
        if not np.array_equal(found.reshape(wanted.shape), wanted):
            return False
    return True
