"""Optimize ONNX models, and check the result before it is saved."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxfuse.errors import GateError, InputError, OnnxFuseError, ParityError, UnverifiableError
from onnxfuse.version import __version__

if TYPE_CHECKING:
    from onnxfuse.parity.entry import verify
    from onnxfuse.patterns import CustomOp, FusionPattern
    from onnxfuse.pipeline.folder import optimize_folder
    from onnxfuse.pipeline.optimize import optimize
    from onnxfuse.report.optimization import Report
    from onnxfuse.report.parity import Parity

__all__ = [
    "CustomOp",
    "FusionPattern",
    "GateError",
    "InputError",
    "OnnxFuseError",
    "Parity",
    "ParityError",
    "Report",
    "UnverifiableError",
    "__version__",
    "optimize",
    "optimize_folder",
    "verify",
]

# These are imported on first use, so that `--help` answers without onnx.
_HOMES = {
    "CustomOp": "onnxfuse.patterns",
    "FusionPattern": "onnxfuse.patterns",
    "Parity": "onnxfuse.report.parity",
    "Report": "onnxfuse.report.optimization",
    "optimize": "onnxfuse.pipeline.optimize",
    "optimize_folder": "onnxfuse.pipeline.folder",
    "verify": "onnxfuse.parity.entry",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'onnxfuse' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name]), name)
