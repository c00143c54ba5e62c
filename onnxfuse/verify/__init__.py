"""Runs models in onnxruntime and compares their results. See docs/parity.md."""

from onnxfuse.verify.benchmark import bench
from onnxfuse.verify.comparison import Difference, compare
from onnxfuse.verify.entry import home_of, verify
from onnxfuse.verify.environments import deployments, require_provider
from onnxfuse.verify.expectation import Padding
from onnxfuse.verify.failure import Failure
from onnxfuse.verify.folder_flags import flags_by_model
from onnxfuse.verify.generation import has_cache
from onnxfuse.verify.inputs.case import Case
from onnxfuse.verify.interface import Interface, Port, list_names, matching, read_interface
from onnxfuse.verify.last_token import at_last_token, require_scores, scores_by_position
from onnxfuse.verify.providers import installed_version, known_provider
from onnxfuse.verify.reference import Reference
from onnxfuse.verify.runner import Runner
from onnxfuse.verify.surgery import confirm_surgery, first_failures
from onnxfuse.verify.tolerance import Budget

__all__ = [
    "Budget",
    "Case",
    "Difference",
    "Failure",
    "Interface",
    "Padding",
    "Port",
    "Reference",
    "Runner",
    "at_last_token",
    "bench",
    "compare",
    "confirm_surgery",
    "deployments",
    "first_failures",
    "flags_by_model",
    "has_cache",
    "home_of",
    "installed_version",
    "known_provider",
    "list_names",
    "matching",
    "read_interface",
    "require_provider",
    "require_scores",
    "scores_by_position",
    "verify",
]
