"""The outcome of `--precision`, and the steps of its search."""

from __future__ import annotations

import math
from collections.abc import Iterator

from onnxfuse.render.document import Entry, Plot, Point, Section, Table
from onnxfuse.render.wording import figure, first_few, size
from onnxfuse.report.optimization import SearchStep, Shrink


def speed_entries(shrink: Shrink) -> Iterator[Entry]:
    if shrink.speedup is not None and shrink.exact_speedup is not None:
        exact = f", and {shrink.exact_speedup:.2f}x without --precision" if shrink.narrowed else ""
        where = f"{_place(shrink)}, on {shrink.timed_on}"
        yield "Speed", f"{shrink.speedup:.2f}x the original's{exact}{where}"


def _place(shrink: Shrink) -> str:
    return f", in {shrink.timed_in}" if shrink.timed_in else ""


def shrink_entries(shrink: Shrink, *, in_full: bool) -> Iterator[Entry]:
    wider = f"; {len(shrink.kept_wide):,} did not get the narrowest form" * bool(shrink.kept_wide)
    unmeasured = "; the error was not measured" if math.isnan(shrink.error) else ""
    yield "Precision", f"{shrink.precision}: {shrink.narrowed:,} narrowed{wider}{unmeasured}"
    if in_full and shrink.kept_wide:
        kept = [f"{name} ({form})" for name, form in shrink.kept_wide.items()]
        yield "Kept wider", ", ".join(first_few(kept))


def _percent(share: float) -> str:
    return f"{math.floor(1000 * share + 1e-9) / 10:g}%"


def shrink_sections(shrink: Shrink) -> Iterator[Section]:
    if shrink.exact_speedup is not None:
        points = [Point("exact", 0, shrink.exact_speedup, "chosen" if not shrink.narrowed else "")]
        points += [
            Point(str(number), step.budget_used, step.speedup, _mark(step))
            for number, step in enumerate(shrink.steps, 1)
            if step.speedup is not None and math.isfinite(step.budget_used)
        ]
        plot = Plot("Error, as a share of the budget", "Speed over the original", points, limit=1)
        yield Section(f"Speed against error{_place(shrink)}", plot)
    headers = [">Step", ">Narrowed", ">Size", ">Error", ">Top-1", ">Cosine", ">Speed", "Outcome"]
    rows = [[str(number), *_cells(step)] for number, step in enumerate(shrink.steps, 1)]
    yield Section("Steps of the search", Table(headers, rows))
    yield Section("Kept wider", Table(["Weight or node", "Form"], list(shrink.kept_wide.items())))


def _mark(step: SearchStep) -> str:
    return "chosen" if step.kept else "" if step.timed else "estimated"


def _cells(step: SearchStep) -> list[str]:
    speed = f"{step.speedup:.2f}x{'' if step.timed else ' (estimated)'}" if step.speedup else ""
    return [
        f"{step.narrowed:,}",
        size(step.bytes),
        figure(step.error),
        "" if step.top1 is None else _percent(step.top1),
        "" if step.least_cosine is None else f"{step.least_cosine:.4f}",
        speed,
        "kept" if step.kept else "within the budget" if step.passed else "over the budget",
    ]
