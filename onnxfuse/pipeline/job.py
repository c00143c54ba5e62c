"""Takes a candidate to a checked file, and starts again without a rewrite that fails a check."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import onnx_ir as ir

from onnxfuse import shrink
from onnxfuse.errors import InputError, ParityError, UnverifiableError
from onnxfuse.files import (
    SourceFiles,
    Staged,
    full_check,
    load_model,
    model_stats,
    relax_interface,
    stage_model,
)
from onnxfuse.parity.reference import Reference
from onnxfuse.pipeline import recovery
from onnxfuse.pipeline.candidate import Candidate, make_candidate, rewriter_for
from onnxfuse.pipeline.phases import Source
from onnxfuse.pipeline.portability import lost_runtimes, needs_of, require_met, untimed_runtimes
from onnxfuse.pipeline.rewrite_checks import check_regions
from onnxfuse.report.optimization import Report, RewriteChecks, RewriteFault
from onnxfuse.report.parity import Parity
from onnxfuse.runtimes.limits import runs_on


def require_expected(found: Parity, who: str, report: Report) -> None:
    report.expected = found
    if found.status == "unchecked":
        raise UnverifiableError(f"Parity with --expect could not be checked: {found.message}")
    if found.status == "failed":
        raise ParityError(f"Parity failed: {who} does not match --expect: {found.message}")


@dataclass(frozen=True)
class Attempt:
    staged: Staged
    report: Report
    spent: shrink.Spent


@dataclass
class Job:
    """It can make several results, each for another allowance of a program's."""

    source: Source
    destination: Path | None
    external_data: bool
    reference: Reference | None
    weights_names: Sequence[Path] = ()
    # The user's files, where `source` is an edited copy of them.
    sources: SourceFiles | None = None
    by_program: bool = False
    # The candidate whose rewrites passed their checks, and what was left out on the way to it.
    _sound: tuple[Candidate, RewriteChecks | None, list[RewriteFault]] | None = None
    _narrower: shrink.Narrower | None = None

    @contextmanager
    def first_sound_result(
        self, candidate: Candidate, report: Report, allowance: float = 1.0
    ) -> Iterator[Attempt]:
        if self._sound:
            candidate, report.rewrite_checks, report.left_out = self._sound
        blank = deepcopy(vars(report))
        for rounds_left in range(recovery.MAX_ROUNDS, -1, -1):
            with ExitStack() as stack:
                try:
                    result = self._staged(candidate, report, stack, allowance)
                except ParityError as error:
                    faults = report.rewrite_checks.faults if report.rewrite_checks else []
                    options = candidate.plan.options
                    # A miss of the user's own tolerance may be rounding, which is no fault.
                    by_user = report.parity and (options.rtol, options.atol) != (None, None)
                    plan = recovery.without(candidate, faults)
                    if plan is None or by_user or not rounds_left:
                        raise
                    padding = candidate.padding
                    try:
                        candidate = make_candidate(self.source, plan)
                    except InputError:  # The runtimes cannot do without that rewrite.
                        raise error from None
                    if candidate.padding != padding:  # Nor can --skip-padding.
                        raise
                    vars(report).update(deepcopy(blank), left_out=[*report.left_out, *faults])
                    self._sound = self._narrower = None
                else:
                    self._sound = candidate, report.rewrite_checks, report.left_out
                    yield result
                    return

    def _staged(
        self, candidate: Candidate, report: Report, stack: ExitStack, allowance: float
    ) -> Attempt:
        options, target, reference = (
            candidate.plan.options,
            candidate.workspace.target,
            self.reference,
        )
        candidate.describe(report)
        if reference is not None and not self._sound:
            options.progress("Checking each rewrite")
            checks = check_regions(candidate.recorder, candidate.workspace, reference.runner)
            report.rewrite_checks = checks
            if checks.faults:
                message = "Parity failed: a rewrite does not keep its results"
                raise recovery.blame(message, checks.faults, candidate.plan, report)

        model, narrowed = candidate.model, None
        if options.is_lossy:
            rewriter = rewriter_for(self.source, candidate) if options.prune else None
            self._narrower = self._narrower or shrink.Narrower(
                model, options, reference, target, by_program=self.by_program, rewriter=rewriter
            )
            narrowed = self._narrower.narrowed(allowance)
            wide, narrow = (
                sum(model_stats(each, 0).weight_bytes.values()) for each in (model, narrowed.model)
            )
            model, report.shrink = narrowed.model, narrowed.record
            report.notes += narrowed.notes
            report.suggestions[:0] = narrowed.suggestions
            if options.strip:
                shrink.strip(model)
            causes = filter(None, (options.precision, "pruning" * narrowed.is_fitted))
            report.saved_bytes[" and ".join(causes) or "pruning"] = wide - narrow
        needs = needs_of(model, target.deployed)
        require_met(needs, target.binding)
        report.runs_on = runs_on(needs)
        report.notes += untimed_runtimes(options, report)
        if not candidate.plan.deployment.named and target.standard_only:
            report.suggestions += lost_runtimes(self.source, model, candidate.plan.deployment)
        if complaint := self._invalid(model, report.notes):
            message = f"The result fails onnx's full check, which the input passes: {complaint}"
            self._fail(
                message, candidate, report, "the check", lambda m: bool(self._invalid(m, []))
            )

        options.progress("Saving")
        staging = stage_model(
            model,
            self.destination,
            external_data=self.external_data,
            weights_names=self.weights_names,
            sources=self.sources,
        )
        staged = stack.enter_context(staging)
        report.after = model_stats(model, staged.size)
        if reference is not None:
            report.parity = parity = (narrowed or reference).check(staged.path)
            report.shrink = narrowed.record if narrowed else None
            if parity.status == "unchecked":
                raise UnverifiableError(f"Parity could not be checked: {parity.message}")
            if parity.status == "failed":
                self._fail(
                    f"Parity failed: {parity.message}", candidate, report, "parity", self._differs
                )
            if options.expect:
                budget = narrowed.budget if narrowed else None
                require_expected(
                    reference.check_expected(staged.path, budget), "the result", report
                )
            report.runs_on = runs_on(needs, parity.runtimes)
        return Attempt(staged, report, narrowed.spent if narrowed else shrink.Spent())

    def _invalid(self, model: ir.Model, notes: list[str]) -> str | None:
        if full_check(model) is None or full_check(load_model(self.source).model) is not None:
            return None
        if names := relax_interface(model):
            notes.append(
                f"A declared size of {', '.join(names)} is now open, since onnx's checker would "
                "refuse it."
            )
        return full_check(model)

    def _differs(self, model: ir.Model) -> bool:
        assert self.reference is not None
        with stage_model(model, None) as staged:
            return self.reference.check(staged.path, locate=False).status == "failed"

    def _fail(
        self,
        message: str,
        candidate: Candidate,
        report: Report,
        check: str,
        fails: Callable[[ir.Model], bool],
    ) -> NoReturn:
        fault = None
        if not candidate.plan.options.is_lossy:
            fault = recovery.first_wrong_rewrite(self.source, candidate, fails, check)
        raise recovery.blame(message, [fault] if fault else [], candidate.plan, report)
