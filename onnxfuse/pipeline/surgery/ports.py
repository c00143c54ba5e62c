"""`--io-type` and `--rename`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from itertools import count

import onnx_ir as ir

from onnxfuse.errors import InputError
from onnxfuse.graph import links
from onnxfuse.graph.nodes import graphs_in
from onnxfuse.options import IO_TYPES
from onnxfuse.runtimes.runtime import type_name
from onnxfuse.verify import Port, list_names, matching

_TYPES = {type_name(dtype): dtype for dtype in ir.DataType if type_name(dtype) in IO_TYPES}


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


def _may_become(value: ir.Value, dtype: ir.DataType) -> bool:
    own = value.dtype if isinstance(value.type, ir.TensorType) else None
    is_alike = own in _TYPES.values() and own and own.is_integer() == dtype.is_integer()
    return bool(is_alike) and not (value.is_graph_input() and value.is_initializer())


def change_types(types: Mapping[str, str], graph: ir.Graph) -> None:
    """A pattern means those of its matches that can have the type."""
    ports, wanted = _ports(graph), {}
    for pattern, name in types.items():
        if name not in _TYPES:
            raise InputError(f"--io-type {pattern}: '{name}' is not one of {', '.join(IO_TYPES)}")
        if not (found := [ports[each] for each in matching(pattern, ports)]):
            raise _unknown("--io-type", pattern, graph)
        if not (fitting := [value for value in found if _may_become(value, _TYPES[name])]):
            raise InputError(
                f"--io-type {pattern}={name}: '{found[0].name}' is {type_name(found[0].dtype)}; "
                "only a float can become another float, and an integer another integer, "
                "where it is a plain tensor with no default"
            )
        wanted.update(dict.fromkeys(fitting, _TYPES[name]))
    taken = {value.name for value in _values(graph)}
    for value, dtype in wanted.items():
        if value.dtype != dtype:
            _convert(value, dtype, _unused_name(value.name or "", taken), graph)


def _convert(value: ir.Value, dtype: ir.DataType, inner_name: str, graph: ir.Graph) -> None:
    """The model computes as before, between Casts."""
    old = value.dtype
    assert old is not None
    if value.is_graph_input():
        inner = ir.Value(name=inner_name)
        if links.redirect(value, inner):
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
