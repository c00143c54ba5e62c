"""Runs models in onnxruntime and compares their results. See docs/parity.md."""

from onnxfuse.verify.batches import Batch, RowsAlone
from onnxfuse.verify.benchmark import bench
from onnxfuse.verify.comparison import Difference, compare
from onnxfuse.verify.entry import home_of, verify
from onnxfuse.verify.environments import deployments, require_provider
from onnxfuse.verify.expectation import Padding
from onnxfuse.verify.experiments import Lab, given_feeds
from onnxfuse.verify.failure import Failure, explain_unrunnable
from onnxfuse.verify.folder_flags import flags_by_model
from onnxfuse.verify.generation import has_cache
from onnxfuse.verify.graphs import data_values
from onnxfuse.verify.inputs.case import Case
from onnxfuse.verify.interface import Interface, Port, list_names, matching, read_interface
from onnxfuse.verify.last_token import at_last_token, position_axes, scores_by_position
from onnxfuse.verify.providers import installed_version, known_provider
from onnxfuse.verify.reference import Reference
from onnxfuse.verify.runner import Feed, Runner
from onnxfuse.verify.surgery import confirm_surgery, held_to_expected
from onnxfuse.verify.tolerance import Budget

__all__ = [
    "Batch",
    "Budget",
    "Case",
    "Difference",
    "Failure",
    "Feed",
    "Interface",
    "Lab",
    "Padding",
    "Port",
    "Reference",
    "RowsAlone",
    "Runner",
    "at_last_token",
    "bench",
    "compare",
    "confirm_surgery",
    "data_values",
    "deployments",
    "explain_unrunnable",
    "flags_by_model",
    "given_feeds",
    "has_cache",
    "held_to_expected",
    "home_of",
    "installed_version",
    "known_provider",
    "list_names",
    "matching",
    "position_axes",
    "read_interface",
    "require_provider",
    "scores_by_position",
    "verify",
]
