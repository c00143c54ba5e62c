"""The runtime that the output is for, and the kernels that it has."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import onnx_ir as ir

from onnxfuse.engine.rule import DeclinedError
from onnxfuse.graph.nodes import split_kind
from onnxfuse.graph.schemas import first_opset, schema_at

CPU = "CPUExecutionProvider"

_TYPE_NAMES = {ir.DataType.FLOAT: "float32", ir.DataType.DOUBLE: "float64"}


@dataclass(frozen=True)
class Target:
    name: str
    provider: str
    ceiling: int
    ceiling_cause: str = "--opset"
    # Lowerings to use in place of the default ones; `--tune` tries each.
    alternatives: frozenset[str] = frozenset()

    @property
    def is_cpu_runtime(self) -> bool:
        """Whether the output is for onnxruntime's CPU kernels, whose speed we know."""
        return self.name != "onnx" and self.provider == CPU

    def obstacle(self, op: str, dtype: ir.DataType | None) -> str | None:
        """Why the target cannot run this op on this type, if it cannot."""
        domain, op_type = split_kind(op)
        if dtype is None:
            return "the element type is not known"
        if domain and self.name == "onnx":
            return f"{op_type} is not a standard op"
        opset = 1 if domain else first_opset(op_type, self.ceiling)
        if not domain and opset != self.ceiling:
            since = first_opset(op_type, 1)
            held = f"{self.ceiling_cause} holds it at {self.ceiling}"
            return f"{op_type} needs opset {since}, and {held}"
        # Other runtimes may expand a standard op into its definition, as onnxruntime does.
        portable = self.name == "onnx" and dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
        if portable or dtype in kernel_types(self.provider, domain, op_type):
            return None
        type_name = _TYPE_NAMES.get(dtype, dtype.name.lower())
        return f"{self.provider} has no {op_type} kernel for {type_name}"

    def runs(self, op: str, dtype: ir.DataType | None) -> bool:
        return self.obstacle(op, dtype) is None

    def choose(self, dtype: ir.DataType | None, *ops: str) -> str:
        """The first of these ops that the target runs. Declines if there is none."""
        for op in ops:
            if self.runs(op, dtype):
                return op
        allowed = [op for op in ops if self.name != "onnx" or not split_kind(op)[0]]
        raise DeclinedError(self.obstacle((allowed or ops)[0], dtype))


@cache
def _kernels(provider: str) -> dict[tuple[str, str], list[tuple[range, frozenset[str]]]]:
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

    table: dict[tuple[str, str], list[tuple[range, frozenset[str]]]] = {}
    for kernel in get_all_opkernel_def():
        if kernel.provider == provider:
            constraints = kernel.type_constraints
            main = next((name for name in ("T", "T1", "V") if name in constraints), None)
            types = frozenset(constraints[main] if main else ())
            first, last = kernel.version_range
            table.setdefault((kernel.domain, kernel.op_name), []).append(
                (range(first, last + 1), types)
            )
    return table


def _serves(opsets: range, op_type: str, opset: int) -> bool:
    """A kernel with an open end serves only the version of the op that it was written for."""
    schema = schema_at(op_type, opset)
    since = opset if schema is None else schema.since_version
    return since == opsets.start or (since in opsets and opsets.stop < 2**31)


@cache
def kernel_types(
    provider: str, domain: str, op_type: str, opset: int | None = None
) -> frozenset[ir.DataType]:
    """The element types in onnxruntime's own kernel registry, at one opset or at any."""
    names = {
        name
        for opsets, types in _kernels(provider).get((domain, op_type), ())
        if opset is None or _serves(opsets, op_type, opset)
        for name in types
    }
    return frozenset(dtype for dtype in ir.DataType if f"tensor({dtype.name.lower()})" in names)
