"""What a candidate has to give: the original's outputs, and the part of them that counts."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from onnxfuse.verify.comparison import Array, Difference, compare, incomparable
from onnxfuse.verify.inputs.case import Case
from onnxfuse.verify.runner import Outputs
from onnxfuse.verify.tolerance import scale_of


@dataclass(frozen=True)
class Padding:
    """The candidate gives zeros at the padded positions of `outputs`.

    Their two leading axes are those of the input `mask`.
    """

    mask: str
    real_is_nonzero: bool
    outputs: Sequence[str]


class Expectation:
    def __init__(
        self, results: Mapping[Case, Outputs], names: Sequence[str], padding: Padding | None
    ) -> None:
        self.cases, self.names = list(results), list(names)
        self._results, self._padding = results, padding

    def value(self, case: Case, name: str) -> Any:
        return self.view(case, name, self._results[case])

    def whole(self, case: Case, name: str) -> Any:
        return self._results[case][name]

    def with_result(self, case: Case, outputs: Outputs) -> Expectation:
        return Expectation({**self._results, case: outputs}, self.names, self._padding)

    def shape(self, case: Case, name: str) -> tuple[int, ...] | None:
        value = self.whole(case, name)
        return value.shape if isinstance(value, np.ndarray) else None

    def view(self, case: Case, name: str, outputs: Outputs) -> Any:
        """The part of an output that is compared."""
        real = self._real_positions(case, name, outputs[name])
        return outputs[name] if real is None else outputs[name][real]

    def difference(
        self, case: Case, name: str, outputs: Outputs, *, rtol: float, atol: float
    ) -> Difference:
        real = self._real_positions(case, name, outputs[name])
        if real is None:
            return compare(self._results[case][name], outputs[name], rtol=rtol, atol=atol)
        if np.any(outputs[name][~real] != 0):
            return incomparable("is not zero at padded positions")
        return compare(self.value(case, name), outputs[name][real], rtol=rtol, atol=atol)

    def scale(self, case: Case, name: str) -> float:
        return self._scales[name][case]

    @cached_property
    def _scales(self) -> dict[str, dict[Case, float]]:
        scales = {}
        for name in self.names:
            own = {case: scale_of(self.value(case, name)) for case in self.cases}
            # A lone score can land near zero by chance, while its rounding error does not.
            usual = statistics.median_high(own.values())
            scales[name] = {case: max(scale, usual) for case, scale in own.items()}
        return scales

    def _real_positions(self, case: Case, name: str, value: Any) -> Array | None:
        if self._padding is None or name not in self._padding.outputs:
            return None
        mask = np.asarray(case.feed[self._padding.mask])
        if np.shape(value)[: mask.ndim] != mask.shape:
            return None
        return np.asarray((mask != 0) == self._padding.real_is_nonzero)
