"""Orders the steps that a search can take, and tells how many the budget will bear."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from onnxfuse.shrink.items import Form, Item, Selection

# The strain that the search aims at, so that its next file is likely to stay below 1.
AIM = 0.92

# The squared error that each item causes in its probed form.
Harm = Mapping[Item, float]


@dataclass(frozen=True)
class Step:
    item: Item
    form: Form
    harm: float  # the squared error that the step adds
    price: float  # the same for each unit of gain


def steps_by_price(harm: Harm) -> list[Step]:
    """Every move of one item to its next form, the least error for its gain first.

    Independent errors add in squares, so each prefix is near the best selection of its error.
    """
    steps = []
    for item, squared in harm.items():
        gain = noise = price = 0.0
        for form in item.forms:
            added = squared * max(form.noise**2 - noise**2, 0)
            price = max(price, added / (form.gain - gain))
            steps.append(Step(item, form, added, price))
            gain, noise = form.gain, form.noise
    return sorted(steps, key=lambda step: step.price)


def taken(steps: Iterable[Step]) -> Selection:
    return {step.item: step.form for step in steps}


def gain_of(selection: Selection) -> float:
    return sum(form.gain for form in selection.values())


def harm_of(selection: Selection, harm: Harm) -> float:
    return sum(harm[item] * form.noise**2 for item, form in selection.items())


def cheapest_part(steps: Sequence[Step], share: float) -> Sequence[Step]:
    """The first steps that reach this share of the gain."""
    least = share * gain_of(taken(steps))
    counts = (count for count in range(1, len(steps)) if gain_of(taken(steps[:count])) >= least)
    return steps[: next(counts, len(steps))]


def coarse_forms(item: Item) -> Sequence[Form]:
    """Those after the first that has half the gain. They add far more error than gain."""
    enough = (n for n, form in enumerate(item.forms, 1) if 2 * form.gain >= item.forms[-1].gain)
    return item.forms[next(enough) :]


def bearable(points: Iterable[tuple[float, float]], guess: float, floor: float = 0.0) -> float:
    """The harm at which the aim should be met, given the harm and the strain of some files.

    `guess` is the harm that fills the budget, until a file shows better. `floor` is the strain of
    a file without any step.
    """

    def own(strain: float) -> float:
        return math.sqrt(max(strain**2 - floor**2, (strain / 4) ** 2))

    usable = [(total, strain) for total, strain in points if total and 0 < strain < math.inf]
    below = max((point for point in usable if point[1] <= 1), default=None)
    above = min((p for p in usable if p[1] > 1 and p[0] > (below or (0,))[0]), default=None)
    if below and above:
        along = math.log(own(AIM) / own(below[1])) / math.log(own(above[1]) / own(below[1]))
        return float(below[0] * (above[0] / below[0]) ** along)
    total, strain = below or above or (guess, 1)
    return total * (own(AIM) / own(strain)) ** 2
