"""`--min-cosine`: the direction of each embedding."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from onnxfuse.errors import plural
from onnxfuse.metrics.error import Variation
from onnxfuse.metrics.metric import MARGIN, Metric, Reading, growth_of_worst, share_of
from onnxfuse.metrics.results import Output, Results, Table
from onnxfuse.run.values import Array


def cosine_metrics(output: Output, limit: float) -> Iterator[Metric]:
    if output.meaning.kind == "embedding":
        yield Cosine(output, limit)
        if output.examples.are_real:
            # As for the L2 error that this cosine amounts to.
            yield _Directions(output, min(2 * math.sqrt(2 * (1 - limit)), 0.5))


def _directions(results: Results, axis: int) -> Table:
    table, units = results.table(axis), []
    for each in (table.expected, table.actual):
        rows = np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0)
        length = np.linalg.norm(rows, axis=2, keepdims=True)
        units.append(np.divide(rows, length, rows, where=length > 0))
    return Table(units[0], units[1], table.real & ~np.isnan(table.expected).any(axis=2))


class Cosine(Metric):
    name = "least_cosine"

    def marks(self, results: Results) -> Array:
        table = _directions(results, self.output.meaning.axes[0])
        cosines = np.einsum("epc,epc->ep", table.expected, table.actual)
        differs = table.real & (table.expected != table.actual).any(axis=2)
        return np.stack([cosines.min(axis=1, where=differs, initial=1), table.real.any(axis=1)], 1)

    def read(self, marks: Array) -> Reading | None:
        if not (count := int(marks[:, 1].sum())):
            return None
        least = float(marks[worst := int(marks[:, 0].argmin()), 0])
        # People copy this figure into their budgets.
        shown = math.floor(round(least * 1e6, 3)) / 1e6
        wording = f"a least cosine of {shown:.6f} in {plural(count, 'example')}"
        used = share_of(1 - least, None if self.limit is None else 1 - self.limit)
        strain, angles = math.sqrt(used) / MARGIN, np.sqrt(np.maximum(1 - marks[:, 0], 0))
        fitted = strain * growth_of_worst(angles[marks[:, 1] > 0])
        return Reading(least, wording, worst, used, strain, fitted_strain=fitted)


class _Directions(Variation):
    """Where all embeddings point much the same way, their mean has a high cosine with each."""

    def _table(self, results: Results) -> Table:
        return _directions(results, self.output.meaning.axes[0])
