"""Counts and errors taken from model files directly, so that no tool marks its own work."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

ATTENTION_OPS = ("Attention", "MultiHeadAttention", "GroupQueryAttention", "QAttention")
NORM_SUFFIXES = ("LayerNormalization", "RMSNormalization")
MEAN_OPS = ("ReduceMean", "ReduceSum", "ReduceSumSquare", "GlobalAveragePool")
# The longest way from a mean to its root: Div, Sub, Max, Reshape, Add.
STEPS_FROM_MEAN = 6


@dataclass(frozen=True)
class Census:
    """`nodes` is what the file holds; the rest is counted with functions inlined."""

    nodes: int
    ops: Counter[str]
    loose_norms: int  # spelt out in primitive ops
    bytes: int

    @property
    def attention_blocks(self) -> int:
        return self.ops["Softmax"] + sum(self.ops[op] for op in ATTENTION_OPS)

    @property
    def norms(self) -> int:
        return self.loose_norms + sum(n for op, n in self.ops.items() if op.endswith(NORM_SUFFIXES))


def census(path: Path) -> Census:
    model = onnx.load(path, load_external_data=False)
    bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions}

    def scopes(nodes: Sequence[onnx.NodeProto], inline: bool) -> Iterator[list[onnx.NodeProto]]:
        own = []
        for node in nodes:
            if inline and (body := bodies.get((node.domain, node.op_type, node.overload))):
                yield from scopes(body, inline)
            elif node.op_type != "Constant":
                own.append(node)
            for attribute in node.attribute:
                for graph in (attribute.g, *attribute.graphs):
                    yield from scopes(graph.node, inline)
        yield own

    inlined = list(scopes(model.graph.node, inline=True))
    entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
    files = {path, *(path.parent / entry.value for entry in entries if entry.key == "location")}
    return Census(
        nodes=sum(map(len, scopes(model.graph.node, inline=False))),
        ops=Counter(node.op_type for scope in inlined for node in scope),
        loose_norms=sum(map(count_loose_norms, inlined)),
        bytes=sum(file.stat().st_size for file in files),
    )


def count_loose_norms(nodes: list[onnx.NodeProto]) -> int:
    """Every spelling of a norm takes the square root of a mean, a few steps after it."""
    steps: dict[str, int] = {}
    count = 0
    for node in nodes:
        nearest = min((steps[name] for name in node.input if name in steps), default=None)
        if node.op_type in MEAN_OPS:
            steps[node.output[0]] = 1
        elif nearest is not None and node.op_type == "Sqrt":
            count += 1
        elif nearest is not None and nearest < STEPS_FROM_MEAN and node.op_type != "Shape":
            steps[node.output[0]] = nearest + 1
    return count


def open_session(
    path: Path, threads: int = 1, *, optimize: bool = True, profile: Path | None = None
) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    # An idle session's threads would otherwise spin on the cores that the next one needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def relative_error(wanted: Sequence[np.ndarray], found: Sequence[np.ndarray]) -> float:
    """The largest relative L2 error of any output; infinite if shapes or NaN positions differ."""
    if len(wanted) != len(found):
        return np.inf
    worst = 0.0
    for want, got in zip(wanted, found, strict=True):
        finite = np.isfinite(want)
        if want.shape != got.shape or not np.array_equal(finite, np.isfinite(got)):
            return np.inf
        exact = want[finite].astype(np.float64)
        distance = np.linalg.norm(got[finite] - exact)
        worst = max(worst, float(distance / (np.linalg.norm(exact) or 1)))
    return worst
