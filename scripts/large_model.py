"""Generates a large transformer with external data, and measures the memory to optimize it.

Memory is the resident size of the command and all its children together, sampled from /proc.
"""

from __future__ import annotations

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

HEAD_SIZE = 64
VOCABULARY = 4096
SAMPLE_SECONDS = 0.02


class Transformer:
    """An encoder in primitive ops. Each weight goes to `data` as soon as it is made."""

    def __init__(self, width: int, data: BinaryIO) -> None:
        self.width = width
        self.data = data
        self.random = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[TensorProto] = []

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def constant(self, value: Any, dtype: type = np.float32) -> str:
        name = f"constant_{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.array(value, dtype), name))
        return name

    def weight(self, *shape: int, spread: float, mean: float = 0.0) -> str:
        array = (self.random.random(shape, np.float32) - 0.5) * (spread * math.sqrt(12)) + mean
        tensor = TensorProto(
            name=f"weight_{len(self.initializers)}",
            data_type=TensorProto.FLOAT,
            dims=shape,
            data_location=TensorProto.EXTERNAL,
        )
        place = {"location": Path(self.data.name).name, "offset": self.data.tell()}
        for key, value in {**place, "length": array.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        self.data.write(array.data)
        self.initializers.append(tensor)
        return tensor.name

    def linear(self, x: str, rows: int, columns: int) -> str:
        product = self.op("MatMul", x, self.weight(rows, columns, spread=0.5 / math.sqrt(rows)))
        return self.op("Add", product, self.weight(columns, spread=0.02))

    def layer_norm(self, x: str) -> str:
        centred = self.op("Sub", x, self.op("ReduceMean", x, axes=[-1]))
        variance = self.op("ReduceMean", self.op("Pow", centred, self.constant(2)), axes=[-1])
        deviation = self.op("Sqrt", self.op("Add", variance, self.constant(1e-5)))
        scale = self.weight(self.width, spread=0.02, mean=1)
        scaled = self.op("Mul", self.op("Div", centred, deviation), scale)
        return self.op("Add", scaled, self.weight(self.width, spread=0.02))

    def heads(self, x: str, perm: list[int]) -> str:
        shape = self.constant([0, 0, self.width // HEAD_SIZE, HEAD_SIZE], np.int64)
        split = self.op("Reshape", self.linear(x, self.width, self.width), shape)
        return self.op("Transpose", split, perm=perm)

    def attention(self, x: str, mask: str) -> str:
        scores = self.op("MatMul", self.heads(x, [0, 2, 1, 3]), self.heads(x, [0, 2, 3, 1]))
        scores = self.op("Add", self.op("Div", scores, self.constant(math.sqrt(HEAD_SIZE))), mask)
        mixed = self.op("MatMul", self.op("Softmax", scores, axis=-1), self.heads(x, [0, 2, 1, 3]))
        shape = self.constant([0, 0, self.width], np.int64)
        merged = self.op("Reshape", self.op("Transpose", mixed, perm=[0, 2, 1, 3]), shape)
        return self.linear(merged, self.width, self.width)

    def feed_forward(self, x: str) -> str:
        x = self.linear(x, self.width, 4 * self.width)
        erf = self.op("Erf", self.op("Div", x, self.constant(math.sqrt(2))))
        doubled = self.op("Mul", x, self.op("Add", erf, self.constant(1)))
        return self.linear(self.op("Mul", doubled, self.constant(0.5)), 4 * self.width, self.width)

    def model(self, layers: int) -> onnx.ModelProto:
        kept = self.op("Cast", "attention_mask", to=TensorProto.FLOAT)
        kept = self.op("Unsqueeze", kept, self.constant([1, 2], np.int64))
        mask = self.op("Mul", self.op("Sub", self.constant(1), kept), self.constant(-10000))
        x = self.op("Gather", self.weight(VOCABULARY, self.width, spread=1), "input_ids")
        for _ in range(layers):
            x = self.layer_norm(self.op("Add", x, self.attention(x, mask)))
            x = self.layer_norm(self.op("Add", x, self.feed_forward(x)))
        self.nodes[-1].output[0] = "hidden"
        dims: list[str | int] = ["batch", "sequence"]
        inputs = [
            helper.make_tensor_value_info(name, TensorProto.INT64, dims)
            for name in ("input_ids", "attention_mask")
        ]
        output = helper.make_tensor_value_info("hidden", TensorProto.FLOAT, [*dims, self.width])
        graph = helper.make_graph(self.nodes, "large", inputs, [output], self.initializers)
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 14)])


def generate(path: Path, gigabytes: float) -> int:
    """Writes a model of about that size, and returns its bytes."""
    width = 2048 if gigabytes >= 1 else 256
    layer_bytes = 12 * width * width * 4
    data_path = path.with_name(f"{path.name}.data")
    with data_path.open("wb") as data:
        model = Transformer(width, data).model(math.ceil(gigabytes * 1e9 / layer_bytes))
    return path.write_bytes(model.SerializeToString()) + data_path.stat().st_size


def resident_bytes(root: int, processes: dict[int, bool]) -> int:
    """The memory of process `root` and its descendants. `processes` remembers who they are."""
    pages = 0
    for pid in sorted(int(entry.name) for entry in Path("/proc").glob("[0-9]*")):
        if processes.get(pid, True):
            with suppress(OSError):
                fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
                processes[pid] = pid == root or processes.get(int(fields[1]), False)
                pages += int(fields[21]) if processes[pid] else 0
    return pages * os.sysconf("SC_PAGE_SIZE")


def peak_memory(command: list[str]) -> tuple[int, int]:
    """Runs `command`. Returns its exit code and the peak bytes of its process tree."""
    peak = 0
    processes: dict[int, bool] = {}
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            peak = max(peak, resident_bytes(process.pid, processes))
            time.sleep(SAMPLE_SECONDS)
    return process.returncode, peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=5, help="size of the model (default 5)")
    parser.add_argument("--folder", type=Path, help="where to put the temporary files")
    arguments = parser.parse_args()
    failed = False
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        source, output = Path(folder, "large.onnx"), Path(folder, "out.onnx")
        size = generate(source, arguments.gigabytes)
        lines = [f"model: {size / 1e9:.2f} GB"]
        for label, flags in ("--no-verify", ["--no-verify"]), ("with parity", []):
            started = time.monotonic()
            command = [sys.executable, "-m", "onnxfuse", "optimize", str(source), str(output)]
            code, peak = peak_memory([*command, *flags])
            failed |= code != 0
            lines.append(
                f"{label}: peak {peak / 1e9:.2f} GB, {peak / size:.2f} times the model, "
                f"{time.monotonic() - started:.0f} s, exit code {code}"
            )
    print("\n".join(lines))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
