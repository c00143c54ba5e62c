"""The whole job: load, rewrite, stage, verify, publish."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from onnxfuse import shrink
from onnxfuse.errors import GateError, OnnxFuseError, ParityError, UnverifiableError
from onnxfuse.files import (
    Staged,
    check_destination,
    load_model,
    model_stats,
    read_proto,
    runnable,
    stage_model,
)
from onnxfuse.options import TARGETS, Options, StrPath
from onnxfuse.pipeline.blame import first_wrong_rewrite
from onnxfuse.pipeline.candidate import Candidate, Source, make_candidate
from onnxfuse.pipeline.gates import evaluate_gates
from onnxfuse.pipeline.phases import Plan, make_plan
from onnxfuse.pipeline.portability import needs_of, require_met
from onnxfuse.pipeline.rewrite_checks import check_regions
from onnxfuse.pipeline.tuning import tune
from onnxfuse.report.optimization import Report, RewriteFault
from onnxfuse.runtimes.limits import runs_on
from onnxfuse.verify import Reference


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
        model, output, Options(**options), lambda path: protos.append(read_proto(path))
    )
    return Result(protos[0], report)


def optimize_file(
    source: Source,
    output: StrPath | None,
    options: Options,
    on_result: Callable[[Path], None] = lambda _path: None,
) -> Report:
    """`on_result` is given the checked file, just before it is published."""
    label = "<model>" if isinstance(source, onnx.ModelProto) else os.fspath(source)
    path = None if output is None else os.fspath(output)
    report = Report(label, path, options.target or TARGETS[0], options.provider)
    try:
        with ExitStack() as stack:
            staged = _checked_result(source, output, options, report, stack)
            on_result(staged.path)
            if output is not None and not options.dry_run:
                staged.publish()
                report.written = True
                report.notes += [
                    f"{path} is no longer used by the model." for path in staged.left_behind
                ]
    except OnnxFuseError as error:
        report.exit_code, report.verdict, error.report = error.exit_code, str(error), report
        raise
    checked = "Parity passed" if options.verify else "Parity was not checked (--no-verify)"
    report.verdict = (
        f"{checked}; {f'wrote {report.output}' if report.written else 'nothing was written'}."
    )
    return report


def _checked_result(
    source: Source, output: StrPath | None, options: Options, report: Report, stack: ExitStack
) -> Staged:
    plan = make_plan(options)
    options.progress("Loading")
    loaded = load_model(source)
    destination = None if output is None or options.dry_run else Path(output)
    if destination is not None:
        check_destination(destination, loaded)
    report.before = model_stats(loaded.model, loaded.size)
    candidate = make_candidate(source, plan, loaded.model)

    runs = options.verify or options.min_speedup is not None
    original = stack.enter_context(runnable(source)) if runs else Path()
    reference = None
    if options.verify:
        changes = {
            "outputs": options.outputs,
            "fixed_dims": options.fix_dims,
            "padding": candidate.padding,
        }
        reference = stack.enter_context(Reference(original, options, **changes))  # type: ignore[arg-type]
    if options.tune:
        candidate, report.tuning = tune(source, candidate, reference)
    candidate.describe(report)
    if reference is not None:
        _check_rewrites(candidate, reference, report)

    model, target, narrowed = candidate.model, candidate.workspace.target, None
    if options.precision is not None:
        weights = sum(model_stats(model, 0).weight_bytes.values())
        narrowed = shrink.narrow(model, options, reference, target)
        model, report.shrink = narrowed.model, narrowed.record
        report.notes += narrowed.notes
        report.saved_bytes[options.precision] = weights - sum(
            model_stats(model, 0).weight_bytes.values()
        )

    needs = needs_of(model, target.deployed)
    require_met(needs, target.binding)
    report.runs_on = runs_on(needs)
    if options.target not in (None, target.name):
        report.notes.append(
            f"The runtimes have no use for --target {options.target}, so it is {target.name}."
        )
    if target.checker and not any(each.precedes(target.checker) for each in target.deployed):
        report.notes.append(
            f"The installed {target.checker} checks the output, so no newer kernel was added."
        )
    if not plan.deployment.named and target.standard_only:
        report.suggestions += _lost_runtimes(source, model, plan)

    options.progress("Saving")
    external = options.external_data or loaded.external
    staged = stack.enter_context(stage_model(model, destination, external_data=external))
    report.after = model_stats(model, staged.size)
    if reference is not None:
        report.parity = (narrowed or reference).check(staged.path)
        report.shrink = narrowed.record if narrowed else None
        if report.parity.status == "unchecked":
            raise UnverifiableError(f"Parity could not be checked: {report.parity.message}")
        if report.parity.status == "failed":
            fault = None if narrowed else _bisect(source, candidate, reference, report)
            raise ParityError(f"Parity failed: {report.parity.message}{_advice(fault)}")
        report.runs_on = runs_on(needs, report.parity.runtimes)

    report.gates = list(evaluate_gates(report, options, original, staged.path))
    if missed := [gate for gate in report.gates if not gate.passed]:
        raise GateError(
            "; ".join(f"{each.name} wants {each.wanted}, found {each.found}" for each in missed)
        )
    return staged


def _lost_runtimes(source: Source, model: ir.Model, plan: Plan) -> Iterator[str]:
    """Standard ops are no promise that a runtime which read the input reads the output."""
    profiles = plan.deployment.every_runtime()
    before, after = (needs_of(each, profiles) for each in (load_model(source).model, model))
    lost = [each for each in profiles if before[each].since <= each.release < after[each].since]
    if lost:
        yield (
            f"Unlike the input, it does not run on {', '.join(map(str, lost))}, for "
            f"{after[lost[0]].what}. --runtime NAME keeps to what that runtime has."
        )


def _check_rewrites(candidate: Candidate, reference: Reference, report: Report) -> None:
    candidate.plan.options.progress("Checking each rewrite")
    report.rewrite_checks = check_regions(candidate.recorder, candidate.workspace, reference.runner)
    if faults := report.rewrite_checks.faults:
        raise ParityError(f"Parity failed: a rewrite does not keep its results{_advice(faults[0])}")


def _bisect(
    source: Source, candidate: Candidate, reference: Reference, report: Report
) -> RewriteFault | None:
    def fails_with(count: int) -> bool:
        candidate.plan.options.progress(f"Looking for the wrong rewrite, with the first {count}")
        partial = make_candidate(source, replace(candidate.plan, budget=count))
        # Without the rewrite that zeroes padded positions, they would count as a mismatch.
        if partial.padding != candidate.padding:
            return False
        with stage_model(partial.model, None) as staged:
            return reference.check(staged.path, locate=False).status == "failed"

    fault = first_wrong_rewrite(candidate.workspace.journal.optional, fails_with)
    if fault is not None and report.rewrite_checks is not None:
        report.rewrite_checks.faults.append(fault)
    return fault


def _advice(fault: RewriteFault | None) -> str:
    if fault is None:
        return ""
    place = f"Rule {fault.rule} at node '{fault.node}'"
    return f". {place}: {fault.detail}; --disable {fault.rule} avoids it"
