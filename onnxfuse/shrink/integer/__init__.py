"""int8-dynamic, int8-static and int4: products and convolutions that run on integer weights."""

from onnxfuse.shrink.integer.mode import Quantized
from onnxfuse.shrink.integer.recipes import (
    DYNAMIC,
    FASTEST,
    FASTEST_CALIBRATED,
    FASTEST_PRODUCTS,
    FOUR_BITS,
    STATIC,
    Recipe,
)

__all__ = [
    "DYNAMIC",
    "FASTEST",
    "FASTEST_CALIBRATED",
    "FASTEST_PRODUCTS",
    "FOUR_BITS",
    "STATIC",
    "Quantized",
    "Recipe",
]
