"""Recipes for inputs that lie past the constants of two models."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, TypeVar

from onnxfuse.data.case import PARITY_RECIPES, Mark, Recipe
from onnxfuse.data.invented.landmarks import Landmarks
from onnxfuse.signature.decisions import GUARDS

Number = TypeVar("Number", int, float)

LONG = 130  # past the windows and block sizes of 64 and 128, which no constant need show
LONGEST_SQUARED = 4400  # where the work may grow with the square of the length
USUAL_LENGTH = 37
MOST_BOUNDS, MOST_BOUNDS_IF_COSTLY = 6, 2
MOST_LENGTHS = 4
# Few rows reach any one leaf of a tree. Where the batch is fixed, only more runs help.
ROWS_AT_THRESHOLDS, RUNS_AT_THRESHOLDS, RUNS_AT_UNSHARED = 512, 2, 24
FAR_INTEGERS = (9, 70_000, 1 << 40)  # other signs, then past 16 and 32 bits


def _base(costly: bool) -> Recipe:
    turn = 2 * len(PARITY_RECIPES)
    return Recipe(turn, 1, 7, 3, probe=True) if costly else Recipe(turn, 3, 9, 3, probe=True)


def _scaled(base: Recipe, scale: float) -> Recipe:
    return replace(base, scale=scale, purpose=f"values × {scale:.3g}")


def _shifted(base: Recipe, shift: float, scale: float) -> Recipe:
    return replace(base, shift=shift, scale=scale, purpose=f"values near {shift:.3g}")


def _planted(base: Recipe, guard: str) -> Recipe:
    return replace(base, planted=GUARDS[guard], purpose="NaN" if guard == "IsNaN" else "infinity")


def _unshared_first(own: set[Number], other: set[Number]) -> list[Number]:
    """A constant that only one model has is the likeliest difference. Then the largest come."""
    return sorted(own | other, key=lambda n: (n in own and n in other, -abs(n), n))


def value_probes(own: Landmarks, other: Landmarks, *, costly: bool) -> Iterator[Recipe]:
    base, bounds = _base(costly), _unshared_first(own.bounds, other.bounds)
    yield from _guard_probes(base, own, other)
    yield from _mark_probes(base, own.marks, other.marks, costly=costly)
    if costly:
        yield _scaled(base, 0.02)
        yield from [_scaled(base, 10)] if any(abs(bound) > 1 for bound in bounds) else []
        unshared = [bound for bound in bounds if bound in own.bounds ^ other.bounds]
        far = [bound for bound in unshared if abs(bound) > 10][:MOST_BOUNDS_IF_COSTLY]
        yield from (_scaled(base, 2 * abs(bound)) for bound in far)
        return
    yield from (_scaled(base, scale) for scale in (0.01, 1e-4, 10, 1e2, *[1e4] * bool(bounds)))
    yield replace(base, planted=(0.0,), purpose="zeros")
    for bound in bounds[:MOST_BOUNDS]:
        yield _scaled(base, 2 * abs(bound))
        yield _shifted(base, bound, abs(bound) / 4)
    if compared := tuple(_unshared_first(own.compared, other.compared)[:MOST_BOUNDS]):
        yield replace(base, planted=compared, reach=FAR_INTEGERS[0], purpose="values at its bounds")
    past_bounds = [int(4 * abs(bound)) for bound in bounds[:MOST_BOUNDS] if abs(bound) > 4]
    for reach in (*FAR_INTEGERS, *past_bounds):
        yield replace(base, reach=reach, purpose=f"integers up to ±{reach:,}")


def _guard_probes(base: Recipe, own: Landmarks, other: Landmarks) -> Iterator[Recipe]:
    """Kernels pass NaN on in their own ways, so it is fed only where the models' guards differ."""
    yield from (_planted(base, form) for form in GUARDS if own.guards[form] != other.guards[form])
    if own.guards_rows and not other.guards_rows and own.softmaxes == other.softmaxes > 0:
        yield replace(base, padding="total", purpose="a row that is masked in full")


def _mark_probes(
    base: Recipe, own: set[Mark], other: set[Mark], *, costly: bool
) -> Iterator[Recipe]:
    def ordered(marks: Iterable[Mark]) -> tuple[Mark, ...]:
        return tuple(sorted(marks, key=repr))  # NaN has no order as a number.

    centres = [ordered(mark for mark in side if mark.spread) for side in (own, other)]
    for marks in dict.fromkeys(filter(None, centres)):
        yield replace(base, marks=marks, purpose="values near the model's offsets")
    if all(mark.spread for mark in own | other):
        return
    unshared = {mark for mark in own ^ other if not mark.spread}
    columns = {mark[:3] for mark in unshared}
    # Half of the runs stay on the thresholds that only one model has.
    pools = [ordered(own | other)]
    pools += [ordered(unshared | {m for m in own | other if m[:3] not in columns})] * bool(unshared)
    many = replace(base, batch=base.batch if costly else ROWS_AT_THRESHOLDS)
    for run in range(RUNS_AT_UNSHARED if unshared and not costly else RUNS_AT_THRESHOLDS):
        marks = pools[run % len(pools)]
        yield replace(many, turn=base.turn + 2 * run, marks=marks, purpose="values at thresholds")


