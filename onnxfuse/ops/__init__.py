"""One definition for each op: its shape, traits, known attributes and expansion.

Passes ask for a trait, and hold no lists of ops.
"""

from onnxfuse.ops import (  # noqa: F401 - each family defines its ops when it is imported
    attention,
    contrib_attention,
    control,
    einsum,
    elementwise,
    layout,
    namesakes,
    norms,
    products,
    quantized,
    rotary,
    windows,
)
from onnxfuse.ops.definition import OPS, Trait, having, unhandled_part
from onnxfuse.ops.spelling import DeclinedError

UNARY, BROADCASTING = having(Trait.UNARY), having(Trait.BROADCASTING)
ELEMENTWISE = UNARY | BROADCASTING
REDUCTIONS, NORMS = having(Trait.REDUCTION), having(Trait.NORM)
WEIGHT_PRODUCTS, RANDOM = having(Trait.WEIGHT_PRODUCT), having(Trait.RANDOM)
QUANTIZE, DEQUANTIZE = having(Trait.QUANTIZE), having(Trait.DEQUANTIZE)
FUNCTIONS = having(Trait.FUNCTION)
MASK_INPUTS = {name: op.mask for name, op in OPS.items() if op.mask is not None}

__all__ = ["OPS", "DeclinedError", "Trait", "having", "unhandled_part"]
