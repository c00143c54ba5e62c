"""The outcome of `--precision`, and the steps of its search."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

from onnxfuse.errors import plural
from onnxfuse.render.document import Chart, Entry, Plot, Point, Section, Table
from onnxfuse.render.wording import figure, first_few, size
from onnxfuse.report.optimization import Pruning, SearchStep, Shrink

_MOST_REASONS = 8


def _lost(share: float | None) -> float | None:
    return None if share is None else 1 - share


# For each field of a budget: what a step loses in its terms.
_FIGURES: dict[str, tuple[str, Callable[[SearchStep], Any]]] = {
    "max_error": ("Relative L2 error", lambda step: step.error),
    "min_top1": ("Share of the answers that change", lambda step: _lost(step.top1)),
    "min_cosine": ("One minus the least cosine", lambda step: _lost(step.least_cosine)),
    "min_order": ("Share of the pairs that change their order", lambda step: _lost(step.order)),
}


def speed_entries(shrink: Shrink) -> Iterator[Entry]:
    if shrink.speedup is not None and shrink.exact_speedup is not None:
        exact = f", and {shrink.exact_speedup:.2f}x for the exact output" * shrink.is_lossy
        where = f"{_place(shrink)}, on {shrink.timed_on}"
        yield "Speed", f"{shrink.speedup:.2f}x the original's{exact}{where}"


def _place(shrink: Shrink) -> str:
    return f", in {shrink.timed_in}" if shrink.timed_in else ""


def shrink_entries(shrink: Shrink, *, in_full: bool) -> Iterator[Entry]:
    wider = f"; {len(shrink.kept_wide):,} did not get the narrowest form" * bool(shrink.kept_wide)
    unmeasured = "; the error was not measured" if math.isnan(shrink.error) else ""
    if shrink.pruning:
        yield from _pruning_entries(shrink.pruning, in_full=in_full)
    if shrink.precision != "none":
        yield "Precision", f"{shrink.precision}: {shrink.narrowed:,} narrowed{wider}{unmeasured}"
    if in_full and shrink.kept_wide:
        kept = [f"{name} ({form})" for name, form in shrink.kept_wide.items()]
        yield "Kept wider", ", ".join(first_few(kept))


def _pruning_entries(pruning: Pruning, *, in_full: bool) -> Iterator[Entry]:
    parts = []
    for unit in dict.fromkeys(each.unit for each in pruning.layers):
        own = [each for each in pruning.layers if each.unit == unit]
        parts.append(f"{sum(e.after for e in own):,} of {sum(e.before for e in own):,} {unit}")
    if pruning.work_kept < 1:
        gone = sum(not each.after for each in pruning.layers)
        dropped = f", with {plural(gone, 'sublayer')} gone" * bool(gone)
        work = f"{pruning.work_kept:.0%} of the multiplications"
        yield "Pruned", f"kept {' and '.join(parts)}{dropped}: {work}"
    if in_full:
        reasons = Counter(pruning.declined.values())
        for reason, count in reasons.most_common(_MOST_REASONS):
            first = next(name for name, own in pruning.declined.items() if own == reason)
            more = f" and {count - 1:,} more" * (count > 1)
            yield "Not pruned", f"the inputs of {first}{more}: {reason}"


def _percent(share: float) -> str:
    return f"{math.floor(1000 * share + 1e-9) / 10:g}%"


def shrink_sections(shrink: Shrink) -> Iterator[Section]:
    if shrink.exact_speedup is not None:
        yield Section(f"Speed against error{_place(shrink)}", _plot(shrink, shrink.exact_speedup))
    headers = [">Step", ">Work", ">Narrowed", ">Size", ">Error", ">Top-1", ">Cosine", ">Speed"]
    rows = [[str(number), *_cells(step)] for number, step in enumerate(shrink.steps, 1)]
    steps = Table([*headers, "Outcome"], rows)
    yield Section("Steps of the search", steps if shrink.pruning else steps.without("Work"))
    if pruning := shrink.pruning:
        bars = [(f"{e.name} ({e.unit})", [e.after / e.before]) for e in pruning.layers]
        yield Section("What each layer kept", Chart("Reader", ["Kept"], bars, _percent))
        widths = [[e.name, e.unit, f"{e.before:,}", f"{e.after:,}"] for e in pruning.layers]
        yield Section("Widths", Table(["Reader", "Unit", ">Before", ">After"], widths))
        yield Section("Not pruned", Table(["Reader", "Reason"], list(pruning.declined.items())))
    yield Section("Kept wider", Table(["Weight or node", "Form"], list(shrink.kept_wide.items())))


def _plot(shrink: Shrink, exact: float) -> Plot:
    """Across lies the budget's own figure, where it has just one, with its limit."""
    limits = {name: n for name in _FIGURES if (n := getattr(shrink, name)) is not None}
    loss: Callable[[SearchStep], Any] = attrgetter("budget_used")
    across, limit = "Error, as a share of the budget", 1.0
    if len(limits) == 1:
        ((name, stated),) = limits.items()
        label, own = _FIGURES[name]
        if (own_limit := stated if name == "max_error" else 1 - stated) and all(
            own(step) is not None for step in shrink.steps
        ):
            across, limit, loss = label, own_limit, own
    points = [Point("exact", 0, exact, "" if shrink.is_lossy else "chosen")]
    points += [
        Point(str(number), loss(step), step.speedup, _mark(step))
        for number, step in enumerate(shrink.steps, 1)
        if step.speedup is not None and math.isfinite(loss(step))
    ]
    return Plot(across, "Speed over the original", points, limit)


def _mark(step: SearchStep) -> str:
    return "chosen" if step.kept else "" if step.timed else "estimated"


def _cells(step: SearchStep) -> list[str]:
    speed = f"{step.speedup:.2f}x{'' if step.timed else ' (estimated)'}" if step.speedup else ""
    return [
        "" if step.work_kept is None else f"{step.work_kept:.0%}",
        f"{step.narrowed:,}",
        size(step.bytes),
        figure(step.error),
        "" if step.top1 is None else _percent(step.top1),
        "" if step.least_cosine is None else f"{step.least_cosine:.4f}",
        speed,
        "kept" if step.kept else "within the budget" if step.passed else "over the budget",
    ]
