"""What a candidate has to give: the original's outputs, and the part of them that counts."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfuse.data.case import Case
from onnxfuse.data.stepping import run_cases
from onnxfuse.metrics.pairing import pair_rows
from onnxfuse.metrics.parts import WHOLE, Part, find_parts
from onnxfuse.run.failure import Failure
from onnxfuse.run.session import Session
from onnxfuse.run.values import (
    Array,
    Difference,
    Outputs,
    compare,
    flatten,
    is_float,
    layout_problem,
    scale_of,
    spread_of,
)
from onnxfuse.signature.masks import Mask
from onnxfuse.signature.outputs import OutputTraits

PROBE_FLOOR = 0.01  # of the usual scale: small values are what such an input is there to test
FEW_ELEMENTS = 64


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

    @property
    def as_mask(self) -> Mask:
        return Mask(self.mask, self.pad, self.additive, dict.fromkeys(self.outputs, 1))


@dataclass(frozen=True)
class SideBySide:
    expected: Any
    actual: Any
    other_count: str | None  # how the numbers of detections differ, if they do

    def difference(self, part: Part = WHOLE, *, rtol: float = 0, atol: float = 0) -> Difference:
        return compare(part.of(self.expected), part.of(self.actual), rtol=rtol, atol=atol)


class Baseline:
    """Scales and parts come from the first cases, so probes that are added later leave them be."""

    def __init__(
        self,
        results: Mapping[Case, Outputs],
        outputs: Mapping[str, OutputTraits],
        padding: Padding | None,
        *,
        is_own: bool = True,
    ) -> None:
        """`is_own` is false where the results come from another framework."""
        self.is_own = is_own
        self.results, self.outputs, self.padding = dict(results), dict(outputs), padding
        self.usual = [case for case in results if not case.probe] or list(results)
        self._parts: dict[str, list[Part]] = {}
        self._scales: dict[tuple[Case, str, Part], float] = {}
        self._usual_spreads: dict[tuple[str, Part], float] = {}
        self._usual_scales: dict[tuple[str, Part], float] = {}

    def results_of(
        self, session: Session, cases: Sequence[Case]
    ) -> Iterator[tuple[Case, Outputs | Failure]]:
        """What any runtime gives, one case at a time, in the types of the baseline."""
        for case, result in zip(cases, run_cases(session, cases), strict=True):
            if isinstance(result, Failure) or session.runner.keeps_types:
                yield case, result
            else:
                wanted = self.results[case]
                yield case, {name: _shaped_like(v, wanted.get(name)) for name, v in result.items()}

    def value(self, case: Case, name: str, part: Part = WHOLE) -> Any:
        """What is compared of an output."""
        whole = self.results[case][name]
        real = self._real_positions(case, name, whole)
        return part.of(whole if real is None else whole[real])

    def shape(self, case: Case, name: str) -> tuple[int, ...] | None:
        value = self.results[case][name]
        return value.shape if isinstance(value, np.ndarray) else None

    def parts(self, name: str) -> list[Part]:
        if name not in self._parts:
            is_cut = self.padding and name in self.padding.outputs
            segments = () if is_cut else self.outputs[name].precision.segments
            self._parts[name] = find_parts([self.value(c, name) for c in self.usual], segments)
        return self._parts[name]

    def paired(
        self, case: Case, name: str, outputs: Outputs, against: Outputs | None = None
    ) -> SideBySide:
        """The expected value and the actual one, element beside element.

        `against` is another run of the original to expect.
        """
        expected = self.results[case] if against is None else against
        want, got, other_count = expected[name], outputs[name], None
        pairing = (
            pair_rows(self.outputs, expected, outputs) if self.outputs[name].selected else None
        )
        if pairing and name in pairing.expected:
            other_count = layout_problem(want, got)
            want, got = pairing.expected[name], pairing.actual[name]
        real = self._real_positions(case, name, got)
        if real is not None and np.shape(want)[:2] == real.shape:
            want, got = want[real], got[real]
        if case.probe and isinstance(want, np.ndarray) and is_float(want.dtype):
            overflows = ~np.isfinite(want)
            is_alike = np.shape(got) == want.shape and isinstance(got, np.ndarray)
            # Where NaN or infinity is fed on purpose, what becomes of it is the question.
            if overflows.any() and is_alike and all(map(_is_finite, case.feed.values())):
                want, got = (np.where(overflows, np.zeros_like(v), v) for v in (want, got))
        return SideBySide(want, got, other_count)

    def padding_fault(self, case: Case, name: str, outputs: Outputs) -> str | None:
        real = self._real_positions(case, name, outputs[name])
        is_wrong = real is not None and np.any(outputs[name][~real] != 0)
        return "is not zero at padded positions" if is_wrong else None

    def scale(self, case: Case, name: str, part: Part = WHOLE) -> float:
        # A lone score can land near zero by chance, while its rounding error does not.
        if (name, part) not in self._usual_scales:
            scales = (self._own_scale(each, name, part) for each in self.usual)
            self._usual_scales[name, part] = statistics.median_high(scales)
        usual = self._usual_scales[name, part]
        return max(self._own_scale(case, name, part), usual * (PROBE_FLOOR if case.probe else 1))

    def signal(self, case: Case, name: str, part: Part) -> float:
        """How much the values vary. A fault can hide in a large mean as well as in noise."""
        own = flatten(self.value(case, name, part))
        if own.size < FEW_ELEMENTS and not case.probe:
            if (name, part) not in self._usual_spreads:
                values = [flatten(self.value(each, name, part)) for each in self.usual]
                self._usual_spreads[name, part] = spread_of(np.concatenate(values))
            return self._usual_spreads[name, part] or self.scale(case, name, part)
        return spread_of(own) or self.scale(case, name, part)

    def _own_scale(self, case: Case, name: str, part: Part) -> float:
        if (key := (case, name, part)) not in self._scales:
            self._scales[key] = scale_of(self.value(case, name, part))
        return self._scales[key]

    def _real_positions(self, case: Case, name: str, value: Any) -> Array | None:
        if self.padding is None or name not in self.padding.outputs:
            return None
        real = self.padding.as_mask.real(case.feed)
        return real if np.shape(value)[:2] == real.shape else None


def _is_finite(value: Any) -> bool:
    values = flatten(value)
    return not is_float(values.dtype) or bool(np.isfinite(values).all())


def _shaped_like(found: Any, wanted: Any) -> Any:
    """OpenCV and OpenVINO have fewer types than ONNX, and OpenCV 4 no rank below 2."""
    if not isinstance(found, np.ndarray) or not isinstance(wanted, np.ndarray):
        return found
    same_sizes = found.squeeze().shape == wanted.squeeze().shape
    return found.reshape(wanted.shape if same_sizes else found.shape).astype(wanted.dtype)
