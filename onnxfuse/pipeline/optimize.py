"""The whole job on one model: load, rewrite, stage, verify, publish."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from onnxfuse.data.files.arrays import with_guarded_saving
from onnxfuse.errors import OnnxFuseError
from onnxfuse.files import Guard, check_destination, read_proto
from onnxfuse.options import CheckOptions, Options, StrPath
from onnxfuse.parity.entry import home_of, on_disk
from onnxfuse.pipeline.phases import Source, make_plan
from onnxfuse.pipeline.program_search import flags_for, judging, settle
from onnxfuse.pipeline.work import Work, blank_report
from onnxfuse.program.record import has_program
from onnxfuse.program.view import Subject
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
    report = blank_report(source, output, options)
    try:
        guard = Guard([source], vars(options), output)
        options = with_guarded_saving(options, guard)
        with ExitStack() as stack:
            judge, own = None, options
            if has_program(options):
                make_plan(options, home_of(source))
                if output is not None and not options.dry_run:
                    check_destination(output, guard)
                subject = Subject.of(stack.enter_context(on_disk(source)))
                judge = stack.enter_context(judging(subject, output, options, {"": options}, guard))
                own, report.notes = flags_for(judge, "", options)
            by_program = bool(judge and judge.vouches_for)
            work = Work(source, output, own, guard, report, weights_names, by_program)
            stack.enter_context(work)
            attempt = settle(judge, {"": work}, report)[""] if judge else work.attempt()
            work.finish(attempt, on_result)
            if judge and report.written:
                judge.keep()
    except OnnxFuseError as error:
        report.exit_code, report.verdict, error.report = error.exit_code, str(error), report
        raise
    report.verdict = verdict(options, report.output if report.written else None)
    return report


def verdict(options: CheckOptions, written: str | None) -> str:
    checked = "Parity passed" if options.verify else "Parity was not checked (--no-verify)"
    return f"{checked}; {f'wrote {written}' if written else 'nothing was written'}."
