"""One release of a runtime on one provider, and every later release."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import onnx_ir as ir

from onnxfuse.graph.facts import Facts
from onnxfuse.graph.nodes import kind_of
from onnxfuse.runtimes.features import Feature
from onnxfuse.runtimes.releases import NEVER, Release, spell_release
from onnxfuse.runtimes.runtime import CPU, Need, Runtime


@dataclass(frozen=True)
class Profile:
    runtime: Runtime
    release: Release
    provider: str = CPU

    def __str__(self) -> str:
        provider = "" if self.provider == CPU else f" on {self.provider}"
        return f"{self.runtime.title} {spell_release(self.release)}{provider}"

    @property
    def opset(self) -> int:
        return self.runtime.highest("opsets", self.release)

    @property
    def ir_version(self) -> int:
        return self.runtime.highest("ir_versions", self.release)

    def precedes(self, other: Profile) -> bool:
        return self.runtime is other.runtime and self.release <= other.release

    def has(self, feature: Feature) -> bool:
        return self.runtime.first_with(feature, self.provider) <= self.release

    def without(self, feature: Feature) -> str:
        """The releases that lack a feature, in words."""
        since = self.runtime.first_with(feature, self.provider)
        return self.runtime.title + ("" if since == NEVER else f" before {spell_release(since)}")

    def has_kernel(self, op: str, opset: int, dtype: ir.DataType, *, widening: bool) -> bool:
        """With `widening`, a float32 kernel will do for float16.

        It also does until the release that has a float16 kernel, since the runtime adds the Casts.
        """
        runtime = self.runtime
        if not runtime.knows(self.provider):
            there = dtype in _installed_kernels(self.provider).get(op, ())
            return there and self.runs(op, opset, None)
        kernels = runtime.kernels(op, opset, self.provider)
        since = kernels.get(dtype, NEVER)
        widening = widening and self.has(Feature.WIDENED_FLOAT16)
        if dtype == ir.DataType.FLOAT16 and (widening or since != NEVER):
            since = min(since, kernels.get(ir.DataType.FLOAT, NEVER))
        return since <= self.release

    def runs(self, op: str, opset: int, dtype: ir.DataType | None) -> bool:
        return self.runtime.first_to_run(op, opset, dtype) <= self.release

    def unmet(self, node: ir.Node, facts: Facts) -> Need | None:
        # A model above this release's opset is lowered last, when its nodes have been built.
        needs = self.runtime.needs(node, facts, self.provider, min(facts.opset, self.opset))
        return next((need for need in needs if need.since > self.release), None)


@cache
def _installed_kernels(provider: str) -> dict[str, set[ir.DataType]]:
    """For a provider that no profile describes, the installed onnxruntime's own registry."""
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

    table: dict[str, set[ir.DataType]] = {}
    for kernel in get_all_opkernel_def():
        if kernel.provider.lower() == f"{provider}executionprovider":
            names = kernel.type_constraints.get("T") or kernel.type_constraints.get("T1") or ()
            types = (each for each in ir.DataType if f"tensor({each.name.lower()})" in names)
            table.setdefault(kind_of(kernel.domain, kernel.op_name), set()).update(types)
    return table
