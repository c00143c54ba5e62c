"""`--precision auto`: the mixes that are worth a search."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress

from onnxfuse.errors import InputError
from onnxfuse.shrink.integer import Quantized
from onnxfuse.shrink.mode import Mode
from onnxfuse.shrink.precisions import BY_NAME, PRODUCTS_ONLY, Precision

# Products alone are tried too if their share of the work lies here.
_MIXED_WORK = (0.25, 0.9)
# Four bits have some fifty times the squared error of eight. With less room, few layers get them.
_ROOM_FOR_FOUR_BITS = 4


def mixes(
    open_mode: Callable[[Precision], Mode],
    room: Callable[[], float],
    *,
    calibrates: bool,
    is_sure: bool,
) -> Iterator[Mode]:
    """Each is opened once the one before has been searched.

    Four bits are tried only if the examples are enough to be sure of the budget, and if the last
    search had `room` for them.
    """
    first = None
    with suppress(InputError):  # Products alone need less, and will say what is lacking.
        first = open_mode(BY_NAME["auto"]) if calibrates else None
    has_convolutions = first is not None
    first = first or open_mode(PRODUCTS_ONLY)
    assert isinstance(first, Quantized)
    yield first
    if has_convolutions and _MIXED_WORK[0] < first.share_of_products < _MIXED_WORK[1]:
        yield open_mode(PRODUCTS_ONLY)
    if first.reads_more_than_it_computes and is_sure and room() >= _ROOM_FOR_FOUR_BITS:
        with suppress(InputError):
            yield open_mode(BY_NAME["int4"])
