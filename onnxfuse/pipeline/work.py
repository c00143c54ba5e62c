"""One model between its loading and its saving, with the results that were made of it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Self

import onnx

from onnxfuse.data.case import Case
from onnxfuse.errors import InputError, OnnxFuseError
from onnxfuse.files import Guard, check_destination, load_model, model_stats, runnable, source_files
from onnxfuse.options import TARGETS, Options, StrPath
from onnxfuse.parity.entry import home_of
from onnxfuse.parity.last_token import at_last_token
from onnxfuse.parity.reference import Reference
from onnxfuse.parity.with_program import within_rounding
from onnxfuse.pipeline.candidate import make_candidate
from onnxfuse.pipeline.gates import evaluate_gates, require_passed
from onnxfuse.pipeline.job import Attempt, Job, require_expected
from onnxfuse.pipeline.phases import Source, make_plan
from onnxfuse.pipeline.surgery import operated
from onnxfuse.pipeline.tuning import tune
from onnxfuse.report.optimization import Report
from onnxfuse.report.parity import Parity


def blank_report(source: Source, output: StrPath | None, options: Options) -> Report:
    label = "<model>" if isinstance(source, onnx.ModelProto) else os.fspath(source)
    path = None if output is None else os.fspath(output)
    return Report(label, path, options.target or TARGETS[0], options.provider)


class Work:
    """`report` always tells of the attempt in hand. `by_program` if a program vouches for it."""

    def __init__(
        self,
        source: Source,
        output: StrPath | None,
        options: Options,
        guard: Guard,
        report: Report,
        weights_names: Sequence[Path] = (),
        by_program: bool = False,
    ) -> None:
        self._source, self.options, self._guard, self.report = source, options, guard, report
        self._output = None if options.dry_run else output
        self._weights_names, self._by_program = weights_names, by_program
        # Windows renames no file that a runtime has open, so those are ended first.
        self._runtimes, self._staging = ExitStack(), ExitStack()
        self._attempts: dict[float, Attempt] = {}

    def __enter__(self) -> Self:
        with self._naming_errors(), ExitStack() as stack:
            stack.push(self)
            self._prepare()
            stack.pop_all()
        self._prepared = deepcopy(self.report)
        return self

    def __exit__(self, *_exception: object) -> None:
        with self._staging:
            self._runtimes.close()

    def attempt(self, allowance: float = 1.0) -> Attempt:
        """A checked file beside the destination, which stays until the work ends."""
        allowance = allowance if self.options.is_lossy else 1.0
        if allowance not in self._attempts:
            self.show(self._prepared)
            making = self._job.first_sound_result(self._candidate, self.report, allowance)
            with self._naming_errors():
                made = self._staging.enter_context(making)
            self._attempts[allowance] = replace(made, report=deepcopy(self.report))
            if self._job.reference:
                self._job.reference.runner.close()  # A program needs the memory.
        self.show(self._attempts[allowance].report)
        return self._attempts[allowance]

    def show(self, report: Report) -> None:
        vars(self.report).update(deepcopy(vars(report)), program=self.report.program)

    def recheck(self, attempt: Attempt, calls: Sequence[Case]) -> Parity:
        assert self._job.reference
        with self._reference(within_rounding(self._candidate.plan.options, calls)) as reference:
            return reference.check(attempt.staged.path, locate=False)

    def finish(self, attempt: Attempt, on_result: Callable[[Path], None] = lambda _: None) -> None:
        """Applies the gates, and saves. `on_result` is given the file just before that."""
        with self._naming_errors():
            self._finish(attempt, on_result)

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OnnxFuseError as error:
            error.report = self.report
            raise

    def _finish(self, attempt: Attempt, on_result: Callable[[Path], None]) -> None:
        report, staged, plan = self.report, attempt.staged, self._candidate.plan
        self.show(attempt.report)
        gates = evaluate_gates(report, plan.options, self._original, staged.path, plan.home)
        report.gates = list(gates)
        require_passed(report.gates)
        self._runtimes.close()
        on_result(staged.path)
        if self._output is not None:
            staged.publish(self._guard)
            report.written = True
            report.notes += [
                f"{path} is no longer used by the model." for path in staged.left_behind
            ]

    def _prepare(self) -> None:
        source, options, report, stack = self._source, self.options, self.report, self._runtimes
        plan = make_plan(options, home_of(source))
        if options.expect and not options.verify:
            raise InputError("--expect asks for a check, which --no-verify switches off")
        options.progress("Loading")
        loaded = load_model(source)
        if self._output is not None:
            check_destination(self._output, self._guard)
        report.before = model_stats(loaded.model, loaded.size)
        sources = source_files(loaded.model)
        edited = stack.enter_context(operated(source, loaded.model, plan))
        source, plan, options = edited.source, edited.plan, edited.plan.options
        report.notes += edited.notes
        if edited.expected:
            require_expected(edited.expected, "the input", report)
        self._candidate = make_candidate(source, plan, edited.model)

        # Zeroing outputs rests on what the original confirms, so it runs under --no-verify too.
        referenced = options.verify or self._candidate.padding is not None
        runs = referenced or options.min_speedup is not None
        # The original as a runtime takes it, and as the result is compared with it.
        self._original = self._wanted = stack.enter_context(runnable(source)) if runs else Path()
        reference = None
        if referenced:
            if axes := plan.position_axes:
                self._wanted = stack.enter_context(at_last_token(self._original, axes))
            reference = stack.enter_context(self._reference(options))
            reference = reference if options.verify else None
        if reference and options.expect:
            options.progress("Comparing the input with --expect")
            require_expected(reference.check_expected(), "the input", report)
        if options.tune:
            self._candidate, report.tuning = tune(source, self._candidate, reference)
        destination = None if self._output is None else Path(self._output)
        external = options.external_data or loaded.external
        self._job = Job(
            source, destination, external, reference, self._weights_names, sources, self._by_program
        )

    def _reference(self, options: Options) -> Reference:
        padding, home = self._candidate.padding, self._candidate.plan.home
        return Reference(self._wanted, options, edits=options, padding=padding, home=home)
