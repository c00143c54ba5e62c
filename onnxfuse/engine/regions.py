"""A copy of each distinct rewritten region and its replacement, to check and to draw."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse.graph.bounds import Interval
from onnxfuse.graph.facts import Fact


@dataclass(frozen=True)
class Step:
    """A node as it was at one moment."""

    op: str
    inputs: tuple[ir.Value | None, ...]
    attributes: tuple[ir.Attr, ...]
    outputs: tuple[ir.Value, ...]
    overload: str


@dataclass(frozen=True)
class Side:
    steps: list[Step]
    results: list[ir.Value]


@dataclass
class Region:
    rule: str
    nodes: list[str]  # where it was applied, in this form
    # Each with what was known of it, and the interval that its elements lie in.
    inputs: dict[ir.Value, tuple[Fact, Interval]]
    before: Side
    after: Side
    # The constants as they were. A later rewrite may turn another value into one.
    constants: dict[ir.Value, ir.TensorProtocol]
    opsets: tuple[int, int]  # of the two sides
    # Whether the new side needs the elements of no value that the old side does not read.
    self_contained: bool
    incomparable: str | None
    samples: dict[ir.Value, tuple[float, ...]]


class Recorder:
    def __init__(self, *, everything: bool = False) -> None:
        self.everything = everything
        self.regions: dict[Hashable, Region] = {}
        self.first_by_rule: dict[str, Region] = {}
