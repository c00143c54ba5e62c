"""A drawing of a graph region, as SVG for the HTML report's style sheet."""

from __future__ import annotations

from html import escape

from rich.cells import cell_len

from onnxfuse.render.layout import Slot, lay_out
from onnxfuse.render.wording import clip, printable
from onnxfuse.report.optimization import Drawing

BOX_HEIGHT, LAYER_HEIGHT, MARGIN = 22, 42, 4
# Labels are set in a 12px monospace font, so their width is known without measuring.
CHARACTER_WIDTH, PADDING, LONGEST_LABEL = 7.3, 16, 28


def to_svg(drawing: Drawing, description: str) -> str:
    names = [printable(label) for label in drawing.labels]
    labels = [clip(name, LONGEST_LABEL) for name in names]
    layout = lay_out(drawing, [cell_len(label) * CHARACTER_WIDTH + PADDING for label in labels])
    width = layout.width + 2 * MARGIN
    height = (layout.layers - 1) * LAYER_HEIGHT + BOX_HEIGHT + 2 * MARGIN
    boxes = [
        _box(slot, label, name, "input" if index < drawing.inputs else "op")
        for index, (slot, label, name) in enumerate(zip(layout.boxes, labels, names, strict=True))
    ]
    return (
        f'<svg role="img" aria-label="{escape(printable(description))}" width="{width:.0f}" '
        f'viewBox="{-MARGIN} {-MARGIN} {width:.0f} {height}">'
        f"{''.join(map(_edge, layout.routes))}{''.join(boxes)}</svg>"
    )


def _box(slot: Slot, label: str, name: str, kind: str) -> str:
    top = slot.layer * LAYER_HEIGHT
    return (
        f'<g class="{kind}"><title>{escape(name)}</title>'
        f'<rect x="{slot.x - slot.width / 2:.0f}" y="{top}" width="{slot.width:.0f}" '
        f'height="{BOX_HEIGHT}" rx="{11 if kind == "input" else 4}"/>'
        f'<text x="{slot.x:.0f}" y="{top + 15}">{escape(label)}</text></g>'
    )


def _edge(route: list[Slot]) -> str:
    x, y = route[0].x, route[0].layer * LAYER_HEIGHT + BOX_HEIGHT
    steps = [f"M{x:.0f} {y}"]
    for slot in route[1:]:
        top = slot.layer * LAYER_HEIGHT
        middle = (y + top) // 2
        # The straight part ends under the reader's box, or runs down the edge's lane.
        steps.append(f"C{x:.0f} {middle} {slot.x:.0f} {middle} {slot.x:.0f} {top}v{BOX_HEIGHT}")
        x, y = slot.x, top + BOX_HEIGHT
    return f'<path d="{"".join(steps)}"/>'
