"""Chooses the nodes that each target runs for a private op."""

from onnxfuse.targets import activation, attention, gemm, norm, primitives, rotary

LOWERINGS = (*activation.RULES, attention.lower, gemm.lower, norm.lower, rotary.lower)
# For a private op that no lowering takes.
FALLBACKS = (primitives.expand, gemm.expand)
