"""Which encodings each precision may choose from."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnxfuse.shrink.integer.blocks import EightBitBlocks, FourBitBlocks, MixedFourBitBlocks
from onnxfuse.shrink.integer.columns import Calibrated, MixedPerToken, OneScale, PerToken
from onnxfuse.shrink.integer.encoding import Encoding


@dataclass(frozen=True)
class Recipe:
    # For products, from the most exact on. Those that the runtimes lack are passed over.
    encodings: tuple[type[Encoding], ...]
    # Inputs are smoothed to suit this one, and the search measures it.
    usual: type[Encoding]
    # Convolutions are quantized if they are at least this share of the work.
    convolutions_from: float | None = None
    # Whether the error is spent where it saves bytes, and not time.
    for_size: bool = False


DYNAMIC = Recipe((EightBitBlocks, MixedPerToken, PerToken), PerToken)
STATIC = Recipe((Calibrated,), Calibrated, convolutions_from=0)
FOUR_BITS = Recipe(
    (EightBitBlocks, MixedPerToken, PerToken, MixedFourBitBlocks, FourBitBlocks),
    FourBitBlocks,
    for_size=True,
)
FASTEST = Recipe(
    (EightBitBlocks, MixedPerToken, PerToken, OneScale), PerToken, convolutions_from=0.1
)
FASTEST_PRODUCTS = replace(FASTEST, convolutions_from=None)
