"""Asks onnxruntime which quantized layers it found no integer kernel for."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path

import onnx_ir as ir

from onnxfuse.graph.facts import tensor_of
from onnxfuse.graph.nodes import kind, operands, walk
from onnxfuse.run.failure import Failure
from onnxfuse.run.session import Session
from onnxfuse.run.values import Feed
from onnxfuse.shrink.observe import Observer


def unpacked_weights(model: ir.Model, observer: Observer) -> set[str]:
    """The int8 weights whose DequantizeLinear runs, so that their layer computes in float.

    The other forms name their kernel, and so cannot lose it.
    """
    weights = {
        node.name: operands(node)[0].name or ""
        for node in walk(model.graph)
        if kind(node) == "DequantizeLinear"
        if (tensor := tensor_of(node.inputs[0])) is not None and len(tensor.shape) > 1
    }
    if not weights:
        return set()
    with tempfile.TemporaryDirectory(prefix="onnxfuse-") as folder:
        session = Session(observer.runner, model, optimize=True, profile=Path(folder, "ops"))
        session.run(min((case.feed for case in observer.cases), key=_size))
        if isinstance(profile := session.end_profile(), Failure):
            return set()  # The final check tells why it does not run.
        events = json.loads(Path(profile).read_text("utf-8", "replace"))
    # A node with several readers is copied for each, under its name and a suffix.
    ran = {each["name"].removesuffix("_kernel_time").partition("/")[0] for each in events}
    return {weight for node, weight in weights.items() if node in ran}


def _size(feed: Feed) -> int:
    return sum(getattr(each, "size", 1) for each in feed.values())
