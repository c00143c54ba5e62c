"""Brings equal spellings to one form, and folds constants and shape arithmetic."""

from onnxfuse.rules.simplify import (
    clamps,
    constants,
    indexing,
    layout,
    products,
    redundant,
    sequences,
    transposes,
)

# At one node, the first rule that applies wins.
RULES = (
    constants.shape_arithmetic,
    constants.constant_folding,
    constants.integer_weights,
    constants.constant_if,
    redundant.no_op,
    redundant.cast_like,
    redundant.neutral_operand,
    redundant.cast_chain,
    redundant.implicit_broadcast,
    redundant.common_subexpression,
    clamps.clip_chain,
    sequences.known_sequence,
    indexing.resize_scales,
    indexing.computed_scales,
    indexing.whole_scatter,
    layout.layout_chain,
    transposes.undone_transpose,
    layout.kept_axes,
    layout.backward_slice,
    products.einsum,
    products.flattened_product,
    products.bias_after_reshape,
)
