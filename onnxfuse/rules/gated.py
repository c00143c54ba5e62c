"""Gated units: one half of a projection times an activation of the other."""

from __future__ import annotations

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.calls import half_of
from onnxfuse.engine.rule import Replacement
from onnxfuse.engine.structure import Found, anything, first_match, result_of, structure_rule
from onnxfuse.graph.facts import fixed, tensor_of
from onnxfuse.graph.nodes import attribute, kind
from onnxfuse.ops import DeclinedError

# BiasSplitGelu is compiled for a few widths. Every release has these.
_GEGLU_WIDTHS = (2560, 5120, 10240)

_GATE, _VALUE, _PRODUCT = anything(), anything(), anything()
_BIAS = anything(lambda x: tensor_of(x) is not None)
_GELU = result_of("private.Gelu Gelu ms.Gelu", _GATE)
_SWISH = result_of("private.QuickGelu ms.QuickGelu Swish", _GATE)
_GEGLU, _SWIGLU = (result_of("Mul", each, _VALUE) for each in (_GELU, _SWISH))


@structure_rule("geglu", _GEGLU, role="fusion")
def geglu(found: Found, build: Builder) -> Replacement:
    """a·gelu(b), for the halves a and b of a biased tensor → BiasSplitGelu."""
    facts, halves = build.facts, (found[_VALUE], found[_GATE])
    if facts.shape(halves[0]) != facts.shape(halves[1]):
        return None
    kernel = build.target.choose(facts.dtype(halves[0]), "ms.BiasSplitGelu")
    first, second = (half_of(each, facts) for each in halves)
    biased = first and first_match(result_of("Add", _PRODUCT, _BIAS), first[0])
    if not (first and second and biased) or first[0] is not second[0]:
        raise DeclinedError("BiasSplitGelu takes the two halves of one biased tensor")
    shape = build.shape(first[0])
    (width,) = fixed(shape[-1:]) or (0,)
    if (first[1], second[1]) != (range(width // 2), range(width // 2, width)):
        raise DeclinedError("BiasSplitGelu takes the second half for the gate")
    if attribute(found.node(_GELU), "approximate") == "tanh":
        raise DeclinedError("BiasSplitGelu has no tanh form")
    x, bias = biased[_PRODUCT], biased[_BIAS]
    is_row = facts.shape(x) == shape and facts.shape(bias) == (width,)
    if len(shape) != 3 or width not in _GEGLU_WIDTHS or not is_row:
        widths = ", ".join(map(str, _GEGLU_WIDTHS))
        raise DeclinedError(
            f"BiasSplitGelu takes three axes, and a bias of one of {widths} numbers"
        )
    build.claim(*found.nodes, *biased.nodes, *filter(None, (each.producer() for each in halves)))
    return build.op(kernel, x, bias)


@structure_rule("swiglu", _SWIGLU, role="fusion")
def swiglu(found: Found, build: Builder) -> Replacement:
    """silu(a)·b, for a and b of one shape → SwiGLU."""
    gate, value, swish = found[_GATE], found[_VALUE], found.node(_SWISH)
    if build.facts.shape(gate) is None or build.facts.shape(gate) != build.facts.shape(value):
        return None
    kernel = build.target.choose(build.facts.dtype(gate), "ms.SwiGLU")
    build.claim(*found.nodes)
    alpha = attribute(swish, "alpha", 1.702 if kind(swish) == "ms.QuickGelu" else 1.0)
    return build.op(kernel, gate, value, activation_alpha=alpha)


RULES = (geglu, swiglu)
