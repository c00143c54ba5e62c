"""Moves Transposes through the nodes around them, wherever fewer are then left."""

from onnxfuse.rules.simplify.transposes.moving import undone_transpose
from onnxfuse.rules.simplify.transposes.region import may_meet_another

__all__ = ["may_meet_another", "undone_transpose"]
