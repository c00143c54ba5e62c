"""The failures that a user can meet, each with its exit code."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from onnxfuse.report.folders import FolderReport
    from onnxfuse.report.optimization import Report


class OnnxFuseError(Exception):
    """A failure whose message names the cause. `report` holds what was found until then."""

    exit_code: ClassVar[int]
    report: Report | None = None
    folder_report: FolderReport | None = None  # from `optimize_folder`


class ParityError(OnnxFuseError):
    """The result differs from the original by more than is allowed."""

    exit_code = 1


class InputError(OnnxFuseError):
    """An option or a file cannot be used."""

    exit_code = 2


class NotApplicableError(OnnxFuseError):
    """The model has no use for a flag. In a folder, it is then optimized without that."""

    fields: ClassVar[tuple[str, ...]]


class NoScoresError(NotApplicableError, InputError):
    fields = ("last_token",)


class NothingToNarrowError(NotApplicableError, ParityError):
    fields = ("precision",)


class TooFewToPruneError(NotApplicableError, InputError):
    fields = ("prune",)


class UnverifiableError(OnnxFuseError):
    """Parity could not be checked."""

    exit_code = 3


class GateError(OnnxFuseError):
    """The result is right, but misses a requirement that the caller set."""

    exit_code = 4


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
