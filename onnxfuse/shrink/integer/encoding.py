"""What the ways to run a product on integers have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.graph.facts import Array
from onnxfuse.ops.products import Linear
from onnxfuse.runtimes.integers import IntegerForm
from onnxfuse.runtimes.target import Target
from onnxfuse.shrink.integer import mixing
from onnxfuse.shrink.integer.rounding import Correlation
from onnxfuse.shrink.integer.samples import Sample

# With up to this many rows, a product's time goes into reading its weights.
FEW_ROWS = 8


class Stored:
    """Makes each array a constant once in every model that it is written to."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._values: dict[str, ir.Value] = {}

    def __call__(self, array: Array, role: str, build: Builder) -> ir.Value:
        if role not in self._values or self._values[role].graph is not build.workspace.graph:
            self._values[role] = build.stored(np.asarray(array, order="C"), f"{self._name}_{role}")
        return self._values[role]


class Encoding(ABC):
    """A matrix in integers. The weights and the sample that it is given are smoothed and mixed."""

    name: ClassVar[str]
    form: ClassVar[IntegerForm] = IntegerForm.RUN_TIME_SCALES
    bytes_per_weight: ClassVar[float] = 1
    # About what share of a float product's time it saves, on few rows and on many.
    savings: ClassVar[tuple[float, float]]
    mixes: ClassVar[bool] = False

    def __init__(
        self, name: str, dims: Sequence[int], sample: Sample | None, integers: Array, steps: Array
    ) -> None:
        self.stored, self.sample, (self.height, self.width) = Stored(name), sample, dims
        self.integers, self.steps = integers, steps

    @classmethod
    def rounds_like(cls, other: type[Encoding]) -> bool:
        """Whether `encode` gives both the same."""
        return other is cls

    @classmethod
    def fits(cls, height: int, sample: Sample | None, target: Target) -> bool:
        return not cls.mixes or (sample is not None and mixing.suits(height))

    @classmethod
    def mixed(cls, rows: Array) -> Array:
        """Rows of the input, or columns of the weights, in the channels that are rounded."""
        return mixing.mixed_rows(rows) if cls.mixes else rows

    @classmethod
    @abstractmethod
    def input_steps(cls, sample: Sample) -> Array:
        """The steps to which the sampled rows are rounded, in a shape that broadcasts to them."""

    @classmethod
    @abstractmethod
    def weight_steps(cls, weights: Array) -> Array:
        """The same for the weights."""

    @classmethod
    @abstractmethod
    def encode(cls, weights: Array, correlation: Correlation | None) -> tuple[Array, Array]:
        """The integers and their steps, laid out as they are stored."""

    @abstractmethod
    def product(self, linear: Linear, build: Builder) -> ir.Value:
        """With its bias. Siblings share their input's nodes, as the builder reuses equal ones."""

    @abstractmethod
    def columns(self, ids: ir.Value, build: Builder) -> ir.Value:
        """Some columns in float32, as an embedding look-up gives them."""


def with_bias(y: ir.Value, linear: Linear, build: Builder) -> ir.Value:
    return y if linear.bias is None else build.op("Add", y, linear.bias)
