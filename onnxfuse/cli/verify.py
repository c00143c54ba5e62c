"""`onnxfuse verify`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import click

from onnxfuse.cli import flags
from onnxfuse.cli.command import ModelCommand
from onnxfuse.cli.flags import PARITY, flag
from onnxfuse.cli.outcome import Outcome
from onnxfuse.cli.values import is_folder
from onnxfuse.errors import InputError, ParityError, UnverifiableError
from onnxfuse.options import VerifyOptions
from onnxfuse.render.parity import parity_report, parity_summary

EXIT_CODES = {
    "passed": 0,
    "failed": ParityError.exit_code,
    "unchecked": UnverifiableError.exit_code,
}


@click.command("verify", cls=ModelCommand)
@click.argument("original", type=flags.FILE)
@click.argument("candidate", type=flags.FILE, required=False)
@flags.running
@flags.program
@flags.program_budget
@flags.comparing
@flags.budget("Budget, in place of tolerances")
@flag(PARITY, "--last-token", "The candidate gives logits for the last position only.")
@flags.reporting
def verify_command(original: str, candidate: str | None, **fields: Any) -> Outcome:
    """Check that two models give the same results, or that one gives those of --expect.

    They may come from any tool, and may be two folders. On a mismatch, it names the first place
    where they diverge.
    """
    if candidate is None and not fields["expect"]:
        raise click.UsageError("Missing argument 'CANDIDATE'; only --expect does without it.")

    if candidate and (is_folder(original) or is_folder(candidate)):
        folder, other = sorted((original, candidate), key=is_folder, reverse=True)
        if not is_folder(other):
            raise InputError(
                f"{folder} is a folder, and there is no folder {other} to pair it with"
            )
        return _on_folders(original, candidate, fields)

    from onnxfuse.parity.entry import verify

    parity = verify(original, candidate, **fields)
    exit_code = EXIT_CODES[parity.status]
    compared = (original, candidate) if candidate else (", ".join(fields["expect"]), original)
    return Outcome(
        parity_report(parity, *compared),
        parity_summary(parity, *compared),
        {"original": original, "candidate": candidate, "parity": asdict(parity)},
        exit_code,
        parity.message if exit_code else None,
    )


def _on_folders(original: str, candidate: str, fields: dict[str, Any]) -> Outcome:
    from onnxfuse.parity.folders import verify_folders
    from onnxfuse.render.folders import parity_documents

    parity, found = verify_folders(original, candidate, VerifyOptions(**fields))
    models = {name: asdict(each) for name, each in found.items()}
    exit_code = EXIT_CODES[parity.status]
    return Outcome(
        *parity_documents(found, parity, original, candidate),
        {"original": original, "candidate": candidate, "parity": asdict(parity), "models": models},
        exit_code,
        parity.message if exit_code else None,
    )
