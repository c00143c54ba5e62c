"""What the inputs and results of convolutions look like on the searched cases."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph.facts import Array
from onnxfuse.shrink.integer.samples import is_measurable
from onnxfuse.shrink.observe import Observer

# The middle of this many maps is kept, with about this many positions.
_MAPS, _POSITIONS = 48, 196
_MOST_PATCHES = 4096


@dataclass(frozen=True)
class FeatureMap:
    low: Array  # for each channel; never above 0
    high: Array
    power: Array  # each channel's mean square
    positions: float  # in one run, over the whole batch
    crops: list[Array]

    def patches(self, kernel: tuple[int, ...], dilations: list[int]) -> Array | None:
        """Rows as a convolution multiplies them: by place in the kernel, and then by channel."""
        spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
        axes, found = tuple(range(1, len(kernel) + 1)), []
        taken: Any = (..., *(slice(0, None, step) for step in dilations))
        random = np.random.default_rng(0)
        for crop in self.crops:
            padded = np.pad(crop, [(0, 0), *((span // 2,) * 2 for span in spans)])
            windows = np.moveaxis(sliding_window_view(padded, spans, axes)[taken], 0, -1)
            places = windows.shape[: len(kernel)]
            picked = random.permutation(math.prod(places))[: _MOST_PATCHES // len(self.crops)]
            found.append(windows[np.unravel_index(picked, places)].reshape(len(picked), -1))
        return np.concatenate(found) if found else None


def watch_maps(
    wide: Workspace, ranks: Mapping[str, int], cropped: Container[str], observer: Observer
) -> dict[str, FeatureMap]:
    def summary(build: Builder, x: ir.Value) -> list[ir.Value]:
        rank = ranks[x.name or ""]
        axes = (0, *range(2, rank))
        ops = ("ReduceMin", "ReduceMax", "ReduceSumSquare")
        taps = [build.reduce(op, x, *axes, keep=False) for op in ops]
        taps.append(build.cast(build.op("Size", x), ir.DataType.FLOAT))
        return [*taps, _middle(x, rank, build)] if x.name in cropped else taps

    runs = defaultdict(list)
    crops: dict[str, list[Array]] = defaultdict(list)
    per_case = math.ceil(_MAPS / len(observer.cases))
    for _case, result in observer.summaries(wide, ranks, summary):
        for name, (low, high, squares, size, *crop) in result.items():
            if size:
                runs[name].append((low, high, squares * len(low) / size, size / len(low)))
                crops[name] += [each.copy() for some in crop for each in some[:per_case]]
    maps = {}
    for name, own in runs.items():
        low, high, power, positions = map(np.array, zip(*own, strict=True))
        ends = low.min(axis=0, initial=0), high.max(axis=0, initial=0)
        if is_measurable(*ends) and np.isfinite(power).all():
            maps[name] = FeatureMap(*ends, power.mean(axis=0), float(positions.mean()), crops[name])
    return maps


def watch_ends(
    wide: Workspace, values: Iterable[ir.Value], observer: Observer
) -> dict[ir.Value, tuple[float, float]]:
    """The least and the greatest number in each value, whatever its shape."""

    def summary(build: Builder, x: ir.Value) -> list[ir.Value]:
        return [build.op(op, x, keepdims=0) for op in ("ReduceMin", "ReduceMax")]

    by_name, seen = {value.name or "": value for value in values}, defaultdict(list)
    for _case, result in observer.summaries(wide, by_name, summary):
        for name, ends in result.items():
            seen[by_name[name]].append(ends)
    found = {
        x: (np.min(own, 0, initial=0)[0], np.max(own, 0, initial=0)[1]) for x, own in seen.items()
    }
    return {
        x: (float(low), float(high)) for x, (low, high) in found.items() if is_measurable(low, high)
    }


def _middle(x: ir.Value, rank: int, build: Builder) -> ir.Value:
    axes, side = build.const(list(range(2, rank))), round(_POSITIONS ** (1 / (rank - 2)))
    spare = build.op("Sub", build.op("Gather", build.op("Shape", x), axes), build.const(side))
    starts = build.op("Div", build.op("Max", spare, build.const(0)), build.const(2))
    return build.op("Slice", x, starts, build.op("Add", starts, build.const(side)), axes)
