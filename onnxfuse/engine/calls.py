"""How graphs spell the functions that formulas call."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse.graph.facts import Facts, fixed, scalar_of
from onnxfuse.graph.movement import slice_range, slices
from onnxfuse.graph.nodes import attribute, kind, made_by, operand


@dataclass(frozen=True)
class Reading:
    """A node's output is `scale · function(gain · argument + offset) ** exponent`."""

    argument: ir.Value | None
    scale: float = 1.0
    exponent: int = 1
    gain: float = 1.0
    offset: float = 0.0
    helpers: tuple[ir.Node, ...] = ()


def _plain(node: ir.Node, _facts: Facts) -> Reading | None:
    return Reading(node.inputs[0])


def _sqrt(node: ir.Node, _facts: Facts) -> Reading | None:
    power = 0.5 if kind(node) == "Sqrt" else scalar_of(node.inputs[1])
    return Reading(node.inputs[0], exponent=int(2 * power)) if power in (0.5, -0.5) else None


def _mean(node: ir.Node, facts: Facts) -> Reading | None:
    axes, shape = facts.reduced_axes(node), facts.shape(node.inputs[0])
    if not axes:
        return None
    if kind(node) != "ReduceSum":
        return Reading(node.inputs[0])
    sizes = fixed(shape and [shape[axis] for axis in axes])
    return Reading(node.inputs[0], scale=math.prod(sizes)) if sizes and 0 not in sizes else None


def _saturate(node: ir.Node, _facts: Facts) -> Reading | None:
    """Clipping to the range from 0 to 1."""
    if kind(node) == "HardSigmoid":
        gain, offset = attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)
        return Reading(node.inputs[0], gain=gain, offset=offset)
    low = attribute(node, "min", scalar_of(operand(node, 1)))
    high = attribute(node, "max", scalar_of(operand(node, 2)))
    if low != 0 or high is None or not 0 < high < math.inf:
        return None
    return Reading(node.inputs[0], scale=high, gain=1 / high)


def _positive(node: ir.Node, _facts: Facts) -> Reading | None:
    """max(x, 0)."""
    others = [value for value in node.inputs if scalar_of(value) != 0]
    return Reading(others[0]) if len(others) == 1 and len(node.inputs) <= 2 else None


def half_of(value: ir.Value | None, facts: Facts) -> tuple[ir.Value | None, range] | None:
    """The tensor that `value` was cut from along the last axis, and the positions taken."""
    node = None if value is None else value.producer()
    shape = node and node.inputs and facts.shape(node.inputs[0])
    if node is None or not shape or not isinstance(width := shape[-1], int):
        return None
    if kind(node) == "Split" and attribute(node, "axis", 0) % len(shape) == len(shape) - 1:
        sizes = fixed([(facts.shape(part) or (0,))[-1] for part in node.outputs]) or ()
        index = node.outputs.index(value)
        return node.inputs[0], range(sum(sizes[:index]), sum(sizes[: index + 1]))
    cuts = slices(node, facts) if kind(node) == "Slice" else None
    bounds = fixed(list(cuts[len(shape) - 1])) if cuts and [*cuts] == [len(shape) - 1] else None  # type: ignore[arg-type]
    return None if bounds is None else (node.inputs[0], slice_range(width, *bounds))


def _rotated(concat: ir.Node | None, facts: Facts, *, interleaved: bool) -> Reading | None:
    rank = concat and facts.rank(concat.outputs[0])
    if not concat or not rank or len(concat.inputs) != 2:
        return None
    helpers, parts = [], list(concat.inputs)
    for index, part in enumerate(parts if interleaved else ()):
        stack = made_by(part, "Unsqueeze", "Reshape")
        if stack is None or facts.shape(part) != (*(facts.shape(stack.inputs[0]) or ()), 1):
            return None
        helpers.append(stack)
        parts[index] = stack.inputs[0]
    negation = made_by(parts[0], "Neg")
    if negation is None or attribute(concat, "axis") % rank != rank - 1:
        return None
    cut = [parts[1], negation.inputs[0]]
    first, second = (half_of(part, facts) for part in cut)
    if first is None or second is None or first[0] is not second[0]:
        return None
    (width,) = fixed((facts.shape(first[0]) or ())[-1:]) or (0,)
    halves = (range(width // 2), range(width // 2, width))
    pairs = (range(0, width, 2), range(1, width, 2))
    if width % 2 or (first[1], second[1]) != (pairs if interleaved else halves):
        return None
    helpers += [negation, *filter(None, (part.producer() for part in cut if part))]
    return Reading(first[0], helpers=(concat, *helpers))


def _rotate_halves(node: ir.Node, facts: Facts) -> Reading | None:
    """(a, b) → (−b, a), for the two halves of the last axis."""
    return _rotated(node, facts, interleaved=False)


def _rotate_pairs(node: ir.Node, facts: Facts) -> Reading | None:
    """(a, b) → (−b, a), for each two neighbours on the last axis."""
    reading = _rotated(made_by(node.inputs[0], "Concat"), facts, interleaved=True)
    same = reading and facts.shape(reading.argument) == facts.shape(node.outputs[0])
    return reading if same else None


Reader = Callable[[ir.Node, Facts], Reading | None]
# For each function: the ops that can spell it, and how to read one of them.
CALLS: dict[str, tuple[tuple[str, ...], Reader]] = {
    "erf": (("Erf",), _plain),
    "exp": (("Exp",), _plain),
    "tanh": (("Tanh",), _plain),
    "sigmoid": (("Sigmoid",), _plain),
    "sqrt": (("Sqrt", "Pow"), _sqrt),
    "mean": (("ReduceMean", "ReduceSum", "GlobalAveragePool"), _mean),
    "positive": (("Relu", "Max"), _positive),
    "saturate": (("Clip", "HardSigmoid"), _saturate),
    "rotate_halves": (("Concat",), _rotate_halves),
    "rotate_pairs": (("Reshape",), _rotate_pairs),
}
