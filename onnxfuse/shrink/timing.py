"""Times the results of a search beside the original."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxfuse.data.case import Case
from onnxfuse.files import stage_model
from onnxfuse.options import Options
from onnxfuse.report.timing import Timing
from onnxfuse.run.timing import Pace, time_models

ROUNDS = 15
_SECONDS = 0.3


def middle_case(cases: Sequence[Case]) -> Case:
    def size(case: Case) -> int:
        return sum(each.size for each in case.feed.values() if isinstance(each, np.ndarray))

    return sorted(cases, key=size)[(len(cases) - 1) // 2]


def time_beside(
    original: Path, models: Sequence[ir.Model], cases: Sequence[Case], options: Options
) -> list[list[Timing]]:
    options.progress(f"Timing the result on {cases[0].label}")
    quiet, feeds = replace(options, progress=lambda _step: None), [("", c.feed) for c in cases]
    with ExitStack() as stack:
        paths = [stack.enter_context(stage_model(model, None)).path for model in models]
        found = time_models([original, *paths], quiet, lambda _: feeds, Pace(_SECONDS, ROUNDS))
    return [each.timings[1:] for each in found.cases[: len(cases)]]
