"""A scatter plot, as SVG for the HTML report's style sheet."""

from __future__ import annotations

import math
from html import escape

from onnxfuse.render.document import Plot
from onnxfuse.render.wording import printable

WIDTH, HEIGHT, LEFT, BOTTOM, MARGIN = 560, 300, 56, 44, 16
_MOST_TICKS = 6


def plot_svg(plot: Plot) -> str:
    across = _ticks(max(plot.limit, *(point.x for point in plot.rows)))
    up = _ticks(max(point.y for point in plot.rows))
    floor, right = HEIGHT - BOTTOM, WIDTH - MARGIN

    def x(value: float) -> float:
        return LEFT + (right - LEFT) * value / across[-1]

    def y(value: float) -> float:
        return floor - (floor - MARGIN) * value / up[-1]

    parts = [
        f'<path d="M{LEFT} {MARGIN}V{floor}H{right}"/>',
        f'<path class="limit" d="M{x(plot.limit):.0f} {MARGIN}V{floor}"/>',
        *(_text(x(each), floor + 16, f"{each:g}") for each in across),
        *(_text(LEFT - 18, y(each) + 4, f"{each:g}") for each in up),
        _text((LEFT + right) / 2, HEIGHT - 6, plot.across),
        f'<g transform="rotate(-90)">{_text(-(floor + MARGIN) / 2, 12, plot.up)}</g>',
    ]
    for point in plot.rows:
        place = f'cx="{x(point.x):.0f}" cy="{y(point.y):.0f}"'
        parts.append(f'<circle class="{escape(point.mark)}" {place} r="5"/>')
        shift = 8 + 4 * len(point.label)
        parts.append(_text(x(point.x) + shift, y(point.y) + 4, point.label))
    title = escape(printable(f"{plot.up} against {plot.across.lower()}"))
    return (
        f'<svg class="plot" role="img" aria-label="{title}" width="{WIDTH}" '
        f'viewBox="0 0 {WIDTH + MARGIN} {HEIGHT}">{"".join(parts)}</svg>'
        "<p><small>The dashed line is the budget, and the coloured point was kept. "
        "The speed of a hollow point is estimated.</small></p>"
    )


def _ticks(largest: float) -> list[float]:
    """Round numbers from 0 to just past `largest`."""
    least = 1.05 * largest / (_MOST_TICKS - 1)
    unit = 10.0 ** math.floor(math.log10(least))
    step = next(unit * each for each in (1, 2, 5, 10) if unit * each >= least)
    return [index * step for index in range(math.ceil(1.05 * largest / step) + 1)]


def _text(x: float, y: float, text: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}">{escape(printable(text))}</text>'
