"""A weight with the nodes that apply it, as the mode sees products and convolutions alike."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.ops.definition import Results


@dataclass(frozen=True)
class Choice:
    """One integer form of a layer."""

    name: str
    time_saved: float  # in multiplications of float32
    bytes_saved: float
    error: float  # the square of the relative error in the layer's own result


class Layer(ABC):
    weight: ir.Value
    name: str
    nodes: Sequence[ir.Node]
    work: float  # its multiplications in one run
    choices: Sequence[Choice]  # from the most exact on

    @property
    def weights(self) -> Sequence[ir.Value]:
        return [self.weight]

    @abstractmethod
    def rewritten(self, choice: str, node: ir.Node, build: Builder) -> Results:
        """What takes the place of a copy of one of its nodes."""
