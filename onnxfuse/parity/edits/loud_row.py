"""Runs a quiet row beside a loud one, since some rows mix only when they are far apart.

A log-mel spectrogram that is clamped to 80 dB below its peak is the usual case.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from onnxfuse.run.values import Array, Feed, Outputs, is_float

_NOISE = 1e-3  # of the largest value


def quiet_and_loud(feed: Feed, names: Collection[str]) -> list[Feed]:
    """Two feeds with the floats among `names` scaled, or none if there are no such inputs."""
    floats = {n: v for n, v in feed.items() if n in names and is_float(v.dtype)}

    def scaled(value: Array, power: int) -> Array:
        gain = 1e2 if value.dtype.itemsize < 4 else 1e4
        with np.errstate(over="ignore"):
            return (value * gain**power).astype(value.dtype)

    powers = (-1, 1) if floats else ()
    return [{**feed, **{n: scaled(v, power) for n, v in floats.items()}} for power in powers]


def disturbed(mixed: Outputs, quiet: Outputs, loud: Outputs) -> str | None:
    """An output of the mixed batch with an element that neither batch of equal rows has there.

    All three have one size, so a row takes the same kernels in each, and no layout is assumed.
    """
    for name, found in mixed.items():
        pure = quiet[name], loud[name]
        is_alike = all(isinstance(v, np.ndarray) and v.shape == found.shape for v in (found, *pure))
        if is_alike and not (_matches(found, pure[0]) | _matches(found, pure[1])).all():
            return name
    return None


def _matches(found: Array, pure: Array) -> Array:
    if not is_float(pure.dtype):
        return np.asarray(found == pure)
    found, pure = found.astype(np.float64), pure.astype(np.float64)
    largest = np.abs(pure[np.isfinite(pure)]).max(initial=0)
    return np.asarray(np.isclose(found, pure, rtol=0, atol=_NOISE * largest, equal_nan=True))
