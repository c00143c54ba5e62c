"""Which inputs are a cache, and which outputs renew them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from onnxfuse.graph.interface import Dim, Interface, Port, read_interface

_SLOTS = {"GroupQueryAttention": (3, 4), "MultiHeadAttention": (6, 7), "Attention": (4, 5)}
_TENSES = re.compile("(?<![a-z])(past|present)(_key_values?)?(?![a-z])")


def cache_axis(value: ir.Value, shape: tuple[Dim, ...]) -> int | None:
    """The axis along which the input is a cache: it is extended, and handed back."""
    for node, slot in value.uses():
        axis = None
        if slot in _SLOTS.get(node.op_type, ()) and len(shape) >= 4:
            axis = len(shape) - 2
        elif (node.op_type, slot) == ("Concat", 0) and len(shape) >= 3 and _is_returned(node):
            axis = node.attributes.get_int("axis", 0) % len(shape)
        if axis and not isinstance(shape[axis], int):
            return int(axis)
    return None


def _is_returned(node: ir.Node) -> bool:
    result = node.outputs[0]
    return result.is_graph_output() or any(
        user.outputs[0].is_graph_output() for user in result.consumers()
    )


def is_named_as_cache(name: str) -> bool:
    return bool(_TENSES.search(name))


def cache_pairs(extended: Sequence[Port], interface: Interface) -> dict[str, str]:
    """The output that may renew each input of the cache: by their names, or else in order.

    `extended` are the inputs that have a `cache_axis`.
    """
    by_stem = _by_stem(interface.outputs)
    if named := {n: by_stem[s] for s, n in _by_stem(interface.inputs).items() if s in by_stem}:
        return named
    ends = {(*port.shape[-1:], len(port.shape)) for port in extended if port.shape}
    ports = interface.outputs.values()
    outputs = [p.name for p in ports if p.shape and (*p.shape[-1:], len(p.shape)) in ends]
    if len(outputs) != len(extended):
        return {}
    return dict(zip((port.name for port in extended), outputs, strict=True))


def _by_stem(names: Iterable[str]) -> dict[str, str]:
    return {_TENSES.sub("", name): name for name in names if is_named_as_cache(name)}


def has_cache(model: ir.Model) -> bool:
    interface = read_interface(model)
    fed = ((value, interface.inputs.get(value.name or "")) for value in model.graph.inputs)
    is_extended = any(port and cache_axis(value, port.shape or ()) for value, port in fed)
    return is_extended or bool(cache_pairs([], interface))
