"""FusionPattern: a user's chain, or a built-in rule behind the same interface."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from onnxfuse import rules
from onnxfuse.engine.journal import DECOMPOSE
from onnxfuse.engine.rule import Rule
from onnxfuse.graph.nodes import MICROSOFT, ONNXFUSE, kind_of
from onnxfuse.patterns import single
from onnxfuse.patterns.chain import chain_rule
from onnxfuse.patterns.declaration import (
    STANDARD_DOMAINS,
    DeclarationError,
    require_known,
    split_id,
    text,
    texts,
)
from onnxfuse.patterns.graphs import Graph, Model
from onnxfuse.patterns.single import PatternMatch

CHAIN = "chain"

# --require splits at "=", and a leading "-" would be read as a flag.
_NAME = re.compile(r"\w[\w.-]*")


@dataclass(frozen=True)
class FusionPattern:
    """Fuses a chain of ops, each of which reads the one before it, into one node.

    Ops are written as "Op" or "domain::Op". A replacement with no domain goes in `onnxfuse`.
    """

    name: str
    ops: Sequence[str]
    replacement: str

    def __post_init__(self) -> None:
        _check_name(text("name", self.name))
        object.__setattr__(self, "ops", texts("ops", self.ops))
        _check_ops(self.ops)
        _check_replacement(text("replacement", self.replacement), self.ops)

    @staticmethod
    def layernorm() -> FusionPattern:
        """The built-in rule for (x − mean)/√(variance + ε)·scale + bias."""
        return _BuiltIn("layernorm", (), "com.microsoft::LayerNormalization")

    @staticmethod
    def attention() -> FusionPattern:
        """The built-in rule for softmax(Q·Kᵀ·scale + mask)·V."""
        return _BuiltIn("attention", (), "com.microsoft::FusedAttention")

    @staticmethod
    def gelu() -> FusionPattern:
        """The built-in rule for GELU, in its erf and tanh forms."""
        return _BuiltIn("gelu", (), "com.microsoft::Gelu")

    @property
    def kind(self) -> str:
        """One of "chain", "layernorm", "attention" and "gelu"."""
        return self.name if isinstance(self, _BuiltIn) else CHAIN

    def find_match(self, graph: Model | Graph) -> PatternMatch | None:
        """The first region that can be fused. Changes nothing."""
        return single.find(rules_of(self), graph)

    def apply_fusion(self, graph: Model, match: PatternMatch) -> None:
        """Fuse one region in place. Unlike `optimize`, this does not check parity."""
        single.apply(rules_of(self), graph, match)


class _BuiltIn(FusionPattern):
    """It matches a formula in any spelling, so it lists no ops."""

    def __init__(self, name: str, ops: Sequence[str], replacement: str) -> None:
        vars(self).update(name=name, ops=ops, replacement=replacement)

    def __repr__(self) -> str:
        return f"FusionPattern.{self.name}()"


def rules_of(pattern: FusionPattern) -> list[Rule]:
    if pattern.kind != CHAIN:
        return [each for stage in rules.RECOGNISE for each in stage if each.name == pattern.name]
    ops = [kind_of(*split_id("ops", op)) for op in pattern.ops]
    replacement = kind_of(*split_id("replacement", pattern.replacement, ONNXFUSE))
    return [chain_rule(pattern.name, ops, replacement)]


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        allowed = "letters, digits, '-', '_' and '.', with no spaces"
        raise DeclarationError(f"the name '{name}' must be {allowed}", "name")
    # Stored patterns files may have that name from before it was listed.
    if name != DECOMPOSE and any(each.name == name for each in rules.catalog()):
        raise DeclarationError(f"'{name}' is the name of a built-in rule", "name")


def _check_ops(ops: Sequence[str]) -> None:
    if not ops:
        raise DeclarationError("'ops' is empty", "ops")
    for op in ops:
        require_known("ops", op)
        if split_id("ops", op) == ("", "Constant"):
            raise DeclarationError("leave out Constant: constants are inputs of a chain", "ops", op)


def _check_replacement(replacement: str, ops: Sequence[str]) -> None:
    domain, op_type = split_id("replacement", replacement, ONNXFUSE)
    if domain in STANDARD_DOMAINS or f"{domain}.".startswith(f"{MICROSOFT}."):
        raise DeclarationError(
            f"the replacement '{replacement}' is in a domain whose ops have fixed meanings; "
            "use a domain of your own, or none",
            "replacement",
        )
    if any(split_id("ops", op) == (domain, op_type) for op in ops):
        raise DeclarationError(f"the replacement '{replacement}' is one of its ops", "replacement")
