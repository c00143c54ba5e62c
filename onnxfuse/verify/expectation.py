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
    """The candidate gives zeros in `outputs` for each token at which the input `mask` is `pad`.

    The mask is [batch, ..., length], and the outputs and the inputs in `tokens` start with
    [batch, length].
    """

    mask: str
    pad: float
    real: float  # one of the values that mark a real token
    additive: bool  # all values below `pad` mark padding too
    tokens: Sequence[str]
    outputs: Sequence[str]

    def __str__(self) -> str:
        return f"{self.mask} {'<=' if self.additive else '=='} {self.pad:.0f}"

    def is_real(self, case: Case) -> Array:
        mask = np.asarray(case.feed[self.mask])
        real = mask > self.pad if self.additive else mask != self.pad
        return np.asarray(real.any(axis=tuple(range(1, mask.ndim - 1))))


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
        real = self._padding.is_real(case)
        return real if np.shape(value)[:2] == real.shape else None
