"""Copies what a program feeds a session, in whichever form it holds it."""

from __future__ import annotations

import ctypes
import math
import zlib
from typing import Any, NamedTuple

import numpy as np

# By the number that ONNX gives each type.
_TYPES = ("", "f4", "u1", "i1", "u2", "i2", "i4", "i8", "", "?", "f2", "f8", "u4", "u8")


class Bound(NamedTuple):
    """An input of an IO binding that is known by its address."""

    device: str
    element_type: Any
    shape: Any
    address: int

    def numpy(self) -> Any:
        if self.device != "cpu":
            raise ValueError(f"an input is bound to an address on {self.device}")
        own = self.element_type
        dtype = np.dtype(_TYPES[own] if isinstance(own, int) else own)
        data = ctypes.string_at(self.address, math.prod(self.shape) * dtype.itemsize)
        return np.frombuffer(data, dtype).reshape(self.shape)


def plain(value: Any) -> Any:
    """In the types that `run` takes and numpy alone reads back."""
    if hasattr(value, "numpy"):
        return value.numpy()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return list(map(plain, value)) if isinstance(value, (list, tuple)) else value


def kind_of(feed: dict[str, Any]) -> str:
    """Calls differ in kind by the inputs that they give, that are empty, or that are a flag."""

    def trait(value: Any) -> object:
        if isinstance(value, np.ndarray) and value.dtype == bool and value.size == 1:
            return value.item()
        shape = getattr(value, "shape", ())
        return "empty" if 0 in (shape() if callable(shape) else shape) else None

    traits = [(name, trait(_flag(value))) for name, value in sorted(feed.items())]
    return f"{zlib.crc32(repr(traits).encode()):x}"


def _flag(value: Any) -> Any:
    is_wrapped = hasattr(value, "data_type") and value.data_type() == "tensor(bool)"
    is_bound = isinstance(value, Bound) and value.element_type in (bool, np.bool_, 9)
    return value.numpy() if is_wrapped or is_bound else value


def difference(expected: Any, actual: Any) -> float:
    """Only ranks calls, for the parity check to look at: the largest change for its size."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        expected, actual = list(expected.values()), list(actual.values())
    if isinstance(expected, list) and isinstance(actual, list):
        is_even = len(expected) == len(actual)
        return max(map(difference, expected, actual), default=0.0) if is_even else math.inf
    want, got = np.asarray(expected), np.asarray(actual)
    if want.shape != got.shape:
        return math.inf
    changed = (want != got) & ((want == want) | (got == got))
    if not changed.any():
        return 0.0
    if want.dtype.kind != "f":
        return math.inf
    want, got = want.astype(np.float64), got.astype(np.float64)
    with np.errstate(all="ignore"):
        usual = np.median(np.abs(want))
        change = np.max(np.abs(got - want)[changed] / (np.abs(want)[changed] + usual))
    return float(change) if np.isfinite(change) else math.inf
