"""Look-ups in ONNX's operator schemas."""

from __future__ import annotations

from functools import cache

from onnx import defs


@cache
def schema_at(op_type: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, opset)
    except defs.SchemaError:
        return None


@cache
def first_opset(op_type: str, start: int) -> int | None:
    """The first opset from `start` on that has this standard op."""
    opsets = range(start, defs.onnx_opset_version() + 1)
    return next((opset for opset in opsets if schema_at(op_type, opset)), None)
