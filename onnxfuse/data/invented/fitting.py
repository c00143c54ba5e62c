"""Solves for sizes that a model accepts, from the numbers in its refusals."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from onnxfuse.data.invented.shapes import Fit
from onnxfuse.run.failure import Failure

Fits = Mapping[str, Fit]

LARGEST_SIZE = 1 << 16
MOST_NUMBERS = 12
# The elements of an input that a Reshape asks for outright, as for an image that comes in flat.
LARGEST_RESHAPED = 1 << 25
_RESHAPE = re.compile(r"Input shape:\{([\d,]*)\}, requested shape:\{([-\d,]*)\}")


def solve_sizes(
    attempt: Callable[[Fits], Failure | bool],
    known: Fits,
    sizes: Mapping[str, int],
    weight_sizes: Iterable[int],
    runs: int,
) -> Fits | None:
    """Changes one dimension at a time, and goes on from each change that moves the refusal.

    `attempt` gives the refusal, or True if the model ran, or False if there was nothing to run.
    """
    if not isinstance(first := attempt(known), Failure):
        return None
    seen, from_weights = {_place(first)}, sorted(size for size in weight_sizes if size > 1)
    searches = [_changes(known, first, sizes, from_weights)]
    while searches and runs:
        if (fits := next(searches[-1], None)) is None:
            searches.pop()
        elif (result := attempt(fits)) is True:
            return fits
        elif isinstance(result, Failure):
            runs -= 1
            if _place(result) not in seen:
                seen.add(_place(result))
                searches.append(_changes(fits, result, sizes, from_weights))
    return None


def _place(failure: Failure) -> str:
    return f"{failure.node} {re.sub(r'[0-9]+', '', failure.message)}"


def _changes(
    fits: Fits, failure: Failure, sizes: Mapping[str, int], from_weights: list[int]
) -> Iterator[Fits]:
    yield from _filling_the_reshape(fits, failure, sizes)
    named = [n for n in _numbers(failure) if n not in sizes.values()]
    # The last axes are the likeliest to hold features, which weights fix.
    for numbers in (named[:MOST_NUMBERS], [2, 1, *from_weights][:MOST_NUMBERS]):
        for number in numbers:
            for symbol, size in reversed(list(sizes.items())):
                old = fits.get(symbol, Fit())
                for fit in _readings(number, size, old):
                    yield {**fits, symbol: fit}
            for fit in _readings(number, max(sizes.values(), default=0), Fit()):
                yield {**fits, **dict.fromkeys(sizes, fit)}


def _filling_the_reshape(fits: Fits, failure: Failure, sizes: Mapping[str, int]) -> Iterator[Fits]:
    """For each dimension, the least size at which a Reshape gets the elements that it asks for."""
    if not (found := _RESHAPE.search(failure.text)):
        return
    given, wanted = ([int(n) for n in text.split(",") if n] for text in found.groups())
    needed = math.prod(size for size in wanted if size > 0)
    for symbol, size in reversed(list(sizes.items())):
        size = fits[symbol].nearest(size) if symbol in fits else size
        # The Reshape may come after a step that changed the size, so it need not divide.
        others = math.prod(given) // size if size and math.prod(given) % size == 0 else 1
        unit = needed // math.gcd(needed, others)
        if unit > 1:
            yield {**fits, symbol: Fit(unit) if -1 in wanted else Fit(unit, unit)}


def _readings(number: int, size: int, old: Fit) -> Iterator[Fit]:
    """A number may be the most that a dimension can be, or what it is a multiple of."""
    if number < size:
        yield Fit(old.unit, number)
    if 1 < (unit := math.lcm(old.unit, number)) <= LARGEST_SIZE:
        yield Fit(unit, max(old.most, unit))
    yield Fit(number, number)
    if old.unit > LARGEST_SIZE // number or math.gcd(old.unit, number) > 1:
        # So many of the pieces that a Reshape makes, such as the channels of an image.
        yield Fit(old.unit * number, old.unit * number)


def _numbers(failure: Failure) -> list[int]:
    text = re.sub(r"Name:'[^']*'", "", failure.text)
    numbers = [int(each) for each in re.findall(r"(?<![\w.])\d{1,9}\b", text)]
    shapes = [re.findall(r"(?<![-\d])[1-9]\d{0,8}", each) for each in re.findall(r"\{.*?\}", text)]
    products = [math.prod(map(int, shape)) for shape in shapes]
    # An index range is given by its last index, and a square by its area.
    numbers += [*products, *(n + 1 for n in numbers), *(math.isqrt(n) for n in numbers)]
    return [n for n in dict.fromkeys(numbers) if 1 < n <= LARGEST_SIZE]
