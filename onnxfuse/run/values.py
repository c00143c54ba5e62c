"""What a run takes and gives, and how far one such value is from another."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Feed = Mapping[str, Any]
Outputs = dict[str, Any]

MASKED_BELOW = -9e3  # Lower numbers are the fill of masked scores.

# Large outputs are widened to float64 piece by piece.
CHUNK = 1 << 18
_CACHED = 1 << 13  # So few fit in the cache, and BLAS starts no threads for them.


@dataclass(frozen=True)
class Difference:
    max_abs_error: float = 0.0
    max_rel_error: float = 0.0  # over the elements that are larger than `atol`
    rel_l2_error: float = 0.0
    cosine: float = 1.0
    smallest_atol: float = 0.0  # that would pass, with `rtol` as it is
    tolerance_used: float = 0.0  # the largest error as a share of its tolerance
    rms_error: float = 0.0
    problem: str | None = None  # a difference that no tolerance covers

    @property
    def passed(self) -> bool:
        return self.problem is None and self.tolerance_used <= 1


def incomparable(problem: str) -> Difference:
    return Difference(math.inf, math.inf, math.inf, 0.0, math.inf, math.inf, math.inf, problem)


def compare(expected: Any, actual: Any, *, rtol: float, atol: float) -> Difference:
    """Compare two tensors, sequences, maps or optionals, element by element.

    They agree if |actual − expected| ≤ atol + rtol·|expected|, and if shapes, types and the places
    of NaN and infinity are the same.
    """
    if problem := layout_problem(expected, actual):
        return incomparable(problem)
    want, got = flatten(expected), flatten(actual)
    if want.dtype.kind in "OUS":
        wrong = int(np.count_nonzero(want != got))
        return incomparable(f"differs in {wrong} of {want.size} strings") if wrong else Difference()
    with np.errstate(all="ignore"):
        return _compare_numbers(want, got, rtol, atol)


def flatten(value: Any) -> Array:
    """All the elements of a value, in one row."""
    leaves = [leaf.reshape(-1) for leaf in _leaves(value)]
    if len(leaves) == 1:
        return leaves[0]
    return np.concatenate(leaves) if leaves else np.empty(0, np.float32)


def as_tensor(value: Any) -> Array:
    """A ZipMap's maps, or a sequence of equal shapes, as rows. Any other sequence as one row."""
    if isinstance(value, np.ndarray):
        return value
    leaves = list(_leaves(value))
    is_even = isinstance(value, list) and len({leaf.shape for leaf in leaves}) == 1
    return np.stack(leaves) if is_even else flatten(value)


def distance(left: Array, right: Array) -> float:
    """The L2 distance of the finite numbers, or the root of how many strings differ."""
    if left.dtype.kind in "OUS":
        return math.sqrt(np.count_nonzero(left != right))
    with np.errstate(all="ignore"):
        change = left.astype(np.float64) - right.astype(np.float64)
        return math.sqrt(np.sum(np.square(change), where=np.isfinite(change)))


def is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name  # bfloat16 and float8 are not of numpy's kind "f"


def has_nan(value: Any) -> bool:
    return is_float((values := flatten(value)).dtype) and bool(np.isnan(values).any())


def has_rows(value: object) -> bool:
    return isinstance(value, np.ndarray) and is_float(value.dtype) and value.shape[-1:] > (1,)


def _leaves(value: Any) -> Iterator[Array]:
    if isinstance(value, Mapping):
        yield _map_values(value)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    elif value is not None:
        yield np.asarray(value)


def _map_values(value: Mapping[Any, Any]) -> Array:
    array = np.array([value[key] for key in sorted(value)])
    # Python has one float type, but ONNX-ML computes these in float32.
    return array.astype(np.float32) if is_float(array.dtype) else array


def layout_problem(expected: Any, actual: Any) -> str | None:
    if _layout(expected) != _layout(actual):
        return f"is {_layout(actual)}, expected {_layout(expected)}"
    if isinstance(expected, list):
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            if problem := layout_problem(*pair):
                return f"item {index} {problem}"
    return None


