"""Finds which threshold or choice of the candidate stands for which of the original."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxfuse.files import load_model
from onnxfuse.graph.dataflow import SHAPE_READERS, made_from
from onnxfuse.parity.variants.decisions import FIRST_PATTERNED_OPSET, inlined_decisions
from onnxfuse.signature.decisions import Decision, has_attention


@dataclass(frozen=True)
class Decisions:
    """Those of one model. An edit finds them again in its own copy by their place in `all`."""

    path: Path
    all: Sequence[Decision]
    reached: frozenset[str]  # the outputs that any of them acts on
    has_attention: bool
    takes_patterns: bool = False

    @classmethod
    def of(cls, path: Path, loaded: ir.Model | None = None) -> Decisions:
        """`loaded` spares reading the file again, and stays as it is."""
        model = load_model(path).model if loaded is None or loaded.functions else loaded
        if not (found := inlined_decisions(model)):
            return cls(path, (), frozenset(), has_attention(model.graph))
        takes_patterns = model.opset_imports.get("", 0) >= FIRST_PATTERNED_OPSET
        results = [value for each in found for value in each.node.outputs]
        after = made_from(model.graph, results, lambda node: node.op_type not in SHAPE_READERS)
        reached = frozenset(value.name or "" for value in model.graph.outputs if value in after)
        return cls(path, found, reached, has_attention(model.graph), takes_patterns)


@dataclass(frozen=True)
class Pair:
    own: int
    other: int


def pair_decisions(own: Decisions, other: Decisions) -> list[Pair]:
    """By the names of their results. The rest pair in order, where a form has as many in both."""
    places = {each.key: index for index, each in enumerate(other.all)}
    named = {n: places[each.key] for n, each in enumerate(own.all) if each.key in places}
    pairs = dict(named)
    for form in dict.fromkeys(each.form for each in own.all):
        left, right = (
            sorted(
                (n for n, each in enumerate(side.all) if each.form == form and n not in taken),
                # Independent thresholds may be listed in any order.
                key=lambda n, side=side: side.all[n].level or 0,  # type: ignore[misc]
            )
            for side, taken in ((own, set(named)), (other, set(named.values())))
        )
        pairs.update(zip(left, right, strict=True) if len(left) == len(right) else ())
    return [Pair(*each) for each in sorted(pairs.items())]
