"""Measure how the optimizer's time and memory grow with the number of nodes.

python scripts/scale.py
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

BLOCK_NODES = 10


def block(x: str, tag: int) -> list[onnx.NodeProto]:
    """Ten nodes with something for every phase: a dense layer, a GELU and a Reshape to fold."""
    steps = [
        ("MatMul", [x, "w"]),
        ("Add", ["0", f"bias{tag}"]),
        ("Div", ["1", "root2"]),
        ("Erf", ["2"]),
        ("Add", ["3", "one"]),
        ("Mul", ["1", "4"]),
        ("Mul", ["5", "half"]),
        ("Shape", ["6"]),
        ("Reshape", ["6", "7"]),
        ("Identity", ["8"]),
    ]
    return [
        helper.make_node(
            op, [f"{tag}.{name}" if name.isdigit() else name for name in inputs], [f"{tag}.{index}"]
        )
        for index, (op, inputs) in enumerate(steps)
    ]


def make_model(nodes: int, *, deep: bool) -> onnx.ModelProto:
    count, rng = nodes // BLOCK_NODES, np.random.default_rng(0)
    ends = [f"{tag}.{BLOCK_NODES - 1}" for tag in range(count)]
    sources = ["x", *ends] if deep else ["x"] * count
    body = [node for tag in range(count) for node in block(sources[tag], tag)]
    weights = {"root2": np.sqrt(2), "one": 1, "half": 0.5}
    for tag, node in enumerate(body[::BLOCK_NODES]):
        node.input[1] = f"w{tag}"
        weights |= {f"w{tag}": rng.normal(size=(4, 4)), f"bias{tag}": rng.normal(size=4)}
    # A wide graph has both of what is costly to edit: many outputs, and a node with many inputs.
    body.append(helper.make_node("Sum", ends[-1:] if deep else ends, ["total"]))
    outputs = ["total"] if deep else ["total", *ends[::2]]
    graph = helper.make_graph(
        body,
        "scale",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", 4])],
        [
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", 4])
            for name in outputs
        ],
        [
            numpy_helper.from_array(np.asarray(array, np.float32), name)
            for name, array in weights.items()
        ],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def make_heads(count: int) -> onnx.ModelProto:
    """Each head is a product on one shared value, of which one row is read."""
    rng = np.random.default_rng(0)
    body = [helper.make_node("Tanh", ["x"], ["shared"])]
    weights = {"first": np.array(0)}
    for tag in range(count):
        weights[f"w{tag}"] = rng.normal(size=(4, 4)).astype(np.float32)
        body.append(helper.make_node("MatMul", ["shared", f"w{tag}"], [f"all{tag}"]))
        body.append(helper.make_node("Gather", [f"all{tag}", "first"], [f"y{tag}"], axis=1))
    ports = {"x": ["batch", "length", 4]} | {f"y{tag}": ["batch", 4] for tag in range(count)}
    x, *outputs = (
        helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s) for n, s in ports.items()
    )
    stored = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(body, "heads", [x], outputs, stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


GRAPHS = {
    "deep, 5,000 nodes": lambda factor: make_model(5_000 * factor, deep=True),
    "wide, 5,000 nodes": lambda factor: make_model(5_000 * factor, deep=False),
    "500 heads that each read one row": lambda factor: make_heads(500 * factor),
}


def measure(path: Path) -> tuple[float, float]:
    """CPU seconds and peak megabytes of one run."""
    command = [
        sys.executable,
        "-m",
        "onnxfuse",
        "optimize",
        str(path),
        str(path),
        "--no-verify",
        "--quiet",
    ]
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    if status:
        sys.exit(f"optimize failed on {path.name}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    print(
        "| Graph | As it is | Ten times as large | Time ratio | Memory ratio |\n" + "|---" * 5 + "|"
    )
    figures: dict[str, list[tuple[float, float]]] = {name: [] for name in GRAPHS}
    with tempfile.TemporaryDirectory() as folder:
        # Small first: a child's peak memory starts from that of this process.
        for factor in (1, 10):
            for name, runs in figures.items():
                onnx.save(GRAPHS[name](factor), path := Path(folder, "model.onnx"))
                runs.append(measure(path))
    for name, runs in figures.items():
        cells = [f"{seconds:.1f} s, {megabytes:.0f} MB" for seconds, megabytes in runs]
        ratios = [f"{large / small:.1f}" for small, large in zip(*runs, strict=True)]
        print("|", " | ".join([name, *cells, *ratios]), "|")


if __name__ == "__main__":
    main()
