"""What the inputs of products look like on the searched cases."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph.facts import Array
from onnxfuse.shrink.observe import Observer

MOST_ROWS, _FEWEST_ROWS = 2048, 128
_MOST_BYTES = 600 << 20
# Sums of squares of larger numbers overflow float32.
_LARGEST = 1e15


@dataclass(frozen=True)
class Sample:
    rows: Array  # some of the rows
    low: Array  # for each channel, over all rows; never above 0
    high: Array
    rows_per_run: float

    @classmethod
    def joined(cls, parts: Sequence[Sample]) -> Sample:
        return cls(
            np.concatenate([each.rows for each in parts]),
            np.min([each.low for each in parts], axis=0),
            np.max([each.high for each in parts], axis=0),
            float(np.mean([each.rows_per_run for each in parts])),
        )

    @property
    def is_usable(self) -> bool:
        return is_measurable(self.low, self.high) and bool(0 < np.abs(self.rows).sum() < np.inf)

    def over(self, factors: Array | None) -> Sample:
        if factors is None:
            return self
        return Sample(
            self.rows / factors, self.low / factors, self.high / factors, self.rows_per_run
        )

    def with_rows(self, rows: Array) -> Sample:
        return replace(self, rows=rows)

    def level_rows(self) -> Array:
        """A few tokens can be a thousand times the rest, and matter no more than they do."""
        sizes = np.linalg.norm(self.rows, axis=1, keepdims=True)
        usual = np.median(sizes[sizes > 0])
        return np.asarray(self.rows * (usual / np.maximum(sizes, usual)), np.float32)


def is_measurable(low: Array, high: Array) -> bool:
    return bool(0 < np.max(high - low) < _LARGEST)


def sample_inputs(
    wide: Workspace, widths: Mapping[str, int], observer: Observer
) -> dict[str, Sample]:
    """A value that no case reaches, or that lies in a loop, gets no sample."""
    affordable = max(_MOST_BYTES // (4 * sum(widths.values()) or 1), _FEWEST_ROWS)
    per_case = math.ceil(min(MOST_ROWS, affordable) / len(observer.cases))

    def summary(build: Builder, x: ir.Value) -> list[ir.Value]:
        rows = build.op("Reshape", x, build.const([-1, widths[x.name or ""]]))
        count = build.op("Gather", build.op("Shape", rows), build.const([0]), axis=0)
        # An odd stride does not keep to the same positions of each sequence.
        half = build.op("Div", count, build.const([4 * per_case]))
        stride = build.op("Add", build.op("Add", half, half), build.const([1]))
        some = build.op("Slice", rows, build.const([0]), count, build.const([0]), stride)
        ends = (build.reduce(op, rows, 0, keep=False) for op in ("ReduceMin", "ReduceMax"))
        return [some, *ends, *(build.cast(each, ir.DataType.FLOAT) for each in (count, stride))]

    parts, random = defaultdict(list), np.random.default_rng(0)
    for case, result in observer.summaries(wide, widths, summary):
        for name, (rows, low, high, count, stride) in result.items():
            # Padded rows are many and alike, and nobody reads what comes of them.
            real = observer.real_rows(case, total := int(count[0]))[:: int(stride[0])]
            if len(usable := np.flatnonzero(real[: len(rows)])):
                kept = rows[random.permutation(usable)[:per_case]]
                parts[name].append(Sample(kept, np.minimum(low, 0), np.maximum(high, 0), total))
    samples = {name: Sample.joined(parts.pop(name)) for name in list(parts)}
    return {name: sample for name, sample in samples.items() if sample.is_usable}
