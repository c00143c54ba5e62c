"""Runs a model a few layers at a time on all examples, with the values in between on disk."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse.files.scratch import writing
from onnxfuse.graph import links
from onnxfuse.graph.nodes import captured, operands
from onnxfuse.ops import DeclinedError
from onnxfuse.run.failure import Failure
from onnxfuse.run.session import Session
from onnxfuse.shrink.observe import Observer


class Shelf:
    """Lists of arrays in a private folder, each read and written one element at a time."""

    def __init__(self, folder: Path) -> None:
        self._paths: dict[object, Path] = {}
        self._new = (folder / str(number) for number in count())

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._paths))

    def write(self, keys: Sequence[object], rows: Iterable[Sequence[Any]]) -> None:
        """Each row has an element for each key. It may be made from what the keys held before."""
        paths = [next(self._new) for _ in keys]
        for row in rows:
            for path, element in zip(paths, row, strict=True):
                with writing("to the temporary folder"), path.open("ab") as file:
                    pickle.dump(element, file, pickle.HIGHEST_PROTOCOL)
        for key, path in zip(keys, paths, strict=True):
            self.remove(key)
            self._paths[key] = path

    def read(self, key: object) -> Iterator[Any]:
        with self._paths[key].open("rb") as file:
            while file.peek(1):
                yield pickle.load(file)

    def remove(self, key: object) -> None:
        if key in self._paths:
            self._paths.pop(key).unlink()


class Stages:
    """A value on the shelf may be replaced, and the later layers then read the new one.

    The model's outputs are the values that will be asked for, each once.
    """

    def __init__(self, model: ir.Model, observer: Observer, folder: Path) -> None:
        self._model, self._observer, self.shelf = model, observer, Shelf(folder)
        self._unasked, self._done = {*model.graph.outputs}, set[ir.Node]()

    def compute(self, names: Sequence[str]) -> None:
        """Raises DeclinedError if that part of the model does not run."""
        for name in self.shelf:
            if not self._is_needed(self._named(name)):
                self.shelf.remove(name)
        wanted = [self._named(name) for name in names]
        nodes = self._leading_to(wanted)
        read = dict.fromkeys(x for node in nodes for x in (*operands(node), *captured(node)))
        earlier = [x for x in read if x.producer() in self._done]
        self._done.update(nodes)
        results = [y for node in nodes for y in node.outputs if self._is_needed(y)]
        self._unasked -= {*wanted}
        if nodes:
            session = self._session(nodes, list(read), earlier, results)
            self.shelf.write([y.name for y in results], self._runs(session, earlier, results))

    def _named(self, name: str) -> ir.Value:
        return next(y for node in self._model.graph for y in node.outputs if y.name == name)

    def _is_needed(self, value: ir.Value) -> bool:
        readers = (_outermost(node, self._model.graph) for node in links.readers(value))
        return value in self._unasked or any(node not in self._done for node in readers)

    def _leading_to(self, values: Sequence[ir.Value]) -> list[ir.Node]:
        found, pending = set[ir.Node](), list(values)
        while pending:
            node = pending.pop().producer()
            if node is not None and node not in found and node not in self._done:
                found.add(node)
                pending += (*operands(node), *captured(node))
        return [node for node in self._model.graph if node in found]

    def _session(
        self,
        nodes: Sequence[ir.Node],
        read: Sequence[ir.Value],
        earlier: Sequence[ir.Value],
        results: Sequence[ir.Value],
    ) -> Session:
        model = self._model
        for value in earlier:
            if not isinstance(first := next(self.shelf.read(value.name)), np.ndarray):
                raise DeclinedError(f"'{value.name}' passes between its layers, and is no tensor")
            value.dtype, value.shape = ir.DataType.from_numpy(first.dtype), None
        part = ir.GraphView(
            [*(x for x in read if x.is_graph_input()), *earlier],
            results,
            nodes=nodes,
            initializers=[x for x in read if x.is_initializer()],
            opset_imports=model.opset_imports,
            name="stage",
        ).clone()
        functions = list(model.functions.values())
        stage = ir.Model(part, ir_version=model.ir_version, functions=functions)
        return Session(self._observer.runner, stage, optimize=True)

    def _runs(
        self, session: Session, earlier: Sequence[ir.Value], results: Sequence[ir.Value]
    ) -> Iterator[list[Any]]:
        stored = {value.name or "": self.shelf.read(value.name) for value in earlier}
        for case in self._observer.cases:
            found = session.run({**case.feed, **{k: next(own) for k, own in stored.items()}})
            if isinstance(found, Failure):
                raise DeclinedError(f"a part of the model does not run alone: {found.message}")
            yield [found[value.name or ""] for value in results]


def _outermost(node: ir.Node, graph: ir.Graph) -> ir.Node:
    """The node of the main graph that holds this one."""
    if node.graph is graph:
        return node
    return next(each for each in graph if not {*captured(each)}.isdisjoint(operands(node)))
