"""`onnxfuse bench`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from onnxfuse.cli import flags, values
from onnxfuse.cli.command import ModelCommand
from onnxfuse.cli.flags import flag
from onnxfuse.cli.outcome import Outcome
from onnxfuse.options import RunOptions
from onnxfuse.render.timing import timing_report, timing_summary

TIMING = "Timing"


@click.command("bench", cls=ModelCommand)
@click.argument("models", metavar="MODEL...", type=flags.FILE, nargs=-1, required=True)
@flag(TIMING, "--threads N", "By default the runtime chooses.", type=click.IntRange(min=1))
@flag(
    TIMING,
    "--seconds S",
    "Time to spend on each input; 3 by default.",
    values.positive,
    default="3",
)
@flag(TIMING, "--profile", "Show the time by op too.")
@flags.running
@flags.program
@flags.reporting
def bench_command(
    models: tuple[str, ...], threads: int | None, seconds: float, profile: bool, **fields: Any
) -> Outcome:
    """Time models side by side, in onnxruntime or in the runtime of --runtime-python.

    Runs are interleaved, in default sessions. Speedups are over the first model.
    """
    from onnxfuse.pipeline.bench import bench

    paths = [Path(model) for model in models]
    found = bench(paths, RunOptions(**fields), threads=threads, profile=profile, seconds=seconds)
    return Outcome(timing_report(found), timing_summary(found), found.to_dict())
