"""What may be written into one output: what its style of nodes and all its runtimes allow."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfuse.graph.facts import Facts
from onnxfuse.graph.nodes import MICROSOFT, PRIVATE, kind, split_kind
from onnxfuse.graph.schemas import first_opset
from onnxfuse.ops import FUNCTIONS, DeclinedError
from onnxfuse.options import CPU
from onnxfuse.runtimes.features import Feature
from onnxfuse.runtimes.integers import IntegerForm
from onnxfuse.runtimes.profile import Profile
from onnxfuse.runtimes.provider import provider_named
from onnxfuse.runtimes.runtime import type_name, typed_input

# The newest opset that a lowering asks for.
HIGHEST_OPSET = 23


@dataclass(frozen=True)
class Target:
    """With no profile it allows every standard op, for a model that only we run."""

    name: str = "onnx"
    profiles: tuple[Profile, ...] = ()
    # The profiles that the user named. The input's own nodes must be made to fit these too.
    binding: tuple[Profile, ...] = ()
    ceiling: int = HIGHEST_OPSET
    ceiling_cause: str = "--opset"
    functions: bool = False
    contrib: bool = False
    # Whether the input's own contrib ops must go.
    standard_only: bool = False
    # Whether a float32 kernel of a contrib op will do for float16, as a standard op's does.
    widening: bool = False
    # Lowerings to use in place of the default ones; `--tune` tries each.
    alternatives: frozenset[str] = frozenset()
    # The profile that is there only because it checks the output.
    checker: Profile | None = None
    # The one that the user named.
    provider: str = CPU

    @property
    def deployed(self) -> list[Profile]:
        return [each for each in self.profiles if each is not self.checker]

    @property
    def on_cpu(self) -> bool:
        return self.provider == CPU

    @property
    def is_tuned_for_cpu(self) -> bool:
        """Whether the output is for onnxruntime's CPU kernels, whose speed we know."""
        tuned = (each.has(Feature.TUNED_FOR_CPU) for each in self.profiles if each.on_cpu)
        return self.contrib and self.on_cpu and all(tuned)

    def only_here(self) -> Target:
        """For a copy that only measures, which need not run on a runtime other than onnxruntime."""
        if self.contrib:
            return self
        return replace(self, profiles=tuple(filter(None, [self.checker])), binding=())

    def allows(self, feature: Feature) -> bool:
        return all(each.has(feature) for each in self.profiles)

    def is_sure_of(self, feature: Feature) -> bool:
        """Whether all that the output claims have it. Standard ops alone claim any release."""
        is_open = self.standard_only and not self.binding
        return not (is_open or self.lacks(feature))

    def lacks(self, feature: Feature) -> bool:
        """Whether a runtime that the output is deployed on does without it."""
        return not all(each.has(feature) for each in self.deployed)

    def slow_at(self, form: IntegerForm) -> Profile | None:
        """A runtime that the user means, on which this form is no faster than float32."""
        meant = (each for each in self.deployed if each.on_cpu or each.is_named_provider)
        return next((each for each in meant if not each.is_fast_at(form)), None)

    def held_at(self, opset: int, cause: str) -> Target:
        return replace(self, ceiling=opset, ceiling_cause=cause) if opset < self.ceiling else self

    def obstacle(self, op: str, dtype: ir.DataType | None) -> str | None:
        """Why the target has no kernel for this op on this type, if it has none."""
        domain, op_type = split_kind(op)
        if dtype is None:
            return "the element type is not known"
        if domain and not self.contrib:
            return f"{op_type} is not a standard op"
        if not domain and (since := first_opset(op_type, 1) or 0) > self.ceiling:
            held = f"{self.ceiling_cause} holds it at {self.ceiling}"
            return f"{op_type} needs opset {since}, and {held}"
        for each in self.profiles:
            if not each.has_kernel(op, self.ceiling, dtype, widening=self.widening or not domain):
                return f"{each} has no {op_type} kernel for {type_name(dtype)}"
        return None

    def runs(self, op: str, dtype: ir.DataType | None) -> bool:
        return self.obstacle(op, dtype) is None

    def choose(self, dtype: ir.DataType | None, *ops: str) -> str:
        """The first of these ops that the target runs. Declines if there is none."""
        for op in ops:
            if self.runs(op, dtype):
                return op
        allowed = [op for op in ops if self.contrib or not split_kind(op)[0]]
        raise DeclinedError(self.obstacle((allowed or ops)[0], dtype))

    def kernel_ends(self, op: str, opset: int, dtype: ir.DataType | None) -> int | None:
        """The first opset above this one at which a runtime no longer runs an op that it ran."""
        for each in range(opset + 1, self.ceiling + 1):
            if any(p.runs(op, opset, dtype) and not p.runs(op, each, dtype) for p in self.profiles):
                return each
        return None

    def refusal(self, node: ir.Node, facts: Facts) -> str | None:
        """Why a rewrite may not add this node."""
        op = kind(node)
        if node.domain == PRIVATE:
            return None
        if op in FUNCTIONS:
            return None if self.functions else f"--target {self.name} has no functions"
        if node.domain or (first_opset(op, 1) or 0) > max(self.ceiling, facts.opset):
            dtype = facts.dtype(typed_input(node)) or ir.DataType.FLOAT
            found = self.obstacle(op, dtype)
            return found or _unmet(self.profiles, node, facts)
        return _unmet(self.profiles, node, facts)

    def misfit(self, node: ir.Node, facts: Facts) -> str | None:
        """Why a node of the input may not stay."""
        since = None if node.domain else first_opset(node.op_type, 1)
        is_contrib = node.domain == MICROSOFT or kind(node) == "SimplifiedLayerNormalization"
        if is_contrib and self.standard_only:
            return f"--target {self.name} holds only standard ops"
        if since is not None and since > self.ceiling:
            return f"it does not exist at opset {self.ceiling}"
        return _unmet(self.binding, node, facts)

    def hands_off(self, node: ir.Node) -> bool:
        """Whether the named provider would leave this fused op to another, but run its parts."""
        provider = provider_named(self.provider)
        if self.on_cpu or kind(node) in provider.ops:
            return False
        if node.domain:
            return node.domain == MICROSOFT and Feature.CONTRIB_OPS not in provider.features
        return (first_opset(node.op_type, 1) or 0) > (provider.highest_opset or math.inf)


def _unmet(profiles: tuple[Profile, ...], node: ir.Node, facts: Facts) -> str | None:
    for each in profiles:
        if need := each.unmet(node, facts):
            return f"{each} does not run {need.what}"
    return None
