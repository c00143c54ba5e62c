"""Times the model in hand beside its rivals, and picks a rival only if it is clearly faster."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

import onnx_ir as ir

from onnxfuse.files import stage_model
from onnxfuse.options import RuntimeOptions
from onnxfuse.report.timing import Benchmark, Timing
from onnxfuse.run.timing import Feeds, Pace, time_models

# A smaller gap between two intervals is too likely to be noise.
_LEAST_GAP = 1.01

# For each input, the timing of each model.
Laps = Sequence[Sequence[Timing]]


def race(
    models: Sequence[Path | ir.Model], options: RuntimeOptions, feeds: Feeds, pace: Pace
) -> Benchmark:
    """With several runtimes, the cases of one follow those of another."""
    with ExitStack() as stack:
        paths = [
            each if isinstance(each, Path) else stack.enter_context(stage_model(each, None)).path
            for each in models
        ]
        return time_models(paths, replace(options, progress=lambda _step: None), feeds, pace)


def winner(laps: Laps, *, least_gain: float = 1.0, not_slower_in: Laps = ()) -> int:
    """The number of the fastest model that clearly beats the first one, or else 0."""

    def gain(number: int) -> float:
        return geometric_mean(lap[number].speedup / lap[0].speedup for lap in laps)

    def is_clear(number: int) -> bool:
        gap = geometric_mean(lap[number].speedup_low / lap[0].speedup_high for lap in laps)
        keeps_up = all(lap[number].speedup_high >= lap[0].speedup_low for lap in not_slower_in)
        return gap > _LEAST_GAP and gain(number) > least_gain and keeps_up

    return max(filter(is_clear, range(1, len(laps[0]))), key=gain, default=0)
