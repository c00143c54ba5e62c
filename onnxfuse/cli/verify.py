"""`onnxfuse verify`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import click

from onnxfuse.cli import flags
from onnxfuse.cli.command import ModelCommand
from onnxfuse.cli.outcome import Outcome
from onnxfuse.errors import ParityError, UnverifiableError
from onnxfuse.render.parity import parity_report, parity_summary

EXIT_CODES = {
    "passed": 0,
    "failed": ParityError.exit_code,
    "unchecked": UnverifiableError.exit_code,
}


@click.command("verify", cls=ModelCommand)
@click.argument("original", type=flags.FILE)
@click.argument("candidate", type=flags.FILE)
@flags.running
@flags.comparing
@flags.reporting
def verify_command(original: str, candidate: str, **fields: Any) -> Outcome:
    """Check that two models give the same results.

    They may come from any tool. On a mismatch, it names the first place where they diverge.
    """
    from onnxfuse.verify import verify

    parity = verify(original, candidate, **fields)
    exit_code = EXIT_CODES[parity.status]
    return Outcome(
        parity_report(parity, original, candidate),
        parity_summary(parity, original, candidate),
        {"original": original, "candidate": candidate, "parity": asdict(parity)},
        exit_code,
        parity.message if exit_code else None,
    )
