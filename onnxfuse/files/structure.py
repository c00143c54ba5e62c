"""Checks that every graph is well formed and of bounded size, and sorts its nodes."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

import onnx

from onnxfuse.errors import InputError
from onnxfuse.files import protos

# protobuf reads messages 100 deep, and each subgraph takes three of those levels.
MAX_SUBGRAPH_DEPTH = 30
MAX_CALL_DEPTH = 100
MAX_NODES_FROM_CALLS = 1_000_000

TOO_DEEP = f"subgraphs are nested more than {MAX_SUBGRAPH_DEPTH} deep"

FunctionId = tuple[str, str, str]
_NO_NODE = -1  # what defines an input or an initializer


def function_id(function: onnx.FunctionProto) -> FunctionId:
    return function.domain, function.name, function.overload


@dataclass
class _Extent:
    """The size of the main graph or of one function, with the subgraphs in it."""

    nodes: int = 0
    depth: int = 0
    call_depth: int = 0
    calls: list[tuple[FunctionId, int]] = field(default_factory=list)  # and the depth of each


def check_and_sort(model: onnx.ModelProto) -> None:
    """Raises InputError for a malformed graph. Nodes that are in a valid order keep it."""
    functions: dict[FunctionId, _Extent] = {}
    for function in model.functions:
        if function_id(function) in functions:
            raise InputError(f"function {function.name!r} is defined twice")
        functions[function_id(function)] = _Extent()
    for function in model.functions:
        _visit(function, ChainMap(), functions[function_id(function)], functions)
    main = _Extent()
    _visit(model.graph, ChainMap(), main, functions)
    _check_calls(main, functions)


def _visit(
    body: protos.Body,
    outer: ChainMap[str, int],
    extent: _Extent,
    functions: dict[FunctionId, _Extent],
) -> dict[str, None]:
    """Checks and sorts `body`. Returns, in order, the names it reads from the graphs around it."""
    depth = len(outer.maps) - 1
    if depth > MAX_SUBGRAPH_DEPTH:
        raise InputError(TOO_DEEP)
    nodes = list(body.node)
    extent.nodes += len(nodes)
    extent.depth = max(extent.depth, depth)
    definer = _definers(body, nodes)
    scope = outer.new_child(definer)
    captured: dict[str, None] = {}
    needs: list[list[int]] = []
    in_order = True
    for index, node in enumerate(nodes):
        names = node.input[:]
        if attributes := node.attribute:
            if len({attribute.name for attribute in attributes}) < len(attributes):
                raise InputError(f"{protos.describe(node)} has two attributes of one name")
            for subgraph in protos.subgraphs(attributes):
                names += _visit(subgraph, scope, extent, functions)
        if functions and (callee := (node.domain, node.op_type, node.overload)) in functions:
            extent.calls.append((callee, depth))
        needed = []
        for name in names:
            if name in definer:
                needed.append(definer[name])
            elif name in outer:
                captured[name] = None
            elif name:
                raise InputError(f"{protos.describe(node)} reads {name!r}, which nothing defines")
        needs.append(needed)
        if needed and max(needed) >= index:
            in_order = False
    for name in _names(body.output):
        if name not in definer:
            hint = "; pass the outer value through an Identity" if name in outer else ""
            raise InputError(f"nothing in {body.name!r} defines its output {name!r}{hint}")
    if not in_order:
        ordered = [nodes[index] for index in _stable_order(nodes, needs)]
        del body.node[:]
        body.node.extend(ordered)
    return captured


def _names(values: Iterable[str | onnx.ValueInfoProto]) -> list[str]:
    return [value if isinstance(value, str) else value.name for value in values]


def _definers(body: protos.Body, nodes: list[onnx.NodeProto]) -> dict[str, int]:
    """For each name that `body` defines, the index of the node that does."""
    groups = {"input": _names(body.input)}
    if isinstance(body, onnx.GraphProto):
        groups["initializer"] = [tensor.name for tensor in body.initializer]
        groups["initializer"] += [tensor.values.name for tensor in body.sparse_initializer]
    definer: dict[str, int] = {}
    # An initializer may share its name with an input: it is that input's default.
    for kind, names in groups.items():
        seen: set[str] = set()
        for name in names:
            if not name:
                raise InputError(f"an {kind} of {body.name!r} has no name")
            if name in seen:
                raise InputError(f"{kind} {name!r} is defined twice")
            seen.add(name)
            definer[name] = _NO_NODE
    for index, node in enumerate(nodes):
        for name in node.output[:]:
            if name in definer:
                raise InputError(f"{name!r} is defined twice, again by {protos.describe(node)}")
            if name:
                definer[name] = index
    return definer


def _stable_order(nodes: list[onnx.NodeProto], needs: list[list[int]]) -> list[int]:
    """The nodes in their given order, but each preceded by those it needs."""
    placed = {_NO_NODE: None}
    entered = set()
    for root in range(len(nodes)):
        path = [] if root in placed else [(root, iter(needs[root]))]
        while path:
            index, remaining = path[-1]
            entered.add(index)
            needed = next((other for other in remaining if other not in placed), None)
            if needed is None:
                placed[index] = None
                path.pop()
            elif needed in entered:
                raise InputError(f"the graph has a cycle through {protos.describe(nodes[needed])}")
            else:
                path.append((needed, iter(needs[needed])))
    return list(placed)[1:]


def _check_calls(main: _Extent, functions: dict[FunctionId, _Extent]) -> None:
    """Works out what inlining would give, without doing it."""
    in_file = main.nodes + sum(extent.nodes for extent in functions.values())
    callees = {name: [callee for callee, _ in extent.calls] for name, extent in functions.items()}
    try:
        callees_first = [functions[name] for name in TopologicalSorter(callees).static_order()]
    except CycleError as error:
        raise InputError(f"function {error.args[1][0][1]!r} is recursive") from error
    for extent in [*callees_first, main]:
        for name, depth in extent.calls:
            callee = functions[name]
            extent.nodes += callee.nodes
            extent.depth = max(extent.depth, depth + callee.depth)
            extent.call_depth = max(extent.call_depth, 1 + callee.call_depth)
        if extent.depth > MAX_SUBGRAPH_DEPTH:
            raise InputError(f"{TOO_DEEP} once functions are inlined")
        if extent.call_depth > MAX_CALL_DEPTH:
            raise InputError(f"function calls are nested more than {MAX_CALL_DEPTH} deep")
        if extent.nodes - in_file > MAX_NODES_FROM_CALLS:
            raise InputError(f"functions expand to more than {MAX_NODES_FROM_CALLS:,} nodes")
