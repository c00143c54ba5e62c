"""How much an output may differ: by its type and scale, unless the user says otherwise."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse.errors import InputError
from onnxfuse.options import RunOptions
from onnxfuse.verify.comparison import CHUNK, flatten, is_float
from onnxfuse.verify.graphs import attribute, computed_values
from onnxfuse.verify.interface import list_names

# `rtol` for each type. `atol` is the same share of the output's scale.
RELATIVE = {"float64": 1e-6, "float32": 5e-5, "float16": 1e-2, "bfloat16": 5e-2}
RELATIVE_FLOAT8 = 0.25
MASKED_BELOW = -9e3
SCALE_OF_ZEROS = 0.01


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float
    adjustable: bool  # `atol` is our default, so measured rounding noise may widen it


def relative_tolerance(dtype: np.dtype[Any], narrowest: str) -> float:
    """An output is only as precise as the narrowest type that the model computes in."""
    if not is_float(dtype):
        return 0.0
    return max(RELATIVE.get(dtype.name, RELATIVE_FLOAT8), RELATIVE[narrowest])


def choose_tolerance(
    options: RunOptions, name: str, dtype: np.dtype[Any], scale: float, narrowest: str
) -> Tolerance:
    default = relative_tolerance(dtype, narrowest)
    rtol, atol = _setting(options.rtol, name), _setting(options.atol, name)
    return Tolerance(
        default if rtol is None else rtol,
        default * (scale or SCALE_OF_ZEROS) if atol is None else atol,
        atol is None,
    )


def check_tolerances(options: RunOptions, outputs: Collection[str]) -> None:
    for flag, setting in (("--rtol", options.rtol), ("--atol", options.atol)):
        entries = setting if isinstance(setting, Mapping) else {"*": setting or 0}
        for name, number in entries.items():
            if name != "*" and name not in outputs:
                known = list_names(list(outputs))
                raise InputError(f"{flag}: the model has no output {name!r}; it has {known}")
            if not 0 <= number < math.inf:
                raise InputError(f"{flag} must be a finite number from 0 up, not {number:g}")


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


def narrowest_float(graph: ir.Graph) -> str:
    """The least precise type of any computed value. Weights that are stored narrow do not count."""
    computed = computed_values(graph)
    types = {value.dtype for value in graph.inputs if value in computed}
    for node in graph.all_nodes():
        if node.outputs and node.outputs[0] in computed:
            if node.op_type == "Cast":
                types.add(attribute(node, "to"))
            elif node.op_type in ("MatMul", "Gemm", "Conv"):
                types.update(value.dtype for value in node.inputs if value is not None)
    for dtype in (ir.DataType.BFLOAT16, ir.DataType.FLOAT16, ir.DataType.FLOAT):
        if dtype in types:
            return dtype.numpy().name
    return "float64"


def _setting(setting: float | Mapping[str, float] | None, name: str) -> float | None:
    return setting.get(name, setting.get("*")) if isinstance(setting, Mapping) else setting
