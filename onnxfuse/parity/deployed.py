"""Runs a candidate in a deployment environment, and tells our faults from the runtime's own."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from onnxfuse.data.case import Case
from onnxfuse.data.original import Original
from onnxfuse.data.stepping import run_cases
from onnxfuse.graph.interface import Interface
from onnxfuse.parity.budgeting import Measurer
from onnxfuse.parity.evidence import Breakdown, Evidence
from onnxfuse.parity.finding import Finding, worst
from onnxfuse.parity.judge import Judge
from onnxfuse.run.failure import Failure
from onnxfuse.run.runner import Runner
from onnxfuse.run.session import Session
from onnxfuse.run.values import Outputs


class DeployedCheck:
    """The original runs there only to explain a miss, since it need not run there at all."""

    def __init__(
        self,
        runner: Runner,
        original: Original,
        judge: Judge,
        measurer: Measurer,
        evidence: Evidence,
    ) -> None:
        self._runner, self._original, self._judge = runner, original, judge
        self._measurer, self._evidence = measurer, evidence

    def gather(self, path: Path, interface: Interface) -> None:
        evidence, label = self._evidence, self._runner.label
        names = [name for name in self._judge.expected.outputs if name in interface.outputs]
        refused, found = [], list[Finding]()
        for case, result in self._run(path, interface).items():
            if not isinstance(result, Failure):
                found += (each for name in names for each in self._find(case, name, result))
            elif isinstance(self._originals[case], Failure):
                refused += [] if case.probe else [result]
            else:
                evidence.breakdown = evidence.breakdown or Breakdown(case, True, result, label)
        evidence.findings += (replace(f, runtime=label) for f in self._measurer.with_shares(found))
        usual = sum(not case.probe for case in evidence.cases)
        if len(refused) == usual:
            evidence.unchecked = (
                f"neither the original nor the candidate runs on {label}: {refused[0].message}; "
                "say what it accepts with --inputs or --dim"
            )
        elif refused:
            evidence.notes.append(
                f"On {label} neither model runs {len(refused)} of the {usual} "
                f"inputs: {refused[0].message}"
            )
        evidence.runtimes += [] if evidence.unchecked else [label]

    def _find(self, case: Case, name: str, outputs: Outputs) -> list[Finding]:
        def beside(against: Outputs | None) -> list[Finding]:
            if self._evidence.budget:
                return [self._measurer.finding(case, name, outputs, against)]
            return self._judge.findings(case, name, outputs, True, against)

        found = beside(None)
        if worst(found).passed or not self._judge.own_results:
            return found
        if isinstance(there := self._originals[case], Failure):
            return found
        # What this runtime makes of the original is what the user has today.
        if worst(alike := beside(there)).passed:
            return alike
        return [self._judge.allowing_for(there, each, outputs) for each in found]

    @cached_property
    def _originals(self) -> dict[Case, Outputs | Failure]:
        return self._run(self._original.runnable_path, self._original.interface)

    def _run(self, path: Path, interface: Interface) -> dict[Case, Outputs | Failure]:
        runner, expected, cases = self._runner, self._judge.expected, self._evidence.cases
        found = run_cases(Session(runner, path, optimize=True, interface=interface), cases)
        results = dict(zip(cases, found, strict=True))
        for case, result in () if runner.keeps_types else results.items():
            for name in () if isinstance(result, Failure) else result.keys() & expected.outputs:
                assert not isinstance(result, Failure)
                result[name] = _shaped_like(result[name], expected.results[case][name])
        return results


def _shaped_like(found: Any, wanted: Any) -> Any:
    """OpenCV and OpenVINO have fewer types than ONNX, and OpenCV 4 no rank below 2."""
    if not isinstance(found, np.ndarray) or not isinstance(wanted, np.ndarray):
        return found
    same_sizes = found.squeeze().shape == wanted.squeeze().shape
    return found.reshape(wanted.shape if same_sizes else found.shape).astype(wanted.dtype)
