"""What `bench` measured. All times are in milliseconds."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from onnxfuse.report.optimization import SCHEMA_VERSION


@dataclass(frozen=True)
class OpTime:
    """One op type's part in a run of the graph that onnxruntime really executes."""

    op_type: str
    calls: int
    ms: float
    share: float  # of the time spent in all ops, from 0 to 1


@dataclass(frozen=True)
class Timing:
    """One model on one input."""

    model: str
    runs: int
    median_ms: float
    p95_ms: float
    speedup: float  # the first model's time over this one's; above 1 is faster
    speedup_low: float  # the two ends of a 95% interval
    speedup_high: float
    load_ms: float
    ops: list[OpTime] = field(default_factory=list)  # costliest first; empty without `profile`


@dataclass(frozen=True)
class CaseTiming:
    """Every model on one input, in the order that the models were given."""

    label: str
    timings: list[Timing]
    runtime: str | None = None  # with its version
    in_cpu_time: bool = False  # on one thread, since the machine was busy

    @property
    def place(self) -> str:
        """What each speed is printed with."""
        return f"{self.runtime}{' (CPU time of one thread)' * self.in_cpu_time}"


@dataclass(frozen=True)
class Benchmark:
    models: list[str]
    provider: str
    threads: int | None  # None leaves the choice to onnxruntime
    onnxruntime_version: str  # of the first runtime that was timed
    cases: list[CaseTiming]
    notes: list[str] = field(default_factory=list)
    schema_version: int = SCHEMA_VERSION

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
