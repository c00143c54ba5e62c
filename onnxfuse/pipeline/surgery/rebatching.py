"""Rewrites the constants that hold a model's old batch size.

It follows the batch from the inputs on, and each step is a guess. `RowsAlone` decides.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph import links
from onnxfuse.graph.dims import ENDLESS, Dim, divide, names_in, product, symbol, terms_of
from onnxfuse.graph.evaluate import evaluate
from onnxfuse.graph.facts import MAX_DATA, Fact, fixed, tensor_of
from onnxfuse.graph.movement import RESHAPES
from onnxfuse.graph.nodes import attribute, kind, made_by, operand, operands, subgraphs
from onnxfuse.ops import BROADCASTING, control
from onnxfuse.ops.inference import forget, infer
from onnxfuse.ops.layout import sizes_in
from onnxfuse.parity.edits.new_batch import NewBatch
from onnxfuse.rules.simplify.constants import may_be_folded
from onnxfuse.runtimes.target import Target

_NAME = "#batch"
_BATCH = symbol(_NAME)
_RANGE_SINCE = 11
_RECURRENT = ("LSTM", "GRU", "RNN")


@dataclass(frozen=True)
class _Place:
    """The axis is [outer, batch, inner] in one, as where heads are folded into the batch."""

    axis: int
    outer: Dim
    inner: Dim


def rebatch(model: ir.Model, batch: NewBatch, *, contrary: bool) -> int:
    """Returns how many nodes it changed. The inputs keep their declared shapes.

    Where the batch could be on either of two axes, `contrary` takes the less likely one.
    """
    follower = _Follower(workspace := Workspace(model, Target()), batch, contrary)
    follower.follow(model.graph)
    workspace.tidy(reorder=False)
    return len(follower.changed)


class _Follower:
    def __init__(self, workspace: Workspace, batch: NewBatch, contrary: bool) -> None:
        self._workspace, self._facts = workspace, workspace.facts
        self._old, self._contrary = batch.old, contrary
        self._was_squeezed = False
        self._outer: dict[ir.Value, Dim] = {}
        self.changed: set[ir.Node] = set()
        for value in workspace.graph.inputs:
            if (axis := batch.axes.get(value.name or "")) is not None:
                self._source = value, axis
                shape = list(self._facts.shape(value) or ())
                shape[axis] = _BATCH
                self._facts[value] = replace(self._facts[value], shape=tuple(shape))

    def follow(self, graph: ir.Graph) -> None:
        for given in list(graph):
            self._mend(node := self._as_reshape(given))
            for body in subgraphs(node):
                self._enter(body, node)
                self.follow(body)
                self._mend_states(node, body)
            infer(node, self._facts)
            self._compute_sizes(node)
            for value in node.outputs:
                self._locate(value, node)

    def _compute_sizes(self, node: ir.Node) -> None:
        """Nothing is folded yet, and torch leaves a Mod of constants in each `unflatten`."""
        facts, result = self._facts, node.outputs[0]
        fact, shape = facts[result], fixed(facts.shape(result))
        is_small = shape is not None and len(shape) < 2 and sum(shape) <= MAX_DATA
        if fact.data is not None or fact.dtype != ir.DataType.INT64 or not is_small:
            return
        is_constant = all(tensor_of(each) is not None for each in operands(node))
        if is_constant and may_be_folded(node, facts) and (found := evaluate(node, facts)):
            facts[result] = replace(fact, data=found[0].numpy().astype(object))

    def _enter(self, body: ir.Graph, owner: ir.Node) -> None:
        """What a Loop carries is taken to keep its shape."""
        forget(body, self._facts)
        control.declare_body_inputs(body, owner, self._facts)
        carried = zip(body.inputs[2:], owner.inputs[2:], strict=False)
        for inner, initial in carried if kind(owner) == "Loop" else ():
            self._facts[inner] = Fact(self._facts.dtype(inner), self._facts.shape(initial))

    def _place(self, value: ir.Value | None) -> _Place | None:
        for axis, dim in enumerate(self._facts.shape(value) or ()):
            if _has_batch(dim) and (rest := divide(dim, _BATCH)) is not None:
                outer = self._outer.get(value, 1)  # type: ignore[arg-type]
                inner = divide(rest, outer)
                return _Place(axis, 1, rest) if inner is None else _Place(axis, outer, inner)
        return None

    def _locate(self, value: ir.Value, node: ir.Node) -> None:
        """Record where in its axis the batch lies, also where inference loses it."""
        sources = [(each, place) for each in operands(node) if (place := self._place(each))]
        sources += [
            (each, place)
            for body in subgraphs(node)
            for each in body.outputs
            if (place := self._place(each))
        ]
        if not sources or kind(node) in ("Shape", "Size") or value in self._outer:
            return
        (first, at), fact = sources[0], self._facts[value]
        source = self._facts.shape(first) or ()
        if not (place := self._place(value)):
            shape = list(fact.shape or control.declared(value, self._facts).shape or ())
            if len(shape) > at.axis and (len(shape) == len(source) or not at.axis):
                shape[at.axis] = source[at.axis] if _is_unknown(shape[at.axis]) else shape[at.axis]
                self._facts[value] = replace(fact, shape=tuple(shape))
        elif kind(node) in RESHAPES:
            before = product(source[: at.axis]) * at.outer
            self._outer[value] = divide(before, product((fact.shape or ())[: place.axis])) or 1
        elif kind(node) == "Concat" and place.inner != at.outer * at.inner:
            self._outer[value] = divide(place.inner, at.inner) or 1
        else:
            same = (each for _, each in sources if each.outer * each.inner == place.inner)
            self._outer[value] = next(same, place).outer

    def _as_it_was(self, dim: Dim) -> Dim:
        terms = (
            factor * product(self._old if name == _NAME else symbol(name) for name in names)
            for names, factor in terms_of(dim)
        )
        return sum(terms, 0)

    def _mend(self, node: ir.Node) -> None:
        op, place = kind(node), self._place(operand(node, 0))
        if op in BROADCASTING or op in ("MatMul", "Concat"):
            self._mend_partners(node)
        elif place is None:
            return
        elif op == "Reshape":
            self._mend_reshape(node, place)
        elif op in ("Resize", "Expand", "Slice"):
            self._mend_sizes(node, place)
        elif op in _RECURRENT:
            states = 0 if attribute(node, "layout") else 1
            for slot, axis in ((4, 0), (5, states), (6, states)):
                self._repeat(node, slot, axis, place, broadcasts=False)
        elif op in ("Gather", "GatherND", "ScatterND"):
            self._mend_indices(node, place)
        elif op == "GridSample":
            self._repeat(node, 1, 0, place, broadcasts=False)

    def _as_reshape(self, node: ir.Node) -> ir.Node:
        """A Reshape for a node that takes a batch of 1 for an idle axis, or puts that axis back."""
        op, facts, source = kind(node), self._facts, operand(node, 0)
        if op not in ("Squeeze", "Unsqueeze", "Flatten") or source is None or self._old != 1:
            return node
        if (place := self._place(source)) is None:
            return node
        fact, is_folded = facts[source], place.outer * place.inner != 1
        if op == "Squeeze":
            axes, rank = facts.setting(node, "axes", 1), len(fact.shape or ())
            is_due = not is_folded and (not axes or place.axis in [n % rank for n in axes])
        else:
            is_due = is_folded and self._was_squeezed
            is_due = attribute(node, "axis", 1) == 0 if op == "Flatten" else is_due
        if not is_due:
            return node
        facts[source] = replace(fact, shape=tuple(map(self._as_it_was, fact.shape or ())))
        infer(node, facts)
        facts[source], shape = fact, facts.shape(node.outputs[0])
        facts.forget(node.outputs)
        sizes = [dim if isinstance(dim, int) else -1 for dim in shape or ()]
        if shape is None or sizes.count(-1) > 1 or 0 in sizes or node.graph is None:
            return node
        # Where no axis is left, one is made. The check refuses it if an output keeps it.
        spare = self._op(node, "Reshape", source, self._constant(sizes or [1]))
        facts.forget([spare])
        links.swap_producers(result := node.outputs[0], spare)
        links.detach(node)
        node.graph.remove(node)
        self._was_squeezed |= op == "Squeeze"
        self.changed.add(reshape := cast(ir.Node, result.producer()))
        reshape.name = node.name
        return reshape

    def _mend_states(self, node: ir.Node, body: ir.Graph) -> None:
        """A constant first state, where each turn gives one for every row."""
        if kind(node) in ("Loop", "Scan"):
            first = 2 if kind(node) == "Loop" else 0
            count = len(node.inputs) - first - attribute(node, "num_scan_inputs", 0)
            for slot, result in enumerate(body.outputs[first // 2 :][:count], first):
                if place := self._place(result):
                    self._repeat(node, slot, place.axis, place, broadcasts=False)

    def _target(self, value: ir.Value | None) -> list[Dim] | None:
        """A Reshape's sizes, with a symbol for each that is computed in a way that is not known."""
        facts = self._facts
        if (dims := facts.dims(value)) is not None or not (joined := made_by(value, "Concat")):
            return dims
        lengths = [fixed(facts.shape(each)) for each in joined.inputs]
        if not all(length and len(length) == 1 for length in lengths):
            return None
        return [dim for each in joined.inputs for dim in sizes_in(each, facts)]

    def _mend_reshape(self, node: ir.Node, place: _Place) -> None:
        source, facts = self._facts.shape(node.inputs[0]) or (), self._facts
        if (target := self._target(node.inputs[1])) is None or any(map(_has_batch, target)):
            return  # It is computed from the shapes at run time.
        copies = not attribute(node, "allowzero")
        sizes = [
            self._as_it_was(source[axis]) if dim == 0 and copies and axis < len(source) else dim
            for axis, dim in enumerate(target)
        ]
        if -1 in sizes:
            rest = product(dim for dim in sizes if dim != -1)
            total = self._as_it_was(product(source))
            sizes[sizes.index(-1)] = divide(total, rest) or facts.symbols.unknown()
        before = product(source[: place.axis]) * place.outer
        if (axis := self._new_axis(before, sizes, target, place)) is None:
            return
        if _is_unknown(target[axis]):
            return
        rest = divide(sizes[axis], self._old) or 1
        new: dict[int, Dim] = {}
        for other in (n for n, dim in enumerate(target) if dim == 0 and n == place.axis != axis):
            new[other] = sizes[other]  # It would copy the batch.
        if axis == place.axis and source[axis] == rest * _BATCH and copies:
            new[axis] = 0
        elif target[axis] != -1:
            # With -1, a size that is wrong elsewhere would pass for a larger batch.
            is_free = -1 not in target and fixed([*map(self._as_it_was, source)])
            new[axis] = -1 if is_free else rest * _BATCH
        if target[axis] == -1:
            new.pop(axis, None)
        self._set_sizes(node, 1, target, new)
        sizes[axis] = sizes[axis] * _BATCH if self._old == 1 else rest * _BATCH
        facts[node.outputs[0]] = Fact(facts.dtype(node.inputs[0]), tuple(sizes))

    def _new_axis(
        self, before: Dim, sizes: list[Dim], target: list[Dim], place: _Place
    ) -> int | None:
        """The axis of a Reshape's result in which the batch lies, after `before` elements.

        A batch of 1 takes no room, so between two axes it could belong to either.
        """
        possible = [
            axis
            for axis in range(len(sizes))
            if divide(before, product(sizes[:axis])) is not None
            and (
                _is_unknown(sizes[axis])
                or divide(product(sizes[: axis + 1]), before * self._old) is not None
            )
        ]

        def likelihood(axis: int) -> tuple[bool, ...]:
            is_alone = sizes[axis] == self._old
            is_free = target[axis] == -1 and axis < max(len(sizes) - 1, 1)
            # The last axis holds features, and the one after a batch is as a rule its heads.
            is_outer = product(sizes[:axis]) == before and axis < len(sizes) - 1
            return (
                is_alone,
                is_free,
                is_alone and axis == place.axis,
                is_outer,
                axis < len(sizes) - 1,
            )

        ranked = sorted(possible, key=likelihood, reverse=True)
        alike = [n for n in ranked if (sizes[n] == self._old) == (sizes[ranked[0]] == self._old)]
        return next(iter(alike[self._contrary :] or alike), None)

    def _mend_sizes(self, node: ir.Node, place: _Place) -> None:
        """The sizes of a Resize or an Expand, and the ends of a Slice that takes every row."""
        op, facts, source = kind(node), self._facts, self._facts.shape(node.inputs[0]) or ()
        slot = {"Resize": 3, "Expand": 1, "Slice": 2}[op]
        if (sizes := facts.dims(operand(node, slot))) is None:
            return
        axes = facts.setting(node, "axes", 3) if op == "Slice" else attribute(node, "axes")
        axes = axes or (range(-len(sizes), 0) if op == "Expand" else range(len(sizes)))
        for index, axis in enumerate(axes):
            if axis not in (place.axis, place.axis - len(source)):
                continue
            if sizes[index] == self._as_it_was(source[place.axis]):
                new = {"Resize": source[place.axis], "Expand": 1, "Slice": ENDLESS}[op]
                self._set_sizes(node, slot, sizes, {index: new})

    def _mend_partners(self, node: ir.Node) -> None:
        """A constant that was stored for each row of the old batch, such as a class token."""
        led = ((each, place) for each in operands(node) if (place := self._place(each)))
        if (found := next(led, None)) is None:
            return
        leader, place = found
        rank = self._facts.rank(leader) or 0
        axis, op = place.axis - rank, kind(node)
        if (op == "Concat" and attribute(node, "axis") in (axis, place.axis)) or (
            op == "MatMul" and axis >= -2
        ):
            return
        for slot in range(len(node.inputs)):
            self._repeat(node, slot, axis, place, broadcasts=op != "Concat")

    def _repeat(
        self, node: ir.Node, slot: int, axis: int, place: _Place, *, broadcasts: bool
    ) -> None:
        """Give each row what the first row had of an operand that does not follow the batch."""
        value = operand(node, slot)
        shape, outer, inner = self._facts.shape(value), place.outer, place.inner
        if value is None or shape is None or not -len(shape) <= axis < len(shape):
            return
        axis %= len(shape)
        if shape[axis] != outer * self._old * inner or (broadcasts and shape[axis] == 1):
            return
        if self._place(value) or not isinstance(outer, int) or not isinstance(inner, int):
            return
        repeated = value
        if outer * inner > 1:
            first = np.arange(outer * self._old * inner).reshape(outer, self._old, inner)[:, :1]
            grid = self._op(node, "Tile", self._constant(first), self._sizes(node, [1, _BATCH, 1]))
            indices = self._op(node, "Reshape", grid, self._constant([-1]))
            repeated = self._op(node, "Gather", value, indices, axis=axis)
        elif self._old > 1:
            repeated = self._op(node, "Gather", value, self._constant([0]), axis=axis)
        if outer * inner == 1 and not broadcasts:
            times = self._sizes(node, [_BATCH if n == axis else 1 for n in range(len(shape))])
            repeated = self._op(
                node, "Expand" if self._facts.opset > 7 else "Tile", repeated, times
            )
        self._outer[repeated] = outer
        links.set_input(node, slot, repeated)
        self.changed.add(node)

    def _mend_indices(self, node: ir.Node, place: _Place) -> None:
        """Indices that count the old batch's rows, as those by which a mask is looked up."""
        facts, indices, is_plain = self._facts, operands(node)[1], kind(node) == "Gather"
        shape, rank = facts.shape(indices) or (), facts.rank(node.inputs[0]) or 1
        axis = attribute(node, "axis", 0) % rank
        if axis != place.axis or place.outer != 1 or attribute(node, "batch_dims"):
            return
        if shape[:1] != (self._old,) or self._place(indices) or facts.opset < _RANGE_SINCE:
            return
        step: list[Dim] = [place.inner]
        if not is_plain:
            if len(shape) < 2 or not isinstance(shape[-1], int):
                return
            step += [0] * (shape[-1] - 1)
        count = self._op(node, "Gather", self._size, self._constant(0))
        rows = self._op(node, "Range", self._constant(0), count, self._constant(1))
        rows = self._op(node, "Reshape", rows, self._constant([-1] + [1] * (len(shape) - 1)))
        first = self._op(node, "Gather", indices, self._constant([0]), axis=0)
        first = self._op(node, "Cast", first, to=ir.DataType.INT64)
        moved = self._op(node, "Add", first, self._op(node, "Mul", rows, self._sizes(node, step)))
        links.set_input(node, 1, moved)
        self.changed.add(node)

    def _set_sizes(self, node: ir.Node, slot: int, old: list[Dim], new: dict[int, Dim]) -> None:
        """The node gets sizes of its own, since others may read the old ones."""
        if all(old[index] == dim for index, dim in new.items()):
            return
        given = node.inputs[slot]
        assert given is not None
        parts = [
            new.get(index, dim)
            if index in new or isinstance(dim, int)
            else self._op(node, "Gather", given, self._constant([index]), axis=0)
            for index, dim in enumerate(old)
        ]
        sizes = self._sizes(node, parts)
        if (dtype := self._facts.dtype(given)) != ir.DataType.INT64:
            sizes = self._op(node, "Cast", sizes, to=dtype)
        links.set_input(node, slot, sizes)
        self.changed.add(node)

    def _sizes(self, node: ir.Node, parts: list[Any]) -> ir.Value:
        if all(isinstance(part, int) for part in parts):
            return self._constant(parts)
        pieces = (
            part if isinstance(part, ir.Value) else self._at_run_time(node, part) for part in parts
        )
        return self._op(node, "Concat", *pieces, axis=0)

    def _at_run_time(self, node: ir.Node, dim: Dim) -> ir.Value:
        """A size that is a product of the inputs' own. Any other is left to the Reshape."""
        (names, factor), *others = terms_of(dim)
        if others or not set(names) <= {_NAME, *self._facts.sources}:
            return self._constant([-1])
        result = self._constant([factor])
        for name in names:
            size = self._size if name == _NAME else self._read(*self._facts.sources[name])
            result = self._op(node, "Mul", result, size)
        return result

    @cached_property
    def _size(self) -> ir.Value:
        return self._read(*self._source)

    def _read(self, value: ir.Value, axis: int) -> ir.Value:
        shape = self._op(first := self._workspace.graph[0], "Shape", value)
        return self._op(first, "Gather", shape, self._constant([axis]), axis=0)

    def _constant(self, numbers: Any) -> ir.Value:
        return self._workspace.constant(ir.tensor(np.array(numbers, np.int64)), "batch_sizes")

    def _op(self, reader: ir.Node, op: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        result = ir.Value(name=self._workspace.fresh_name(f"batch_{op.lower()}"))
        node = ir.node(op, inputs, attributes, outputs=[result], name=result.name)
        assert reader.graph is not None
        reader.graph.insert_before(reader, node)
        infer(node, self._facts)
        return result


def _has_batch(dim: Dim) -> bool:
    return _NAME in names_in(dim)


def _is_unknown(dim: Dim) -> bool:
    return any(name.startswith("#") and name != _NAME for name in names_in(dim))