def _layout(value: Any) -> str:
    if value is None:
        return "absent"
    if isinstance(value, list):
        return f"a sequence of {len(value)}"
    if isinstance(value, Mapping):
        return f"a map with keys {sorted(value)}"
    array = np.asarray(value)
    return f"{'string' if array.dtype.kind in 'OUS' else array.dtype.name}{list(array.shape)}"


def _compare_numbers(want: Array, got: Array, rtol: float, atol: float) -> Difference:
    peaks, sums = np.zeros(4), np.zeros(3)
    for start in range(0, want.size, _CACHED):
        want_part, got_part = want[start : start + _CACHED], got[start : start + _CACHED]
        wide_want = want_part.astype(np.float64)
        change = got_part.astype(np.float64) - wide_want
        if not math.isfinite(change.sum()):
            wide_got = got_part.astype(np.float64)
            special = ~(np.isfinite(wide_want) & np.isfinite(wide_got))
            if not np.array_equal(wide_want[special], wide_got[special], equal_nan=True):
                return incomparable(_special_value_problem(want, got))
            wide_want[special] = change[special] = 0
        error, size = np.abs(change), np.abs(wide_want)
        if want.dtype.kind in "iu":
            error = np.maximum(error, want_part != got_part)  # float64 merges large integers
        sums += np.dot(error, error), np.dot(size, size), np.dot(wide_want, change)
        if largest := error.max():
            allowed = rtol * size
            # fmax skips the NaN of 0 / 0.
            relative = np.fmax.reduce(error * (size > atol) / size, initial=0)
            used = np.fmax.reduce(error / (atol + allowed), initial=0)
            peaks = np.maximum(peaks, [largest, relative, (error - allowed).max(), used])
    max_abs, max_rel, smallest_atol, used = map(float, peaks)
    if max_abs == 0:
        return Difference()
    errors, wants, cross = sums
    error_norm, want_norm = np.sqrt(errors), np.sqrt(wants)
    got_norm = np.sqrt(max(wants + 2 * cross + errors, 0))
    rel_l2 = float(np.nan_to_num(error_norm / want_norm, nan=math.inf, posinf=math.inf))
    cosine = float(np.clip(np.nan_to_num((wants + cross) / (want_norm * got_norm)), -1, 1))
    rms = float(error_norm / math.sqrt(want.size))
    return Difference(max_abs, max_rel, rel_l2, cosine, smallest_atol, used, rms)


def _special_value_problem(want: Array, got: Array) -> str:
    kind, test = ("NaN", np.isnan)
    if np.array_equal(np.isnan(want), np.isnan(got)):
        kind, test = ("infinity", np.isinf)  # type: ignore[assignment]
    found, wanted = np.count_nonzero(test(got)), np.count_nonzero(test(want))
    if found == wanted:
        return f"has {kind} in other places, or with another sign"
    return f"has {kind} in {found} places, expected {wanted}"


def scale_of(value: Any) -> float:
    """The root mean square, leaving out NaN, infinity, and the fill value of masked scores."""
    values = flatten(value)
    if values.dtype.kind in "OUS":
        return 0.0
    squares, count = 0.0, 0
    with np.errstate(over="ignore"):
        for start in range(0, values.size, CHUNK):
            part = values[start : start + CHUNK].astype(np.float64)
            part = part[np.isfinite(part) & (part > MASKED_BELOW)]
            squares, count = squares + float(np.square(part).sum()), count + part.size
    return min(math.sqrt(squares / count), 1e300) if count else 0.0


def spread_of(values: Array) -> float:
    """The standard deviation, with the same numbers left out."""
    if values.dtype.kind in "OUS":
        return 0.0
    sample = values[:: values.size // CHUNK | 1].astype(np.float64)
    sample = sample[(sample > MASKED_BELOW) & (sample < 1e150)]
    return float(sample.std()) if sample.size else 0.0
