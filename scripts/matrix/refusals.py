"""Each refusal that is due although the input runs. Any other one is a fault."""

from typing import Any

from onnxfuse.runtimes.releases import parse_release
from scripts.matrix.environments import Environment
from scripts.matrix.subjects import Subject

# These hold a contrib op that has no standard form.
_ONLY_CONTRIB = ("beam_search_names", "quantized_table_norm")


def due_refusal(subject: Subject, there: Environment, options: dict[str, Any]) -> str | None:
    """A part of the message, if this request must be refused."""
    is_standard = options.get("target") == "onnx"
    if precision := subject.flags.get("precision"):
        return _of_precision(precision, there, is_standard)
    if is_standard and subject.name in _ONLY_CONTRIB:
        return "knows no standard form of it"
    is_held_back = there.runtime == "onnxruntime-web" or there.provider == "openvino"
    if is_standard and is_held_back and subject.name == "contrib_qdq_to_onnx":
        return "its standard form needs opset 21"
    # These load an opset that they do not claim, and ignore what is new in it.
    if subject.name == "attn_window_last_row" and there.runtime in ("nxrt", "opencv", "openvino"):
        return "which is below the model's own opset"
    return None


def _of_precision(precision: str, there: Environment, is_standard: bool) -> str | None:
    if there.runtime == "opencv":
        return "which OpenCV"
    if precision in ("int8-dynamic", "int4"):
        if there.provider == "openvino":
            return "is for the CPU provider"
        if there.runtime == "nxrt":
            return "needs MatMulInteger"
    if precision == "int4":
        if there.runtime == "openvino":
            return "needs MatMulNBits"
        if is_standard:
            return "MatMulNBits is not a standard op"
        if there.runtime == "onnxruntime" and parse_release(there.version) < (1, 17):
            return "does not run MatMulNBits with accuracy_level"
    return None
