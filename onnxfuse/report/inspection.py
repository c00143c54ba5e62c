"""What `inspect` finds without running a model."""

from __future__ import annotations

from dataclasses import dataclass, field

from onnxfuse.report.optimization import SCHEMA_VERSION, Decline, ModelStats, RunsOn


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: str
    shape: list[int | str] | None
    bytes: int | None = None


@dataclass(frozen=True)
class Cost:
    """Work and memory at the given dimensions."""

    dims: dict[str, int]
    assumed_dims: list[str]  # not given by the caller, so taken as 1
    flops: int
    weight_bytes: int
    input_bytes: int
    peak_activation_bytes: int
    unsized_values: int  # their size depends on data, so they are not counted


@dataclass(frozen=True)
class Inspection:
    model: str
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    opsets: dict[str, int]
    stats: ModelStats
    largest_weights: list[TensorInfo]
    cost: Cost
    fusions: dict[str, int]
    declines: list[Decline]
    schema_version: int = SCHEMA_VERSION
    runs_on: list[RunsOn] = field(default_factory=list)
