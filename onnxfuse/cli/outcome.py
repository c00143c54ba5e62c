"""How a command ended, in each form that it can be told in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxfuse.cli.failures import diagnose
from onnxfuse.errors import OnnxFuseError
from onnxfuse.render.document import Document


@dataclass(frozen=True)
class Outcome:
    report: Document
    summary: Document | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)  # of the JSON report
    exit_code: int = 0
    error: str | None = None  # the line for standard error
    last_words: Sequence[str] = ()  # of the user's program, which no report may hold

    @classmethod
    def of_failure(cls, command: str, error: BaseException) -> Outcome:
        exit_code, message = diagnose(error)
        report = Document(command, (), message, "bad")
        return cls(report, exit_code=exit_code, error=message, last_words=last_words(error))


def last_words(error: BaseException | None) -> Sequence[str]:
    return getattr(error, "__notes__", ()) if isinstance(error, OnnxFuseError) else ()
