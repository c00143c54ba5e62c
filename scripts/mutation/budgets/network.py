"""A small network that is fitted in a moment: random features, then least squares."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
from onnx import numpy_helper

Feed = dict[str, np.ndarray]
Outputs = list[list[np.ndarray]]  # for each feed
WIDTH = 192


@dataclass(frozen=True)
class Network:
    """Each part is ONNX text. The values flow: inputs, features, hidden, passed, raw, head."""

    signature: str
    front: str  # from the inputs to `features`
    tail: str  # from `head` to the outputs
    weights: dict[str, np.ndarray]
    after_hidden: str = ""  # from `hidden` to `passed`, where damage needs nodes
    after_raw: str = ""  # from `raw` to `head`, likewise

    def with_weights(self, **weights: np.ndarray | float) -> Network:
        return replace(self, weights=self.weights | weights)

    def model(self) -> onnx.ModelProto:
        passed = "passed" if self.after_hidden else "hidden"
        raw = "raw" if self.after_raw else "head"
        lines = [
            self.front,
            "mixed = MatMul(features, inner)  moved = Add(mixed, inner_bias)  hidden = Relu(moved)",
            self.after_hidden,
            f"summed = MatMul({passed}, outer)  {raw} = Add(summed, bias)",
            self.after_raw,
            self.tail,
        ]
        return self._parsed(self.signature, "\n".join(lines))

    def run(self, feeds: list[Feed]) -> Outputs:
        return _outputs(self.model(), feeds)

    def features(self, feeds: list[Feed]) -> np.ndarray:
        inputs = self.signature.partition("=>")[0]
        front = self._parsed(f"{inputs} => (float[] features)", self.front)
        found = np.concatenate([outputs[0] for outputs in _outputs(front, feeds)])
        return found.reshape(-1, found.shape[-1])

    def _parsed(self, signature: str, nodes: str) -> onnx.ModelProto:
        header = '<ir_version: 8, opset_import: ["" : 17]>'
        model = onnx.parser.parse_model(f"{header} network {signature} {{ {nodes} }}")
        read = {name for node in model.graph.node for name in node.input}
        for name in sorted(read & self.weights.keys()):
            array = np.asarray(self.weights[name])
            array = array.astype(np.float32) if array.dtype.kind == "f" else array
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        return model


@dataclass(frozen=True)
class Fitted:
    """A network, and the values that it computed on its training set, one position a row."""

    network: Network
    hidden: np.ndarray
    raw: np.ndarray


def fit(
    network: Network, feeds: list[Feed], targets: np.ndarray, rng: np.random.Generator
) -> Fitted:
    """Make `raw` near the targets. A target of NaN is left out, as a box is where no object is."""
    features = network.features(feeds)
    targets = targets.reshape(len(features), -1)
    inner = rng.normal(size=(features.shape[1], WIDTH)) / np.sqrt(features.var(0).sum())
    inner_bias = rng.normal(size=WIDTH) - features.mean(0) @ inner
    hidden = np.maximum(features @ inner + inner_bias, 0)
    solved = np.empty((WIDTH + 1, targets.shape[1]))
    known = ~np.isnan(targets)
    for rows in {column.tobytes(): column for column in known.T}.values():
        columns = (rows == known.T).all(1)
        given = np.column_stack([hidden[rows], np.ones(rows.sum())])
        ridge = np.diag([1e-3 * len(given)] * WIDTH + [0])
        wanted = given.T @ targets[rows][:, columns]
        solved[:, columns] = np.linalg.solve(given.T @ given + ridge, wanted)
    outer, bias = solved[:-1], solved[-1]
    network = network.with_weights(inner=inner, inner_bias=inner_bias, outer=outer, bias=bias)
    return Fitted(network, hidden, hidden @ outer + bias)


def _outputs(model: onnx.ModelProto, feeds: list[Feed]) -> Outputs:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return [session.run(None, feed) for feed in feeds]
