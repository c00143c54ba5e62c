"""`onnxfuse inspect`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import click

from onnxfuse.cli import flags
from onnxfuse.cli.command import ModelCommand
from onnxfuse.cli.outcome import Outcome
from onnxfuse.cli.values import is_folder
from onnxfuse.options import Progress
from onnxfuse.render.folders import inspection_documents
from onnxfuse.render.inspection import inspection_report, inspection_summary


@click.command("inspect", cls=ModelCommand)
@click.argument("model", type=flags.FILE)
@flags.target
@flags.patterns
@flags.dims
@flags.provider
@flags.reporting
def inspect_command(model: str, progress: Progress, **settings: Any) -> Outcome:
    """Describe a model, or a folder of them, and what would fuse, without running it."""
    from onnxfuse.inspection import inspect, inspect_folder

    progress("Inspecting")
    if is_folder(model):
        models = inspect_folder(model, **settings)
        fields = {"folder": model, "models": {name: asdict(each) for name, each in models.items()}}
        return Outcome(*inspection_documents(model, models), fields)
    found = inspect(model, **settings)
    return Outcome(inspection_report(found), inspection_summary(found), asdict(found))
