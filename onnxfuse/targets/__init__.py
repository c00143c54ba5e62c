"""Chooses the nodes that the runtimes get for each private op, and makes a valid model of them."""

from onnxfuse.targets import (
    activation,
    attention,
    attention_batches,
    conv,
    expand,
    gemm,
    norm,
    rotary,
)

# A private op that no other lowering takes goes back to its parts.
LOWERINGS = (
    *activation.RULES,
    attention.lower,
    attention.absorb_swap,
    attention_batches.fold_before_swap,
    conv.lower,
    gemm.lower,
    norm.lower,
    norm.lower_group_norm,
    rotary.lower,
    expand.namesake,
    expand.private,
)
