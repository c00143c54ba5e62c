"""The budgets that a user can give, and which metrics each one means for an output."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from onnxfuse.errors import InputError
from onnxfuse.metrics.agreement import Agreement, EachAnswer
from onnxfuse.metrics.cosine import cosine_metrics
from onnxfuse.metrics.detections import Confidences, Detections
from onnxfuse.metrics.error import OverallError, error_metrics
from onnxfuse.metrics.labels import label_metrics
from onnxfuse.metrics.metric import Metric
from onnxfuse.metrics.order import order_metrics
from onnxfuse.metrics.results import Output
from onnxfuse.metrics.thresholds import ThresholdDecisions
from onnxfuse.options import BudgetOptions
from onnxfuse.signature.kinds import Kind
from onnxfuse.signature.outputs import OutputTraits


def agreements(output: Output, least: float | None) -> Iterator[Agreement]:
    kind = output.meaning.kind
    if kind in ("classes", "labels"):
        yield from label_metrics(output, least)
    elif kind == "thresholds":
        yield ThresholdDecisions(output, least)
    elif kind == "detections" and any(each.pairing for each in output.originals):
        yield Detections(output, least)


def _top1_metrics(output: Output, least: float) -> Iterator[Metric]:
    error = max(round(2 - 2 * least, 9), LIMITS["max_error"].default)
    for each in agreements(output, least):
        yield each
        yield from [EachAnswer(each)] if each.watched else []
        if isinstance(each, Detections) and each.needs_its_scores:
            yield Confidences(each, error)
    if output.meaning.kind == "thresholds" and (guard := OverallError(output, error)).parts:
        yield guard


@dataclass(frozen=True)
class Limit:
    """One flag."""

    metrics: Callable[[Output, float], Iterator[Metric]]
    default: float
    default_for: tuple[Kind, ...]
    # What giving the flag says of an output that shows nothing better.
    implies: Kind | None = None
    wants: str = ""  # for the refusal where no output has it
    # In a folder it goes to the models with such an output, if there are any.
    suits: Callable[[OutputTraits], object] = lambda _output: True


# By the field of `BudgetOptions`.
LIMITS = {
    "max_error": Limit(error_metrics, 0.05, ("numbers", "score", "thresholds"), wants="numbers"),
    "min_top1": Limit(
        _top1_metrics,
        0.95,
        ("classes", "labels", "thresholds", "detections"),
        "classes",
        "scores of classes, labels or detections",
        lambda each: each.may_be_scores or each.ending.is_squashed or each.decided,
    ),
    "min_cosine": Limit(
        cosine_metrics,
        0.99,
        ("embedding",),
        "embedding",
        "rows of floats",
        lambda each: each.named == "embedding" or each.ending.op == "norm",
    ),
    "min_order": Limit(
        order_metrics,
        0.95,
        ("score", "thresholds"),
        wants="one score for each example",
        suits=lambda each: each.ending.channels in (1, 2),
    ),
}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Budget:
    """What a lossy candidate may lose. An output that no limit speaks of gets its kind's own."""

    limits: Mapping[str, float] = field(default_factory=dict)
    # Where no limit is given: an error that every output is held to, beside its kind's limits.
    default_error: float | None = None
    # Where the user's program judges, no default holds. Rougher ones still steer a search.
    defaults: Literal["hold", "steer", "none"] = "hold"

    @property
    def by_program(self) -> bool:
        return self.defaults != "hold"

    @classmethod
    def given_in(cls, options: BudgetOptions) -> Budget | None:
        limits = {name: n for name in LIMITS if (n := getattr(options, name)) is not None}
        for name, limit in limits.items():
            if name.startswith("max") and not 0 <= limit < math.inf:
                raise InputError(f"{flag_of(name)} must be a number from 0 up, not {limit:g}")
            if name.startswith("min") and not 0 < limit <= 1:
                raise InputError(f"{flag_of(name)} must be above 0 and at most 1, not {limit:g}")
        return cls(limits) if limits else None
