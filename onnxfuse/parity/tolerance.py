"""How much an output may differ: by its type and scale, unless the user says otherwise."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxfuse.errors import InputError
from onnxfuse.graph.interface import list_names
from onnxfuse.options import RunOptions
from onnxfuse.run.values import Difference, is_float
from onnxfuse.signature.precision import RELATIVE

RELATIVE_FLOAT8 = 6e-2
# Single elements stray further than the mean does, by up to these multiples.
RTOL_FACTOR = 4
ATOL_FACTOR = 10
# Extreme inputs are ill-conditioned, and a small part may be what is left of large terms.
DELICATE_FACTOR, LOOSEST_DELICATE = 10, 1e-2
SCALE_OF_ZEROS = 0.01


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float
    adjustable: bool = False  # `atol` is our default, so measured noise may widen it
    # A small fault that is spread over all elements shows only in their mean.
    rel_l2: float = math.inf
    rms: float = math.inf

    def used(self, difference: Difference) -> float:
        """The error as a share of what is allowed. The mean may meet either of its two limits."""
        if difference.problem or not difference.rms_error:
            return difference.tolerance_used
        relative = difference.rel_l2_error / self.rel_l2 if self.rel_l2 else math.inf
        mean = min(difference.rms_error / self.rms, relative)
        return max(difference.tolerance_used, mean)


def choose_tolerance(
    options: RunOptions,
    name: str,
    dtype: np.dtype[Any],
    scale: float,
    narrowest: str,
    is_delicate: bool,
) -> Tolerance:
    # An output is only as precise as the narrowest type that the model computes in.
    relative = max(RELATIVE.get(dtype.name, RELATIVE_FLOAT8), RELATIVE[narrowest]) * is_float(dtype)
    if is_delicate:
        relative = min(DELICATE_FACTOR * relative, max(relative, LOOSEST_DELICATE))
    rms = relative * (scale or SCALE_OF_ZEROS)
    rtol, atol = _setting(options.rtol, name), _setting(options.atol, name)
    if rtol is None and atol is None and relative:
        return Tolerance(RTOL_FACTOR * relative, ATOL_FACTOR * rms, True, relative, rms)
    return Tolerance(
        RTOL_FACTOR * relative if rtol is None else rtol,
        ATOL_FACTOR * rms if atol is None else atol,
        adjustable=atol is None,
    )


def for_any_output(options: RunOptions) -> RunOptions:
    """The values before a decision get the loosest tolerance that the user gave any output."""

    def widest(setting: float | Mapping[str, float] | None) -> Any:
        if isinstance(setting, Mapping) and setting:
            return {"*": max(setting.values()), **setting}
        return setting

    return replace(options, rtol=widest(options.rtol), atol=widest(options.atol))


def check_tolerances(options: RunOptions, outputs: Collection[str]) -> None:
    for flag, setting in (("--rtol", options.rtol), ("--atol", options.atol)):
        entries = setting if isinstance(setting, Mapping) else {"*": setting or 0}
        for name, number in entries.items():
            if name != "*" and name not in outputs:
                known = list_names(list(outputs))
                raise InputError(f"{flag}: the model has no output {name!r}; it has {known}")
            if not 0 <= number < math.inf:
                raise InputError(f"{flag} must be a finite number from 0 up, not {number:g}")


def _setting(setting: float | Mapping[str, float] | None, name: str) -> float | None:
    return setting.get(name, setting.get("*")) if isinstance(setting, Mapping) else setting
