"""One release of a runtime on one provider, and every later release."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse.graph.facts import Facts
from onnxfuse.graph.nodes import kind
from onnxfuse.graph.schemas import first_opset
from onnxfuse.options import CPU
from onnxfuse.runtimes.features import Feature, features_of
from onnxfuse.runtimes.integers import IntegerForm
from onnxfuse.runtimes.provider import Provider, provider_named
from onnxfuse.runtimes.releases import NEVER, Release, spell_release
from onnxfuse.runtimes.runtime import Runtime, type_name, typed_input


@dataclass(frozen=True)
class Need:
    """Something in a model, and the first release that runs it."""

    since: Release
    what: str
    node: str | None = None
    # An op that keeps the provider from capturing the model as one graph of launches.
    uncapturable: str | None = None


@dataclass(frozen=True)
class Profile:
    runtime: Runtime
    release: Release
    provider: Provider = provider_named(CPU)  # noqa: RUF009 - it never changes
    # Providers have ops of their own, which no profile lists in full. The one that the user
    # named is trusted with those that the input holds.
    is_named_provider: bool = False

    def __str__(self) -> str:
        provider = "" if self.on_cpu else f" on {self.provider.title}"
        return f"{self.runtime.title} {spell_release(self.release)}{provider}"

    @property
    def on_cpu(self) -> bool:
        return self.provider.name == CPU

    @property
    def opset(self) -> int:
        return self.runtime.highest("opsets", self.release)

    @property
    def ir_version(self) -> int:
        return self.runtime.highest("ir_versions", self.release)

    def precedes(self, other: Profile) -> bool:
        return self.runtime is other.runtime and self.release <= other.release

    def first_with(self, feature: Feature) -> Release:
        return self.runtime.first_with(feature) if feature in self.provider.features else NEVER

    def has(self, feature: Feature) -> bool:
        return self.first_with(feature) <= self.release

    def is_fast_at(self, form: IntegerForm) -> bool:
        return form in (self.runtime if self.on_cpu else self.provider).fast_integers

    def has_kernel(self, op: str, opset: int, dtype: ir.DataType, *, widening: bool) -> bool:
        """With `widening`, a float32 kernel will do for float16.

        It also does until the release that has a float16 kernel, since the runtime adds the Casts.
        """
        if op in self.provider.withheld:
            return False
        kernels = (self.runtime if self.on_cpu else self.provider).kernels(op, opset)
        since = kernels.get(dtype, NEVER)
        widening = widening and self.has(Feature.WIDENED_FLOAT16)
        if dtype == ir.DataType.FLOAT16 and (widening or since != NEVER):
            since = min(since, kernels.get(ir.DataType.FLOAT, NEVER))
        return since <= self.release

    def runs(self, op: str, opset: int, dtype: ir.DataType | None) -> bool:
        return self.runtime.first_to_run(op, opset, dtype) <= self.release

    def unmet(self, node: ir.Node, facts: Facts) -> Need | None:
        """The version of another domain is judged once, on the finished model."""
        # A model above this release's opset is lowered last, when its nodes have been built.
        opset = min(facts.opset, self.opset)
        version = self.runtime.first_version(kind(node)) if node.domain else opset
        needs = self.needs(node, facts, version)
        return next((need for need in needs if need.since > self.release), None)

    def needs(self, node: ir.Node, facts: Facts, opset: int) -> Iterator[Need]:
        """`opset` is that of the node's own domain."""
        runtime, op, dtype = self.runtime, kind(node), facts.dtype(typed_input(node))
        opset = (None if node.domain else first_opset(op, opset)) or opset
        since = on_cpu = runtime.first_to_run(op, opset, dtype)
        own = self.provider.kernels(op, opset)
        if since == NEVER:
            since = own.get(None, NEVER)
        is_doubted = op in self.provider.withheld and not self.is_named_provider
        if is_doubted or op in self.provider.breaks:
            since = NEVER
        if on_cpu != NEVER or own or not (node.domain and self.is_named_provider):
            typed = dtype is not None and on_cpu != runtime.first_to_run(op, opset, None)
            yield Need(since, f"{node.op_type} on {type_name(dtype)}" if typed else node.op_type)
        for part, release in runtime.late_parts(node, op):
            yield Need(release, f"{node.op_type} with {part}")
        # What a provider leaves to the CPU is the CPU's to get right.
        taker = self if own or not node.domain else runtime
        for feature in features_of(node, facts):
            yield Need(taker.first_with(feature), f"{node.op_type} with {feature.value}")