def row_probes(rows: Sequence[int]) -> Iterator[list[Recipe]]:
    """Inputs that read these rows of a table, as indices or as positions."""
    base = _base(costly=True)
    if rows:
        yield [replace(base, rows=tuple(rows), purpose="the rows in which two tables differ")]
    if lengths := sorted({row + 1 for row in rows if USUAL_LENGTH < row + 1 < LONGEST_SQUARED}):
        yield [replace(base, long=(0, size), purpose="long") for size in reversed(lengths)]


def length_probes(
    own: Landmarks, other: Landmarks, *, costly: bool, stride: int, has_cache: bool
) -> Iterator[list[Recipe]]:
    """For each dimension, long inputs from the longest down. The first that runs is enough."""
    marks = own.lengths ^ other.lengths
    if not costly:
        marks = own.lengths | other.lengths | own.cuts | other.cuts
    # A mark may count the input's own positions, or those that are left after its strides.
    marks |= {mark * stride for mark in marks}
    if own.may_be_quadratic or other.may_be_quadratic or costly:
        marks = {mark for mark in marks if mark < LONGEST_SQUARED * (1 if costly else stride) - 64}
    dimensions: list[int | Literal["batch", "past"]] = ["past"] if has_cache else []
    if not costly:
        dimensions += [*range(MOST_LENGTHS), "batch"]
    elif not has_cache:
        dimensions += [0, 1] if marks else [0]
    for which in dimensions:
        sizes = _long_sizes(marks if which != "batch" else (m for m in marks if m <= 1024))
        base = replace(_base(costly=True), length=5 if which in ("past", "batch") else 7)
        yield [replace(base, long=(which, size), purpose="long") for size in sizes]
    if own.loops != other.loops and own.has_softmax and other.has_softmax:
        # One of them may attend row by row, which only long rows of unequal lengths are sure of.
        padded = replace(_base(costly=True), batch=3, padding="right", purpose="long")
        yield [replace(padded, long=(0, size)) for size in _long_sizes(())]


def _long_sizes(marks: Iterable[int]) -> list[int]:
    """Past each of the largest marks, then at it, in case the original ends there."""
    ordered = sorted(marks, reverse=True)
    sizes = {size for mark in ordered[:8] for size in (mark + min(max(mark // 8, 3), 64), mark)}
    return sorted((n for n in sizes | {LONG, 64, 48} if n > USUAL_LENGTH), reverse=True)


def search_recipes(landmarks: Landmarks, *, costly: bool) -> list[Recipe]:
    """Each pushes conditions another way, for a branch or an output that has not been reached."""
    base = Recipe(0, 2, 6, 3)
    bounds = _unshared_first(landmarks.bounds, set())[:MOST_BOUNDS]
    lengths = [n + side for n in sorted(landmarks.lengths)[:MOST_BOUNDS] for side in (0, 1)]
    recipes = [
        _shifted(base, 3.0, 1.0),
        _shifted(base, -3.0, 1.0),
        *(_shifted(base, bound + side, 0.1) for bound in bounds for side in (1, -1)),
        *(replace(base, length=n) for n in lengths if n <= 1025),
        *(replace(base, batch=n) for n in lengths if n <= 17),
        *(_scaled(base, scale) for scale in (30.0, 0.01, 0.0)),
        replace(base, batch=1, length=1),
        replace(base, reach=FAR_INTEGERS[1], purpose="far integers"),
    ]
    for size in (1e2, 1e3, 1e4, 1e6):
        far = replace(base, probe=True)
        recipes += [
            _scaled(far, size),
            _shifted(far, size, size / 4),
            _shifted(far, -size, size / 4),
        ]
    recipes += (_planted(replace(base, probe=True), form) for form in landmarks.guards)
    numbered = [replace(each, turn=n) for n, each in enumerate(recipes, len(PARITY_RECIPES))]
    if costly:
        return [replace(each, batch=1) for each in numbered[:2]]
    # An inner condition counts only while the outer ones hold, so flags are all on, then all off.
    return [*numbered, *(replace(each, flags=on) for on in (True, False) for each in numbered)]
