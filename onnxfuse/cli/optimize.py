"""`onnxfuse optimize`."""

from __future__ import annotations

from typing import Any

import click

from onnxfuse.cli import flags, values
from onnxfuse.cli.command import ModelCommand
from onnxfuse.cli.flags import FILE, PARITY, REPORTING, RULES, flag
from onnxfuse.cli.outcome import Outcome, last_words
from onnxfuse.cli.values import is_folder
from onnxfuse.errors import OnnxFuseError
from onnxfuse.options import IO_TYPES, PRECISIONS, Options
from onnxfuse.render.optimization import optimization_report, optimization_summary

PORTS = "Inputs and outputs"
SIZE, GATES = "Size and precision", "Gates (exit 4, no model written)"


@click.command("optimize", cls=ModelCommand)
@click.argument("source", metavar="IN", type=FILE)
@click.argument("output", metavar="[OUT]", type=FILE, required=False)
@flags.target
@flag(
    RULES,
    "--opset N",
    "A ceiling for the opset, beside that of the runtimes. A model above it is lowered.",
    type=click.IntRange(min=1),
)
@flag(RULES, "--disable RULE ...", "Switch off a rule of `onnxfuse rules`.", values.names)
@flags.patterns
@flag(RULES, "--tune", "Time the alternative lowerings here, and keep the fastest.")
@flag(
    PORTS,
    "--outputs NAME,... ...",
    "Keep only these outputs, or end at these inner tensors; a * in a name stands for any text.",
    values.names,
)
@flag(PORTS, "--start-at NAME,... ...", "Make these inner tensors the inputs.", values.names)
@flag(
    PORTS,
    "--input-shape NAME=SHAPE ...",
    "Set an input's shape, such as images=1,3,320,320; a name makes an axis dynamic.",
    values.shapes,
    field="input_shapes",
)
@flag(PORTS, "--fix-dim NAME=N ...", "Freeze a dimension.", values.lengths, field="fix_dims")
@flag(PORTS, "--rename OLD=NEW ...", "Rename an input or output.", values.renames, field="renames")
@flag(
    PORTS,
    "--io-type NAME=TYPE ...",
    f"Give an input or output another type: {', '.join(IO_TYPES)}.",
    values.types,
    field="io_types",
)
@flag(PORTS, "--freeze-initializers", "Treat weights that are listed as inputs as constants.")
@flag(PORTS, "--skip-padding", "Do not compute padded positions; they come back as zeros.")
@flag(PORTS, "--last-token", "Give a decoder's logits for the last position only.")
@flag(SIZE, "--precision MODE", f"One of {', '.join(PRECISIONS)}.", type=click.Choice(PRECISIONS))
@flag(SIZE, "--prune", "Remove the heads and channels that your examples do not need.")
@flags.budget(SIZE)
@flag(
    SIZE,
    "--keep-float PATTERN ...",
    "Leave these nodes, ops or weights as they are; * is any text.",
)
@flag(SIZE, "--strip", "Drop doc strings, inner shapes and other debugging metadata.")
@flag(SIZE, "--external-data", "Save weights in a file beside OUT, even under 2 GB.")
@flags.running
@flags.program
@flags.program_budget
@flags.comparing
@flag(PARITY, "--no-verify", "Save without checking the result.")
@flag(GATES, "--require RULE[=N] ...", "RULE must apply, at least N times.", values.requirements)
@flag(GATES, "--max-size SIZE", "The largest size on disk, such as 50MB.", values.byte_count)
@flag(GATES, "--min-speedup X", "The least speed, as a multiple of IN's.", values.positive)
@flag(REPORTING, "--dry-run", "Do everything but save; OUT may be left out.")
@flag(REPORTING, "--explain", "Show every count, and what was not fused, with the reason.")
@flags.reporting
def optimize_command(
    source: str, output: str | None, explain: bool, no_verify: bool, **fields: Any
) -> Outcome:
    """Optimize a model or a folder of models, check the result, and only then save it.

    IN may equal OUT. On exit codes 1 to 4 no model is written, and an earlier OUT stays.
    """
    options = Options(verify=not no_verify, **fields)
    if output is None and not options.dry_run:
        raise click.UsageError("Missing argument 'OUT'; only --dry-run does without it.")

    if is_folder(source):
        return _on_folder(source, output, options, explain=explain)

    from onnxfuse.pipeline.optimize import optimize_file

    message, quoted = None, Outcome.last_words
    try:
        report = optimize_file(source, output, options)
    except OnnxFuseError as error:
        if error.report is None:
            raise
        report, message, quoted = error.report, str(error), last_words(error)
    summary = optimization_summary(report, explain=explain)
    return Outcome(
        optimization_report(report),
        summary if summary.filled_sections() or not message else None,
        report.to_dict(),
        report.exit_code,
        message,
        quoted,
    )


def _on_folder(source: str, output: str | None, options: Options, *, explain: bool) -> Outcome:
    from onnxfuse.pipeline.folder import optimize_folder
    from onnxfuse.render.folders import folder_documents

    message, quoted = None, Outcome.last_words
    try:
        report = optimize_folder(source, output, **vars(options))
    except OnnxFuseError as error:
        assert error.folder_report is not None
        report, message, quoted = error.folder_report, str(error), last_words(error)
    whole, summary = folder_documents(report, explain=explain)
    shown = summary if report.models else None
    return Outcome(whole, shown, report.to_dict(), report.exit_code, message, quoted)
