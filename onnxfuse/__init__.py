"""Optimize ONNX models, and check the result before it is saved."""

from __future__ import annotations

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from onnxfuse.errors import GateError, InputError, OnnxFuseError, ParityError, UnverifiableError
from onnxfuse.version import __version__

if TYPE_CHECKING:
    from onnxfuse.patterns import CustomOp, FusionPattern
    from onnxfuse.pipeline.folder import optimize_folder
    from onnxfuse.pipeline.optimize import optimize
    from onnxfuse.report.optimization import Report
    from onnxfuse.report.parity import Parity
    from onnxfuse.verify.entry import verify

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
    "verify": "onnxfuse.verify.entry",
}


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'onnxfuse' has no attribute '{name}'")
        return getattr(import_module(_HOMES[name]), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the subpackage `verify` must not hide the function of that name.
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
