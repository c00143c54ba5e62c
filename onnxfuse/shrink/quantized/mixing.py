"""int8 for each token, after an orthogonal matrix has spread each channel over its neighbours.

Smoothing evens out channels that are always loud. After a gate, other channels are loud in each
token, and only mixing keeps them from setting the step of the whole row.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.graph.facts import Array
from onnxfuse.ops.products import Linear
from onnxfuse.runtimes.target import Target
from onnxfuse.shrink.quantized.columns import FLOAT, PerToken
from onnxfuse.shrink.quantized.samples import Sample

_BLOCK = 32
# It is its own inverse.
_HADAMARD = np.float32(_BLOCK**-0.5) * reduce(np.kron, [np.float32([[1, 1], [1, -1]])] * 5)


class MixedPerToken(PerToken):
    name = "int8 per token, mixed"
    savings = (0.55, 0.4)

    @classmethod
    def fits(cls, height: int, sample: Sample | None, target: Target) -> bool:
        return sample is not None and height % _BLOCK == 0

    @classmethod
    def mixed(cls, rows: Array) -> Array:
        return np.asarray((rows.reshape(-1, _BLOCK) @ _HADAMARD).reshape(rows.shape))

    def product(self, linear: Linear, build: Builder) -> ir.Value:
        return super().product(replace(linear, a=self._mix(linear.a, build)), build)

    def columns(self, ids: ir.Value, build: Builder) -> ir.Value:
        return self._mix(super().columns(ids, build), build)

    def _mix(self, x: ir.Value, build: Builder) -> ir.Value:
        shape = build.op("Shape", x)
        leading = build.op("Slice", shape, build.const([0]), build.const([-1]))
        split = build.op("Concat", leading, build.const([self.height // _BLOCK, _BLOCK]), axis=0)
        blocks = build.op("MatMul", build.op("Reshape", x, split), build.const(_HADAMARD, FLOAT))
        return build.op("Reshape", blocks, shape)
