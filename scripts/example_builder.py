"""A small builder that spells graphs out node by node, as PyTorch's TorchScript exporter does."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

Shape = Sequence[int | str]


class Builder:
    """Values are names. A Python number or list in an operand's place becomes a Constant."""

    def __init__(self, seed: int) -> None:
        # The legacy generator is the one whose stream numpy promises never to change.
        self.random = np.random.RandomState(seed)
        self.graph = onnx.GraphProto()
        self.path = ""
        self.uses: Counter[str] = Counter()

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        outer, self.path = self.path, f"{self.path}/{name}"
        yield
        self.path = outer

    def input(self, name: str, shape: Shape, dtype: int = TensorProto.FLOAT) -> str:
        self.graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def output(self, value: str, name: str, shape: Shape) -> None:
        for node in self.graph.node:
            for names in (node.input, node.output):
                names[:] = [name if old == value else old for old in names]
        self.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))

    def initializer(self, name: str, array: np.ndarray) -> str:
        name = f"{self.path}/{name}".strip("/").replace("/", ".")
        self.graph.initializer.append(numpy_helper.from_array(array.astype(np.float32), name))
        return name

    def weight(self, name: str, *shape: int, mean: float = 0, spread: float = 0.1) -> str:
        return self.initializer(name, self.random.normal(mean, spread, shape))

    def op(self, op_type: str, *operands: Any, **attributes: Any) -> str:
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        name = f"{self.path}/{op_type}"
        self.uses[name] += 1
        if self.uses[name] > 1:
            name = f"{name}_{self.uses[name] - 1}"
        output = f"{name}_output_0"
        self.graph.node.append(helper.make_node(op_type, inputs, [output], name, **attributes))
        return output

    def constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        return self.op("Constant", value=numpy_helper.from_array(array))

    def dim(self, x: str, axis: int) -> str:
        return self.op("Gather", self.op("Shape", x), axis, axis=0)

    def shape(self, *dims: int | str) -> str:
        parts = [self.op("Unsqueeze", d, [0]) if isinstance(d, str) else [d] for d in dims]
        return self.op("Concat", *parts, axis=0)

    def linear(self, name: str, x: str, into: int, out: int, *, bias: bool = True) -> str:
        with self.scope(name):
            y = self.op("MatMul", x, self.weight("weight", into, out, spread=into**-0.5))
            return self.op("Add", self.weight("bias", out), y) if bias else y

    def gemm(self, name: str, x: str, into: int, out: int) -> str:
        with self.scope(name):
            weight = self.weight("weight", out, into, spread=into**-0.5)
            return self.op("Gemm", x, weight, self.weight("bias", out), transB=1)

    def split_heads(self, x: str, heads: int, size: int, perm: Sequence[int] = (0, 2, 1, 3)) -> str:
        split = self.op("Reshape", x, self.shape(self.dim(x, 0), self.dim(x, 1), heads, size))
        return self.op("Transpose", split, perm=perm)

    def merge_heads(self, x: str, width: int) -> str:
        x = self.op("Transpose", x, perm=[0, 2, 1, 3])
        return self.op("Reshape", x, self.shape(self.dim(x, 0), self.dim(x, 1), width))

    def model(self, name: str, opset: int) -> onnx.ModelProto:
        self.graph.name = name
        opsets = [helper.make_opsetid("", opset)]
        model = helper.make_model(self.graph, opset_imports=opsets, ir_version=7)
        model.producer_name = "onnxfuse examples"
        onnx.checker.check_model(model, full_check=True)
        return model
