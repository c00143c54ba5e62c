"""What one run found on all the models of a folder."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from onnxfuse.report.optimization import SCHEMA_VERSION, Gate, Report
from onnxfuse.report.program import ProgramResult
from onnxfuse.version import __version__


@dataclass
class FolderReport:
    """A run of `optimize` on a folder. It stops at the first model that fails."""

    input: str
    output: str | None
    exit_code: int = 0
    verdict: str = ""
    written: bool = False
    models: dict[str, Report] = field(default_factory=dict)  # by their paths below the folder
    copied: list[str] = field(default_factory=list)
    gates: list[Gate] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    schema_version: int = SCHEMA_VERSION
    onnxfuse_version: str = __version__
    links: list[str] = field(default_factory=list)  # what lies outside, and was not copied
    program: ProgramResult | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
