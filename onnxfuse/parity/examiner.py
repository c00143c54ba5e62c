"""Runs a candidate on some cases, and gathers how its outputs differ from the expected ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from onnxfuse.data.case import Case
from onnxfuse.data.original import Original
from onnxfuse.data.stepping import run_cases
from onnxfuse.graph.interface import Interface, read_interface
from onnxfuse.options import RunOptions
from onnxfuse.parity.budgeting import Measurer
from onnxfuse.parity.deployed import DeployedCheck
from onnxfuse.parity.evidence import Breakdown, Evidence
from onnxfuse.parity.expectation import Expectation, Padding
from onnxfuse.parity.finding import Finding, worst
from onnxfuse.parity.judge import Judge
from onnxfuse.parity.noise import Noise
from onnxfuse.run.failure import Failure
from onnxfuse.run.runner import Runner
from onnxfuse.run.session import Session
from onnxfuse.run.values import Outputs
from onnxfuse.signature.outputs import OutputTraits

# Below this share of the tolerance it is not worth a session to learn whose rounding it is.
NEGLIGIBLE_SHARE = 0.25


@dataclass(frozen=True)
class _Runnable:
    """A candidate, ready to run."""

    path: Path
    interface: Interface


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
            expected = Expectation(ran, self._outputs, self._padding)
            noise = Noise(self.original, expected, self._runner, self._options.progress)
            self._judges[key] = Judge(expected, self._options, noise, own_results=not self._truth)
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
        """Stops at the first level or runtime that fails. A budget needs only the default level."""
        measurer = Measurer(judge.expected, self.original.masks, evidence.budget)
        with self.original.seeded_alike(candidate, model) as path:
            ready = _Runnable(path, read_interface(model))
            for optimized in (True,) if evidence.budget else levels:
                if not evidence.is_settled:
                    self._at_level(evidence, judge, measurer, ready, optimized)
            evidence.runtimes.append(self._runner.label)
            for runner in deployed:
                if not evidence.is_settled:
                    self._options.progress(f"Running the candidate in {runner.label}")
                    check = DeployedCheck(runner, self.original, judge, measurer, evidence)
                    check.gather(ready.path, ready.interface)

    def _at_level(
        self,
        evidence: Evidence,
        judge: Judge,
        measurer: Measurer,
        ready: _Runnable,
        optimized: bool,
    ) -> None:
        level = "at the default level" if optimized else "with optimisation off"
        self._options.progress(f"Running the candidate {level}")
        session = Session(self._runner, ready.path, optimize=optimized, interface=ready.interface)
        results = list(run_cases(session, evidence.cases))
        names = [name for name in self._outputs if name in ready.interface.outputs]
        plain = worst(evidence.findings).used if evidence.findings else None
        found: list[Finding] = []
        for case, result in zip(evidence.cases, results, strict=True):
            if isinstance(result, Failure):
                self._note_failure(evidence, judge, Breakdown(case, optimized, result))
            elif evidence.budget:
                found += (measurer.finding(case, name, result) for name in names)
            else:
                for name in names:
                    whole, *parts = self._findings(judge, case, name, result, optimized, plain)
                    if optimized or not whole.passed:
                        whole = replace(whole, agreement=measurer.agreement(case, name, result))
                    found += [whole, *parts]
            if not isinstance(result, Failure) and evidence.keeps_results:
                evidence.results[case] = result
        evidence.findings += measurer.with_shares(found)

    def _findings(
        self,
        judge: Judge,
        case: Case,
        name: str,
        result: Outputs,
        optimized: bool,
        plain: float | None,
    ) -> list[Finding]:
        """`plain` is the share of the tolerance that was used with optimisation off.

        Much more at the default level is onnxruntime's own doing, if it does the same to the
        original. The two are then compared like for like.
        """
        if plain is None or not judge.own_results:
            return judge.findings(case, name, result, optimized)
        found = judge.findings(case, name, result, optimized, strictly=True)
        if worst(found).used <= (min(max(2 * plain, NEGLIGIBLE_SHARE), 1) if plain else 0):
            return found
        original = judge.noise.optimized(case)
        baselines = (original, None) if original else (None,)
        if original:
            alike = judge.findings(case, name, result, optimized, original, strictly=True)
            found = min(alike, found, key=_rank)
        for against in baselines:
            if any(_rank(found)[:2]):
                found = min(
                    judge.findings(case, name, result, optimized, against), found, key=_rank
                )
        return found

    def _note_failure(self, evidence: Evidence, judge: Judge, broken: Breakdown) -> None:
        excusable = broken.optimized and not evidence.budget and judge.own_results
        if excusable and judge.noise.fails_optimized(broken.case, broken.failure):
            cause = broken.failure.message
            note = f"At the default level, onnxruntime fails on both models: {cause}"
            evidence.notes = list(dict.fromkeys([*evidence.notes, note]))
        else:
            evidence.breakdown = evidence.breakdown or broken


def _rank(findings: list[Finding]) -> tuple[bool, bool, bool, float]:
    failed = not all(each.passed for each in findings)
    drowned, allowed = any(f.drowned for f in findings), any(f.allowance for f in findings)
    return failed, drowned, allowed, worst(findings).used
