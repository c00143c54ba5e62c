"""The whole job: load, rewrite, stage, verify, publish."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from onnxfuse.data.files.arrays import with_guarded_saving
from onnxfuse.errors import InputError, OnnxFuseError
from onnxfuse.files import (
    Guard,
    check_destination,
    load_model,
    model_stats,
    read_proto,
    runnable,
    source_files,
)
from onnxfuse.options import TARGETS, CheckOptions, Options, StrPath
from onnxfuse.parity.entry import home_of
from onnxfuse.parity.last_token import at_last_token
from onnxfuse.parity.reference import Reference
from onnxfuse.pipeline.candidate import Candidate, make_candidate
from onnxfuse.pipeline.gates import evaluate_gates, require_passed
from onnxfuse.pipeline.job import Job, require_expected
from onnxfuse.pipeline.phases import Source, make_plan
from onnxfuse.pipeline.surgery import operated
from onnxfuse.pipeline.tuning import tune
from onnxfuse.report.optimization import Report


class Result(NamedTuple):
    model: onnx.ModelProto
    report: Report


def optimize(model: Source, output: StrPath | None = None, **options: Any) -> Result:
    """Optimize a model or the file at a path, and check the result. The argument stays as it is.

    With `output` the result is saved too. The keywords are the fields of `Options`. Raises an
    OnnxFuseError, whose `report` tells what was found, if the result cannot be trusted.
    """
    protos: list[onnx.ModelProto] = []
    report = optimize_file(
        model, output, Options(**options), on_result=lambda path: protos.append(read_proto(path))
    )
    return Result(protos[0], report)


def optimize_file(
    source: Source,
    output: StrPath | None,
    options: Options,
    weights_names: Sequence[Path] = (),
    on_result: Callable[[Path], None] = lambda _path: None,
) -> Report:
    """`on_result` is given the checked file, just before it is published."""
    label = "<model>" if isinstance(source, onnx.ModelProto) else os.fspath(source)
    path = None if output is None else os.fspath(output)
    report = Report(label, path, options.target or TARGETS[0], options.provider)
    try:
        guard = Guard([source], vars(options), output)
        options = with_guarded_saving(options, guard)
        destination = None if options.dry_run else output
        with ExitStack() as staging:
            # Windows renames no file that a runtime has open, so those are ended first.
            with ExitStack() as stack:
                job, candidate, original = _prepared(
                    source, destination, options, weights_names, guard, report, stack
                )
                staged = staging.enter_context(job.first_sound_result(candidate, report))
                gated, home = candidate.plan.options, candidate.plan.home
                report.gates = list(evaluate_gates(report, gated, original, staged.path, home))
                require_passed(report.gates)
            on_result(staged.path)
            if destination is not None:
                staged.publish(guard)
                report.written = True
                report.notes += [
                    f"{path} is no longer used by the model." for path in staged.left_behind
                ]
    except OnnxFuseError as error:
        report.exit_code, report.verdict, error.report = error.exit_code, str(error), report
        raise
    report.verdict = verdict(options, report.output if report.written else None)
    return report


def verdict(options: CheckOptions, written: str | None) -> str:
    checked = "Parity passed" if options.verify else "Parity was not checked (--no-verify)"
    return f"{checked}; {f'wrote {written}' if written else 'nothing was written'}."


def _prepared(
    source: Source,
    output: StrPath | None,
    options: Options,
    weights_names: Sequence[Path],
    guard: Guard,
    report: Report,
    stack: ExitStack,
) -> tuple[Job, Candidate, Path]:
    """The job, its first candidate, and the original as a runtime takes it."""
    plan = make_plan(options, home_of(source))
    if options.expect and not options.verify:
        raise InputError("--expect asks for a check, which --no-verify switches off")
    options.progress("Loading")
    loaded = load_model(source)
    destination = None if output is None else Path(output)
    if output is not None:
        check_destination(output, guard)
    report.before = model_stats(loaded.model, loaded.size)
    sources = source_files(loaded.model)
    edited = stack.enter_context(operated(source, loaded.model, plan))
    source, plan, options = edited.source, edited.plan, edited.plan.options
    report.notes += edited.notes
    if edited.expected:
        require_expected(edited.expected, "the input", report)
    candidate = make_candidate(source, plan, edited.model)

    # Zeroing outputs rests on what the original confirms, so it runs under --no-verify too.
    referenced = options.verify or candidate.padding is not None
    runs = referenced or options.min_speedup is not None
    original = stack.enter_context(runnable(source)) if runs else Path()
    reference = None
    if referenced:
        axes = plan.position_axes
        wanted = stack.enter_context(at_last_token(original, axes)) if axes else original
        reference = Reference(
            wanted, options, edits=options, padding=candidate.padding, home=plan.home
        )
        stack.enter_context(reference)
        reference = reference if options.verify else None
    if reference and options.expect:
        options.progress("Comparing the input with --expect")
        require_expected(reference.check_expected(), "the input", report)
    if options.tune:
        candidate, report.tuning = tune(source, candidate, reference)
    external = options.external_data or loaded.external
    job = Job(source, destination, external, reference, weights_names, sources)
    return job, candidate, original
