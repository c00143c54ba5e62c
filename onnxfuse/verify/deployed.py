"""Runs a candidate in a deployment environment, and tells our faults from the runtime's own."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from onnxfuse.verify.failure import Failure
from onnxfuse.verify.inputs.case import Case
from onnxfuse.verify.interface import Interface
from onnxfuse.verify.judge import Finding, Judge
from onnxfuse.verify.original import Original
from onnxfuse.verify.runner import Outputs, Runner
from onnxfuse.verify.verdict import Breakdown, Evidence


class DeployedCheck:
    """The original runs there only to explain a miss, since it need not run there at all."""

    def __init__(self, runner: Runner, original: Original, judge: Judge) -> None:
        self._runner, self._original, self._judge = runner, original, judge

    def gather(self, evidence: Evidence, path: Path, interface: Interface) -> None:
        expected, label = self._judge.expected, self._runner.label
        refused = []
        for case, result in self._run(path, interface).items():
            if not isinstance(result, Failure):
                names = (name for name in expected.names if name in interface.outputs)
                found = (self._find(case, name, result, evidence.max_error) for name in names)
                evidence.findings += (replace(each, runtime=label) for each in found)
            elif isinstance(self._originals[case], Failure):
                refused.append(result)
            else:
                evidence.breakdown = evidence.breakdown or Breakdown(case, True, result, label)
        if len(refused) == len(expected.cases):
            evidence.unchecked = (
                f"neither the original nor the candidate runs on {label}: {refused[0].message}; "
                "say what it accepts with --inputs or --dim"
            )
        elif refused:
            evidence.notes.append(
                f"On {label} neither model runs {len(refused)} of the {len(expected.cases)} "
                f"inputs: {refused[0].message}"
            )
        evidence.runtimes += [] if evidence.unchecked else [label]

    def _find(self, case: Case, name: str, outputs: Outputs, max_error: float | None) -> Finding:
        def by(judge: Judge) -> Finding:
            if max_error is None:
                return judge.by_tolerance(case, name, outputs, optimized=True)
            return judge.by_budget(case, name, outputs, max_error)

        finding = by(self._judge)
        if finding.passed or isinstance(there := self._originals[case], Failure):
            return finding
        # What this runtime makes of the original is what the user has today.
        alike = by(self._judge.against(case, there))
        if alike.passed or max_error is not None:
            return alike if alike.passed else finding
        return self._judge.allowing_for(there, finding, outputs)

    @cached_property
    def _originals(self) -> dict[Case, Outputs | Failure]:
        return self._run(self._original.runnable_path, self._original.interface)

    def _run(self, path: Path, interface: Interface) -> dict[Case, Outputs | Failure]:
        runner, expected = self._runner, self._judge.expected
        runner.outputs = list(interface.outputs)
        feeds = [interface.select(case.feed) for case in expected.cases]
        results = dict(zip(expected.cases, runner.run(path, feeds, optimize=True), strict=True))
        for case, result in () if runner.keeps_types else results.items():
            for name in () if isinstance(result, Failure) else result.keys() & expected.names:
                assert not isinstance(result, Failure)
                result[name] = _shaped_like(result[name], expected.whole(case, name))
        return results


def _shaped_like(found: Any, wanted: Any) -> Any:
    """OpenCV and OpenVINO have fewer types than ONNX, and OpenCV 4 no rank below 2."""
    if not isinstance(found, np.ndarray) or not isinstance(wanted, np.ndarray):
        return found
    same_sizes = found.squeeze().shape == wanted.squeeze().shape
    return found.reshape(wanted.shape if same_sizes else found.shape).astype(wanted.dtype)
