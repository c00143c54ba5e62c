"""Which encodings each precision may choose from."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnxfuse.runtimes.target import Target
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
    # Whether a layer stays in float where the runtimes have no faster form for it.
    only_if_faster: bool = False

    def suited_to(self, target: Target) -> Recipe:
        """Without the encodings that are slow there, unless the user asked for just those."""
        fast = tuple(each for each in self.encodings if not target.slow_at(each.form))
        if self.for_size or not (fast or self.only_if_faster):
            return self
        return replace(self, encodings=fast)


DYNAMIC = Recipe((EightBitBlocks, MixedPerToken, PerToken), PerToken)
STATIC = Recipe((Calibrated,), Calibrated, convolutions_from=0)
FOUR_BITS = Recipe(
    (EightBitBlocks, MixedPerToken, PerToken, MixedFourBitBlocks, FourBitBlocks),
    FourBitBlocks,
    for_size=True,
)
FASTEST = Recipe(
    (EightBitBlocks, MixedPerToken, PerToken, OneScale),
    PerToken,
    convolutions_from=0.1,
    only_if_faster=True,
)
FASTEST_PRODUCTS = replace(FASTEST, convolutions_from=None)
FASTEST_CALIBRATED = replace(FASTEST, encodings=(Calibrated,), usual=Calibrated)
