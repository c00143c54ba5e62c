"""Mends the constant sizes that hold the old batch, as a Reshape's do."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from onnxfuse.graph.dims import ENDLESS, Dim, divide, product
from onnxfuse.graph.facts import Fact, fixed
from onnxfuse.graph.nodes import attribute, kind, made_by, operand
from onnxfuse.ops.inference import infer
from onnxfuse.ops.layout import sizes_in
from onnxfuse.pipeline.surgery.rebatching.editor import Editor
from onnxfuse.pipeline.surgery.rebatching.tracker import (
    BATCH,
    Place,
    Tracker,
    has_batch,
    is_unknown,
)


class SizeMender:
    def __init__(self, tracker: Tracker, editor: Editor, *, contrary: bool) -> None:
        self._tracker, self._editor, self._contrary = tracker, editor, contrary
        self._facts, self._old = tracker.facts, tracker.old
        self._was_squeezed = False

    def as_reshape(self, node: ir.Node) -> ir.Node:
        """A Reshape for a node that takes a batch of 1 for an idle axis, or puts that axis back."""
        op, facts, source = kind(node), self._facts, operand(node, 0)
        if op not in ("Squeeze", "Unsqueeze", "Flatten") or source is None or self._old != 1:
            return node
        if (place := self._tracker.place(source)) is None:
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
        facts[source] = replace(fact, shape=tuple(map(self._tracker.as_it_was, fact.shape or ())))
        infer(node, facts)
        facts[source], shape = fact, facts.shape(node.outputs[0])
        facts.forget(node.outputs)
        sizes = [dim if isinstance(dim, int) else -1 for dim in shape or ()]
        if shape is None or sizes.count(-1) > 1 or 0 in sizes:
            return node
        self._was_squeezed |= op == "Squeeze"
        # Where no axis is left, one is made. The check refuses it if an output keeps it.
        return self._editor.replace_by_reshape(node, sizes or [1])

    def mend_reshape(self, node: ir.Node, place: Place) -> None:
        source, facts = self._facts.shape(node.inputs[0]) or (), self._facts
        if (target := self._target(node.inputs[1])) is None or any(map(has_batch, target)):
            return  # It is computed from the shapes at run time.
        copies = not attribute(node, "allowzero")
        sizes = [
            self._tracker.as_it_was(source[axis])
            if dim == 0 and copies and axis < len(source)
            else dim
            for axis, dim in enumerate(target)
        ]
        if -1 in sizes:
            rest = product(dim for dim in sizes if dim != -1)
            total = self._tracker.as_it_was(product(source))
            sizes[sizes.index(-1)] = divide(total, rest) or facts.symbols.unknown()
        before = product(source[: place.axis]) * place.outer
        if (axis := self._new_axis(before, sizes, target, place)) is None:
            return
        if is_unknown(target[axis]):
            return
        rest = divide(sizes[axis], self._old) or 1
        new: dict[int, Dim] = {}
        for other in (n for n, dim in enumerate(target) if dim == 0 and n == place.axis != axis):
            new[other] = sizes[other]  # It would copy the batch.
        if axis == place.axis and source[axis] == rest * BATCH and copies:
            new[axis] = 0
        elif target[axis] != -1:
            # With -1, a size that is wrong elsewhere would pass for a larger batch.
            is_free = -1 not in target and fixed([*map(self._tracker.as_it_was, source)])
            new[axis] = -1 if is_free else rest * BATCH
        if target[axis] == -1:
            new.pop(axis, None)
        self._editor.set_sizes(node, 1, target, new)
        sizes[axis] = sizes[axis] * BATCH if self._old == 1 else rest * BATCH
        facts[node.outputs[0]] = Fact(facts.dtype(node.inputs[0]), tuple(sizes))

    def _target(self, value: ir.Value | None) -> list[Dim] | None:
        """A Reshape's sizes, with a symbol for each that is computed in a way that is not known."""
        facts = self._facts
        if (dims := facts.dims(value)) is not None or not (joined := made_by(value, "Concat")):
            return dims
        lengths = [fixed(facts.shape(each)) for each in joined.inputs]
        if not all(length and len(length) == 1 for length in lengths):
            return None
        return [dim for each in joined.inputs for dim in sizes_in(each, facts)]

    def _new_axis(
        self, before: Dim, sizes: list[Dim], target: list[Dim], place: Place
    ) -> int | None:
        """The axis of a Reshape's result in which the batch lies, after `before` elements.

        A batch of 1 takes no room, so between two axes it could belong to either.
        """
        possible = [
            axis
            for axis in range(len(sizes))
            if divide(before, product(sizes[:axis])) is not None
            and (
                is_unknown(sizes[axis])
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

    def mend_sizes(self, node: ir.Node, place: Place) -> None:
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
            if sizes[index] == self._tracker.as_it_was(source[place.axis]):
                new = {"Resize": source[place.axis], "Expand": 1, "Slice": ENDLESS}[op]
                self._editor.set_sizes(node, slot, sizes, {index: new})
