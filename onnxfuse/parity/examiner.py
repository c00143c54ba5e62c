"""Runs a candidate on some cases, and gathers how its outputs differ from the expected ones."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse.data.case import Case
from onnxfuse.data.original import Original
from onnxfuse.data.stepping import run_cases
from onnxfuse.graph.interface import read_interface
from onnxfuse.options import RunOptions
from onnxfuse.parity.baseline import Baseline, Padding
from onnxfuse.parity.budgeting import informative_tally
from onnxfuse.parity.criterion import Run
from onnxfuse.parity.evidence import Breakdown, Evidence
from onnxfuse.parity.judge import Judge
from onnxfuse.parity.noise import Noise
from onnxfuse.run.failure import Failure
from onnxfuse.run.runner import Runner
from onnxfuse.run.session import Session
from onnxfuse.run.values import Outputs
from onnxfuse.signature.outputs import OutputTraits


class Examiner:
    def __init__(
        self,
        original: Original,
        runner: Runner,
        options: RunOptions,
        outputs: Mapping[str, OutputTraits],
        padding: Padding | None = None,
        truth: Mapping[Case, Outputs] | None = None,
    ) -> None:
        """`truth` holds expected outputs that take the place of the original's own."""
        self.original, self._runner, self._options = original, runner, options
        self._outputs = outputs
        self._padding, self._truth = padding, truth
        self._judges: dict[tuple[Case, ...], Judge] = {}

    def judge(self, cases: Sequence[Case]) -> Judge | Failure:
        """A judge for those of the cases that the original accepts, or why there are none."""
        results: Mapping[Case, Outputs | Failure]
        results = self._truth or {**dict(zip(cases, self.original.results(cases), strict=True))}
        ran = {c: found for c in cases if not isinstance(found := results[c], Failure)}
        if not ran:
            return next(each for each in results.values() if isinstance(each, Failure))
        # What is measured on the usual cases serves every candidate, whatever its probes.
        key = tuple(case for case in cases if self.original.random_ops or not case.probe)
        if key not in self._judges:
            expected = Baseline(ran, self._outputs, self._padding, is_own=not self._truth)
            noise = Noise(self.original, expected, self._runner, self._options.progress)
            self._judges[key] = Judge(expected, self._options, noise)
        self._judges[key].expected.results.update(ran)
        return self._judges[key]

    def gather(
        self,
        evidence: Evidence,
        judge: Judge,
        candidate: Path,
        model: ir.Model,
        *,
        levels: Sequence[bool] = (False, True),
        deployed: Sequence[Runner] = (),
    ) -> None:
        """Stops at the first level or runtime that fails."""
        interface = read_interface(model)
        runs = [
            (self._runner, each) for each in (levels if evidence.criterion.is_exact else [True])
        ]
        evidence.runtimes.append(self._runner.label)
        with self.original.seeded_alike(candidate, model) as path:
            for runner, optimized in [*runs, *((each, True) for each in deployed)]:
                if not evidence.is_settled:
                    session = Session(runner, path, optimize=optimized, interface=interface)
                    self._compare(evidence, judge, session)

    def _compare(self, evidence: Evidence, judge: Judge, session: Session) -> None:
        runner, baseline, criterion = session.runner, judge.expected, evidence.criterion
        runtime = None if runner is self._runner else runner.label
        level = "at the default level" if session.optimize else "with optimisation off"
        self._options.progress(f"Running the candidate {f'in {runtime}' if runtime else level}")

        @cache
        def originals() -> dict[Case, Outputs | Failure]:
            """It runs there only to explain a miss, since it need not run there at all."""
            path, interface = self.original.runnable_path, self.original.interface
            own = replace(session, model=path, interface=interface, slot=1)
            results = dict(_results(own, evidence.cases, baseline))
            runner.release(own.slot)
            return results

        def beside(case: Case) -> Outputs | None:
            if not baseline.is_own:
                return None
            there = originals()[case] if runtime else judge.noise.optimized(case)
            return None if isinstance(there, Failure) else there

        assert session.interface
        names = [name for name in self._outputs if name in session.interface.outputs]
        run = Run(self.original, baseline, judge.noise, names, session.optimize, runtime, beside)
        tally, refused, broken = criterion.tally(run), list[Failure](), list[Breakdown]()
        informer = informative_tally(run) if criterion.is_exact and not runtime else tally
        results = _results(session, evidence.cases, baseline)
        # An excuse loads other models, which take the candidate's place in memory.
        for case, result in list(results) if criterion.is_exact else results:
            if isinstance(result, Failure):
                broken.append(Breakdown(case, session.optimize, result, runtime))
                continue
            for each in dict.fromkeys([tally, informer]):
                each.add(case, result)
            if evidence.keeps_results:
                evidence.results[case] = result
        for each_broken in broken:
            if not runtime:
                self._note_failure(evidence, judge, each_broken)
            elif isinstance(originals()[each_broken.case], Failure):
                refused += [] if each_broken.case.probe else [each_broken.failure]
            else:
                evidence.breakdown = evidence.breakdown or each_broken
        found = tally.finish()
        shown = found if informer is tally else informer.finish()
        evidence.findings += (replace(each, runtime=runtime) for each in found.findings)
        evidence.figures = [*(evidence.figures if runtime else ()), *shown.figures]
        evidence.generated = evidence.generated if runtime else shown.generated
        evidence.notes = list(dict.fromkeys([*evidence.notes, *found.notes, *shown.notes]))
        evidence.unchecked = evidence.unchecked or found.unchecked
        if miss := found.miss:
            where = f" in {runtime}" if runtime else ""
            evidence.miss = replace(miss, wording=miss.wording + where)
        if runtime:
            _note_refusals(evidence, runtime, refused)

    def _note_failure(self, evidence: Evidence, judge: Judge, broken: Breakdown) -> None:
        excusable = broken.optimized and evidence.criterion.is_exact and judge.expected.is_own
        if excusable and judge.noise.fails_optimized(broken.case, broken.failure):
            cause = broken.failure.message
            note = f"At the default level, onnxruntime fails on both models: {cause}"
            evidence.notes = list(dict.fromkeys([*evidence.notes, note]))
        else:
            evidence.breakdown = evidence.breakdown or broken


