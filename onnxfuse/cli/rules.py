"""`onnxfuse rules`."""

from __future__ import annotations

import click

from onnxfuse.cli.streams import print_document
from onnxfuse.render.document import Document, Section, Table


@click.command("rules")
def rules_command() -> None:
    """List the rules, by the names that --disable and --require take."""
    from onnxfuse.rules import catalog

    rows = [[rule.name, rule.phase, rule.summary] for rule in catalog()]
    print_document(Document("", [Section("", Table(["Rule", "Phase", "What it does"], rows))]))
