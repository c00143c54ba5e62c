"""All releases of one runtime, as its file in profiles/ tells of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import onnx_ir as ir

from onnxfuse.graph.nodes import MICROSOFT, split_kind
from onnxfuse.graph.schemas import schema_at
from onnxfuse.options import CPU
from onnxfuse.runtimes.features import Feature
from onnxfuse.runtimes.integers import fast_integers_in
from onnxfuse.runtimes.releases import ALWAYS, NEVER, Release, parse_release
from onnxfuse.runtimes.tables import Kernels, kernels_in, read_profile

# Ops of any other domain come from a library of the user's own.
_SHIPPED_DOMAINS = ("", MICROSOFT, "ai.onnx.ml", "ai.onnx.preview", "ai.onnx.preview.training")


class Runtime:
    def __init__(self, name: str, data: Mapping[str, Any]) -> None:
        self.name, self._data = name, data
        self.title: str = data["title"]
        self.was_run: bool = data.get("was_run", True)
        self.oldest, self.newest = parse_release(data["oldest"]), parse_release(data["newest"])
        self.default = parse_release(data.get("default", data["oldest"]))
        # Those that --provider can pick in it, and the one that its outputs suit unasked.
        self.providers: list[str] = data.get("providers", "").split()
        self.companion: str | None = data.get("companion")
        self.fast_integers = fast_integers_in(data)
        self._lacks = dict.fromkeys(data["lacks"].split(), NEVER) | {
            op: parse_release(release)
            for release, ops in data.get("gains", {}).items()
            for op in ops.split()
        }
        self.kernels = cache(self._kernels)
        self.first_to_run = cache(self._first_to_run)

    def highest(self, table: str, release: Release) -> int:
        """`table` is "opsets" or "ir_versions"."""
        return int(max(n for at, n in self._data[table].items() if parse_release(at) <= release))

    def first_to_read(self, table: str, number: int) -> Release:
        return _first_with_at_least(self._data[table], number)

    def first_to_import(self, domain: str, version: int) -> Release:
        """For a domain other than the standard one."""
        table = self._data.get("domains", {}).get(domain)
        return _first_with_at_least(table, version) if table else ALWAYS

    def default_for(self, opset: int | None) -> Release:
        """The first release that a user means who names none, but asks for this opset."""
        table = self._data.get("default_for_opset", {})
        return max(
            [self.default, *(parse_release(at) for at, n in table.items() if n <= (opset or 0))]
        )

    def first_with(self, feature: Feature) -> Release:
        since = self._data["features"].get(feature.name.lower())
        return parse_release(since) if since else NEVER

    def first_version(self, op: str) -> int:
        row = self._data["kernels"][CPU].get(op)
        return min(map(int, row)) if isinstance(row, dict) else 1

    def _kernels(self, op: str, opset: int) -> Kernels:
        """On the CPU. `opset` is that of the op's own domain."""
        return kernels_in(self._data["kernels"][CPU].get(op, {}), opset)

    def _first_to_run(self, op: str, opset: int, dtype: ir.DataType | None) -> Release:
        """On the CPU, which takes what another provider leaves."""
        domain, op_type = split_kind(op)
        if kernels := self.kernels(op, opset):
            # Without a kernel of its own, float16 is computed in float32.
            types = (dtype, ir.DataType.FLOAT) if dtype == ir.DataType.FLOAT16 else (dtype,)
            since = min((kernels[each] for each in types if each in kernels), default=kernels[None])
            return max(since, self._lacks.get(op, ALWAYS))
        schema = None if domain else schema_at(op_type, opset)
        if schema is None:
            return NEVER if domain in _SHIPPED_DOMAINS else ALWAYS
        expands = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
        dropped = op in self._data["kernels"][CPU] and not expands
        return NEVER if dropped else self._lacks.get(op, ALWAYS)

    def late_parts(self, node: ir.Node, op: str) -> Iterator[tuple[str, Release]]:
        """The node's attributes and inputs that its op gained without a new version."""
        parts = (*node.attributes, *(f"input {i}" for i in range(len(node.inputs))))
        for part, release in self._data.get("late_parts", {}).get(op, {}).items():
            if part in parts:
                yield part, parse_release(release)


def _first_with_at_least(table: Mapping[str, int], number: int) -> Release:
    return min((parse_release(at) for at, n in table.items() if n >= number), default=NEVER)


def typed_input(node: ir.Node) -> ir.Value | None:
    """The input by whose type the profiles list an op's kernels."""
    return node.inputs[-1 if node.op_type == "Where" else 0] if node.inputs else None


def type_name(dtype: ir.DataType | None) -> str:
    wide = {ir.DataType.FLOAT: "float32", ir.DataType.DOUBLE: "float64", None: "an unknown type"}
    return wide.get(dtype) or str(dtype).lower()


@cache
def runtime_named(name: str) -> Runtime:
    return Runtime(name, read_profile(name))
