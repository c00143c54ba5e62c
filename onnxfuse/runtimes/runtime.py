"""All releases of one runtime, as its file in profiles/ tells of them."""

from __future__ import annotations

import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import onnx_ir as ir

from onnxfuse.graph.facts import Facts
from onnxfuse.graph.nodes import MICROSOFT, kind, split_kind
from onnxfuse.graph.schemas import first_opset, schema_at
from onnxfuse.runtimes.features import Feature, features_of
from onnxfuse.runtimes.releases import ALWAYS, NEVER, Release, parse_release

CPU = "cpu"
# Ops of any other domain come from a library of the user's own.
_SHIPPED_DOMAINS = ("", MICROSOFT, "ai.onnx.ml")


@dataclass(frozen=True)
class Need:
    """Something in a model, and the first release that runs it."""

    since: Release
    what: str
    node: str | None = None


class Runtime:
    def __init__(self, name: str, data: Mapping[str, Any]) -> None:
        self.name, self._data = name, data
        self.title: str = data["title"]
        self.was_run: bool = data.get("was_run", True)
        self.oldest, self.newest = parse_release(data["oldest"]), parse_release(data["newest"])
        self.default = parse_release(data.get("default", data["oldest"]))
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
        reading = (parse_release(at) for at, n in self._data[table].items() if n >= number)
        return min(reading, default=NEVER)

    def default_for(self, opset: int | None) -> Release:
        """The first release that a user means who names none, but asks for this opset."""
        table = self._data.get("default_for_opset", {})
        return max(
            [self.default, *(parse_release(at) for at, n in table.items() if n <= (opset or 0))]
        )

    def first_with(self, feature: Feature, provider: str = CPU) -> Release:
        name, lacking = feature.name.lower(), self._data.get("provider_lacks", {})
        since = self._data["features"].get(name)
        return NEVER if not since or name in lacking.get(provider, "") else parse_release(since)

    def knows(self, provider: str) -> bool:
        return provider in self._data["kernels"]

    def _kernels(self, op: str, opset: int, provider: str) -> dict[ir.DataType | None, Release]:
        """For each type that has a kernel, its first release. None stands for any of them."""
        row = self._data["kernels"][provider].get(op, {})
        if isinstance(row, str):
            row = {1: {self._data["oldest"]: row}}
        version = max((each for each in row if int(each) <= opset), key=int, default=None)
        found: dict[ir.DataType | None, Release] = {}
        for release, types in row.get(version, {}).items():
            for dtype in (None, *map(ir.DataType.from_short_name, types.split())):
                found.setdefault(dtype, parse_release(release))
        return found

    def _first_to_run(self, op: str, opset: int, dtype: ir.DataType | None) -> Release:
        """On the CPU, which takes what another provider leaves."""
        domain, op_type = split_kind(op)
        if kernels := self.kernels(op, opset, CPU):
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

    def needs(self, node: ir.Node, facts: Facts, provider: str, opset: int) -> Iterator[Need]:
        op, dtype = kind(node), facts.dtype(typed_input(node))
        opset = (None if node.domain else first_opset(op, opset)) or opset
        since = self.first_to_run(op, opset, dtype)
        if since == NEVER and self.knows(provider):
            since = self.kernels(op, opset, provider).get(None, NEVER)
        # Other providers have ops of their own, which no profile lists in full.
        if since != NEVER or provider == CPU or not node.domain:
            typed = dtype is not None and since != self.first_to_run(op, opset, None)
            yield Need(since, f"{node.op_type} on {type_name(dtype)}" if typed else node.op_type)
        if node.domain:
            parts = (*node.attributes, *(f"input {i}" for i in range(len(node.inputs))))
            for part, release in self._data.get("late_parts", {}).get(op, {}).items():
                if part in parts:
                    yield Need(parse_release(release), f"{node.op_type} with {part}")
        for feature in features_of(node, facts):
            yield Need(self.first_with(feature, provider), f"{node.op_type} with {feature.value}")


def typed_input(node: ir.Node) -> ir.Value | None:
    """The input by whose type the profiles list an op's kernels."""
    return node.inputs[-1 if node.op_type == "Where" else 0] if node.inputs else None


def type_name(dtype: ir.DataType | None) -> str:
    wide = {ir.DataType.FLOAT: "float32", ir.DataType.DOUBLE: "float64", None: "an unknown type"}
    return wide.get(dtype) or str(dtype).lower()


@cache
def runtime_named(name: str) -> Runtime:
    return Runtime(name, _read(name))


def _read(name: str) -> dict[str, Any]:
    text = (files(__package__) / "profiles" / f"{name}.toml").read_text(encoding="utf-8")
    data = tomllib.loads(text)
    return _overlaid(_read(data["extends"]), data) if "extends" in data else data


def _overlaid(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    both = (key for key in top if isinstance(base.get(key), dict) and isinstance(top[key], dict))
    return base | top | {key: _overlaid(base[key], top[key]) for key in both}