def _note_refusals(evidence: Evidence, runtime: str, refused: Sequence[Failure]) -> None:
    """`refused` has a failure for each usual input that neither model runs there."""
    usual = sum(not case.probe for case in evidence.cases)
    if len(refused) == usual:
        evidence.unchecked = (
            f"neither the original nor the candidate runs on {runtime}: {refused[0].message}; "
            "say what it accepts with --inputs or --dim"
        )
        return
    evidence.runtimes.append(runtime)
    if refused:
        evidence.notes.append(
            f"On {runtime} neither model runs {len(refused)} of the {usual} "
            f"inputs: {refused[0].message}"
        )


def _results(
    session: Session, cases: Sequence[Case], baseline: Baseline
) -> Iterator[tuple[Case, Outputs | Failure]]:
    for case, result in zip(cases, run_cases(session, cases), strict=True):
        if isinstance(result, Failure) or session.runner.keeps_types:
            yield case, result
        else:
            wanted = baseline.results[case]
            yield case, {name: _shaped_like(v, wanted.get(name)) for name, v in result.items()}


def _shaped_like(found: Any, wanted: Any) -> Any:
    """OpenCV and OpenVINO have fewer types than ONNX, and OpenCV 4 no rank below 2."""
    if not isinstance(found, np.ndarray) or not isinstance(wanted, np.ndarray):
        return found
    same_sizes = found.squeeze().shape == wanted.squeeze().shape
    return found.reshape(wanted.shape if same_sizes else found.shape).astype(wanted.dtype)
