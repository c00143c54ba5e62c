"""Runs models in onnxruntime and compares their results. See docs/parity.md."""

from onnxfuse.verify.benchmark import bench
from onnxfuse.verify.comparison import Difference, compare
from onnxfuse.verify.entry import home_of, verify
from onnxfuse.verify.expectation import Padding
from onnxfuse.verify.failure import Failure
from onnxfuse.verify.inputs.case import Case
from onnxfuse.verify.providers import installed_version, resolve_provider
from onnxfuse.verify.reference import Reference
from onnxfuse.verify.runner import Runner
from onnxfuse.verify.tolerance import Budget

__all__ = [
    "Budget",
    "Case",
    "Difference",
    "Failure",
    "Padding",
    "Reference",
    "Runner",
    "bench",
    "compare",
    "home_of",
    "installed_version",
    "resolve_provider",
    "verify",
]
