"""The one comparison: runs a candidate on some cases, and hands each result to a criterion."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from onnxfuse.data.case import Case
from onnxfuse.data.original import Original
from onnxfuse.graph.interface import read_interface
from onnxfuse.options import RunOptions
from onnxfuse.parity.baseline import Baseline, Padding
from onnxfuse.parity.budgeting import informative_tally
from onnxfuse.parity.criterion import Criterion, Run
from onnxfuse.parity.evidence import Breakdown, Evidence
from onnxfuse.parity.excuses import fails_alike
from onnxfuse.parity.finding import Finding
from onnxfuse.parity.noise import Noise
from onnxfuse.parity.tolerating import Tolerances
from onnxfuse.parity.variants.variant import Variant
from onnxfuse.run.failure import Failure
from onnxfuse.run.runner import Runner
from onnxfuse.run.session import Session
from onnxfuse.run.values import Outputs
from onnxfuse.signature.outputs import OutputTraits

Level = tuple[Runner, bool]  # a runtime, and whether its own optimisations are on


@dataclass
class Comparison:
    """Holds what is known of one original, for any number of candidates."""

    original: Original
    runner: Runner
    options: RunOptions
    outputs: Mapping[str, OutputTraits]
    padding: Padding | None = None
    truth: Mapping[Case, Outputs] | None = None  # takes the place of the original's own results
    cleanup: ExitStack = field(default_factory=ExitStack)  # of the variants' files
    _baselines: dict[tuple[Case, ...], Baseline] = field(default_factory=dict, init=False)
    _noises: dict[Baseline, Noise] = field(default_factory=dict, init=False)
    _variants: dict[Variant, Comparison | None] = field(default_factory=dict, init=False)

    def baseline(self, cases: Sequence[Case]) -> Baseline | Failure:
        """For those of the cases that the original accepts, or why there are none."""
        results: Mapping[Case, Outputs | Failure]
        results = self.truth or {**dict(zip(cases, self.original.results(cases), strict=True))}
        ran = {c: found for c in cases if not isinstance(found := results[c], Failure)}
        if not ran:
            return next(each for each in results.values() if isinstance(each, Failure))
        # What is measured on the usual cases serves every candidate, whatever its probes.
        key = tuple(case for case in cases if self.original.random_ops or not case.probe)
        if key not in self._baselines:
            new = Baseline(ran, self.outputs, self.padding, is_own=not self.truth)
            self._baselines[key] = new
            self._noises[new] = Noise(self.original, new, self.runner, self.options.progress)
        self._baselines[key].results.update(ran)
        return self._baselines[key]

    def gather(
        self, evidence: Evidence, candidate: Path, model: ir.Model, deployed: Sequence[Runner] = ()
    ) -> None:
        """Stops at the first level or runtime that fails."""
        plain = [(self.runner, False)] if evidence.criterion.is_exact else []
        interface = read_interface(model)
        evidence.runtimes.append(self.runner.label)
        with self.original.seeded_alike(candidate, model) as path:
            for runner, optimize in [*plain, *((each, True) for each in (self.runner, *deployed))]:
                if not evidence.is_settled:
                    self._compare(
                        evidence, Session(runner, path, optimize=optimize, interface=interface)
                    )

    def through(
        self,
        variant: Variant,
        candidate: Path,
        cases: Sequence[Case],
        criterion: Criterion,
        *,
        level: Level | None = None,
        kept_results: int = 0,
    ) -> Evidence | None:
        """What the two edited copies show. None unless both exist and run."""
        own, model = self.of(variant), self.original.load_seeded(candidate)
        if own is None or not variant.candidate(model):
            return None
        self.options.progress(variant.purpose)
        if isinstance(baseline := own.baseline(cases), Failure):
            return None
        seen = Evidence.on(baseline, cases, criterion)
        seen.kept_results, (runner, optimize) = kept_results, level or (self.runner, False)
        own._compare(seen, Session(runner, model, optimize=optimize), is_variant=True)
        return None if seen.breakdown else seen

    def of(self, variant: Variant) -> Comparison | None:
        """The comparison with the variant's copy of the original."""
        if variant not in self._variants:
            path = self.cleanup.enter_context(variant.staged_original(self.original.path))
            self._variants[variant] = self._with_copy(path, variant.outputs) if path else None
        return self._variants[variant]

    def findings(self, results: Mapping[Case, Outputs]) -> list[Finding]:
        """Holds results that were made elsewhere to the tolerances."""
        baseline = self.baseline(list(results))
        assert not isinstance(baseline, Failure)
        run = self._run(baseline, list(self.outputs), (self.runner, False))
        tally = Tolerances(self.options).tally(run)
        for case, outputs in results.items():
            tally.add(case, outputs)
        return tally.finish().findings

    def _with_copy(self, path: Path, names: Sequence[str]) -> Comparison:
        options = replace(self.options, inputs=(), ranges={}, dims={})
        copy = Original(path, options, self.runner, self.cleanup, {})
        # An edit does not change what an output holds: rows that a pattern selects are still rows.
        outputs = {name: self.outputs[name] for name in names}
        outputs |= {n: each for n, each in copy.outputs.items() if n not in self.original.outputs}
        return Comparison(copy, self.runner, options, outputs, self.padding, None, self.cleanup)

    def _run(self, baseline: Baseline, names: Sequence[str], level: Level) -> Run:
        (runner, optimized), noise = level, self._noises[baseline]
        runtime = None if runner is self.runner else runner.label
        beside = partial(noise.optimized, runner=runner) if baseline.is_own else lambda _: None
        return Run(self.original, baseline, noise, names, optimized, runtime, beside, runner)

    def _compare(self, evidence: Evidence, session: Session, *, is_variant: bool = False) -> None:
        baseline, criterion = evidence.baseline, evidence.criterion
        assert baseline and session.interface
        names = [name for name in self.outputs if name in session.interface.outputs]
        run = self._run(baseline, names, (session.runner, session.optimize))
        run = replace(run, candidate=session)
        level = "at the default level" if run.optimized else "with optimisation off"
        where = f"in {run.runtime}" if run.runtime else level
        self.options.progress(f"Running the candidate {where}")
        tallies, broken = [criterion.tally(run)], list[Breakdown]()
        if criterion.is_exact and not (run.runtime or is_variant):
            tallies.append(informative_tally(run))
        for case, result in baseline.results_of(session, evidence.cases):
            if isinstance(result, Failure):
                broken.append(Breakdown(case, run.optimized, result, run.runtime))
                continue
            for tally in tallies:
                tally.add(case, result)
            if len(evidence.results) < evidence.kept_results:
                evidence.results[case] = result
            if tallies[0].has_seen_enough:
                break
        if not run.runtime:  # The default level is the one that users run.
            evidence.figures, evidence.generated = [], None
        for tally in tallies:
            evidence.add(tally.finish(), run.runtime)
        shared = {each for each in broken if fails_alike(run, criterion, each.case, each.failure)}
        evidence.breakdown = next((each for each in broken if each not in shared), None)
        evidence.note_shared_failures([each for each in broken if each in shared], run.runtime)
