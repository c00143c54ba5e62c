"""`--precision auto`: the mixes that are worth a search, and which of their results to keep."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from onnxfuse.errors import InputError
from onnxfuse.report.timing import Timing
from onnxfuse.shrink.integer import Quantized
from onnxfuse.shrink.mode import Mode
from onnxfuse.shrink.precisions import BY_NAME, PRODUCTS_ONLY, Precision

# Products alone are tried too if their share of the work lies here.
_MIXED_WORK = (0.25, 0.9)
# A smaller gain is not worth any error.
_LEAST_GAIN = 1.05


def mixes(open_mode: Callable[[Precision], Mode], *, calibrates: bool) -> Iterator[Mode]:
    """Each is opened once the one before has been searched."""
    first = None
    with suppress(InputError):  # Products alone need less, and will say what is lacking.
        first = open_mode(BY_NAME["auto"]) if calibrates else None
    has_convolutions = first is not None
    first = first or open_mode(PRODUCTS_ONLY)
    assert isinstance(first, Quantized)
    yield first
    if has_convolutions and _MIXED_WORK[0] < first.share_of_products < _MIXED_WORK[1]:
        yield open_mode(PRODUCTS_ONLY)
    if first.reads_more_than_it_computes:
        with suppress(InputError):
            yield open_mode(BY_NAME["int4"])


def fastest(exact: Timing, results: Sequence[Timing], on_prompt: Sequence[Timing]) -> int | None:
    """The number of the result to keep. None if none is clearly faster than the exact output.

    `on_prompt` starts with the exact output. What speeds up a step must not slow down a prompt.
    """
    clear = (
        number
        for number, each in enumerate(results)
        if each.speedup_low > exact.speedup_high and each.speedup > _LEAST_GAIN * exact.speedup
        if on_prompt[number + 1].speedup_high >= on_prompt[0].speedup_low
    )
    return max(clear, key=lambda number: results[number].speedup, default=None)
