"""`--io-type` and `--rename`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from itertools import count

import onnx_ir as ir

from onnxfuse.errors import InputError
from onnxfuse.graph import links
from onnxfuse.graph.interface import Port, list_names, matching
from onnxfuse.graph.movement import LAYOUT
from onnxfuse.graph.nodes import graphs_in, kind
from onnxfuse.options import IO_TYPES
from onnxfuse.runtimes.runtime import type_name

_TYPES = {type_name(dtype): dtype for dtype in ir.DataType if type_name(dtype) in IO_TYPES}
_BYTES = ir.DataType.UINT8
# These take any type, and hand on their first input's elements, or read only its shape.
_PASSING = LAYOUT | {"Identity", "Slice", "Gather", "Split", "Concat", "Expand", "Tile"}
_CONVERTING = ("Cast", "CastLike", "Shape", "Size")


def described(ports: Mapping[str, Port]) -> str:
    return list_names([f"{name} {port}" for name, port in ports.items()])


def _ports(graph: ir.Graph) -> dict[str, ir.Value]:
    return {value.name or "": value for value in (*graph.inputs, *graph.outputs)}


def _unknown(flag: str, name: str, graph: ir.Graph) -> InputError:
    known = list_names(list(_ports(graph)))
    hint = "; repeat the flag for each pair" if "=" in name else ""
    return InputError(
        f"{flag}: there is no input or output '{name}'; before any renaming, they are {known}{hint}"
    )


def _values(graph: ir.Graph) -> list[ir.Value]:
    return [
        value
        for each in graphs_in(graph)
        for value in (
            *each.inputs,
            *each.initializers.values(),
            *(v for n in each for v in n.outputs),
        )
    ]


def _unused_name(stem: str, taken: set[str | None]) -> str:
    name = next(name for n in count(1) if (name := f"{stem}_{n}") not in taken)
    taken.add(name)
    return name


def _takers(values: list[ir.Value], dtype: ir.DataType) -> list[ir.Value]:
    """Bytes are as often pixels as counts, so they change only where no other match does."""
    plain = [
        value
        for value in values
        if isinstance(value.type, ir.TensorType) and value.dtype in _TYPES.values()
        if not (value.is_graph_input() and value.is_initializer())
    ]
    wide = [value for value in plain if value.dtype != _BYTES]
    alike = [v for v in wide if v.dtype and v.dtype.is_integer() == dtype.is_integer()]
    return alike or [value for value in plain if _BYTES in (value.dtype, dtype)]


def change_types(types: Mapping[str, str], graph: ir.Graph) -> None:
    """A pattern means those of its matches that can have the type."""
    ports, wanted = _ports(graph), {}
    for pattern, name in types.items():
        if name not in _TYPES:
            raise InputError(f"--io-type {pattern}: '{name}' is not one of {', '.join(IO_TYPES)}")
        if not (found := [ports[each] for each in matching(pattern, ports)]):
            raise _unknown("--io-type", pattern, graph)
        if not (fitting := _takers(found, _TYPES[name])):
            raise InputError(
                f"--io-type {pattern}={name}: '{found[0].name}' is {type_name(found[0].dtype)}; "
                "a float can become another float, an integer another integer, and either uint8, "
                "where it is a plain tensor with no default"
            )
        wanted.update(dict.fromkeys(fitting, _TYPES[name]))
    taken = {value.name for value in _values(graph)}
    for value, dtype in wanted.items():
        if value.dtype != dtype:
            _convert(value, dtype, _unused_name(value.name or "", taken), graph)


def _only_converting(value: ir.Value, dtype: ir.DataType) -> set[ir.Node]:
    """If the elements are only moved and then cast, these nodes take the new type as it is."""
    carriers, nodes = {value: None}, dict[ir.Node, None]()
    pending = list(value.consumers())
    for node in (each for each in pending if each not in nodes):
        nodes[node] = None
        if kind(node) in _PASSING:
            carriers.update(dict.fromkeys(node.outputs))
            pending += (later for each in node.outputs for later in each.consumers())

    def takes_any_type(node: ir.Node) -> bool:
        count = len(node.inputs) if kind(node) == "Concat" else 1
        is_own = all((each in carriers) == (slot < count) for slot, each in enumerate(node.inputs))
        return is_own and kind(node) in (*_PASSING, *_CONVERTING)

    inner = list(carriers)[1:]
    if not all(map(takes_any_type, nodes)) or any(each.is_graph_output() for each in inner):
        return set()
    for each in (each for each in inner if each.type is not None):
        each.type = ir.TensorType(dtype)
    return set(nodes)


def _convert(value: ir.Value, dtype: ir.DataType, inner_name: str, graph: ir.Graph) -> None:
    """The model computes as before, between Casts."""
    old = value.dtype
    assert old is not None
    if value.is_graph_input():
        inner = ir.Value(name=inner_name)
        # A runtime that lacks bytes would lack them inside too.
        direct = _only_converting(value, dtype) if old == _BYTES else set()
        if links.redirect(value, inner, sparing=direct):
            graph.insert_before(graph[0], ir.node("Cast", [value], {"to": old}, outputs=[inner]))
        value.type = ir.TensorType(dtype)
        return
    result = ir.Value(name=value.name, type=ir.TensorType(dtype), shape=value.shape)
    result.doc_string, value.name = value.doc_string, inner_name
    graph.append(ir.node("Cast", [value], {"to": dtype}, outputs=[result]))
    for index, each in enumerate(list(graph.outputs)):
        graph.outputs[index] = result if each is value else each


def rename(names: Mapping[str, str], graph: ir.Graph) -> None:
    ports = _ports(graph)
    for old, new in names.items():
        if old not in ports:
            raise _unknown("--rename", old, graph)
        if not new:
            raise InputError(f"--rename {old}: the new name is empty")
    for name, times in Counter(names.get(each, each) for each in ports).items():
        if times > 1:
            raise InputError(f"--rename: two of the inputs and outputs would be called '{name}'")
    values = _values(graph)
    taken = {*(value.name for value in values), *names.values()}
    # Out of the way first, since two may swap their names.
    for value in (each for each in values if each.name in names.values()):
        value.name = _unused_name(value.name or "", taken)
    for old, new in names.items():
        ports[old].name = new
