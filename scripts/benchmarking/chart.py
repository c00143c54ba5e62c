"""The README's chart: our speed and the best peer's, on one thread."""

from html import escape
from pathlib import Path

from benchmarking.figures import OURS, Figures, cases, speedups
from benchmarking.peers import PEERS

LABEL_WIDTH, PANEL_WIDTH, BAR_SPACE, ROW_HEIGHT, TOP = 200, 300, 250, 30, 76
OUR_COLOUR, PEER_COLOUR = "#0969da", "#9aa5b1"


def write_chart(results: Figures, path: Path) -> None:
    speeds = {(name, case["input"].split()[-1]): speedups(case) for name, case in cases(results, 1)}
    if not speeds:
        return
    names = list(dict.fromkeys(name for name, _ in speeds))
    names.sort(key=lambda name: -speeds.get((name, "large"), {}).get(OURS, 0))
    scale = BAR_SPACE / max([1, *(speed for found in speeds.values() for speed in found.values())])
    width, height = LABEL_WIDTH + 2 * PANEL_WIDTH, TOP + ROW_HEIGHT * len(names) + 24
    parts = [
        f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>',
        text(16, 26, "Speed over the original in onnxruntime, one CPU thread", 'font-weight="600"'),
        bar(width - 230, 17, 12, OUR_COLOUR, OURS),
        bar(width - 130, 17, 12, PEER_COLOUR, "fastest peer"),
    ]
    for row, name in enumerate(names):
        parts.append(text(LABEL_WIDTH - 10, TOP + row * ROW_HEIGHT + 15, name, 'text-anchor="end"'))
    for column, label in enumerate(("large", "small")):
        left = LABEL_WIDTH + column * PANEL_WIDTH
        parts.append(text(left, TOP - 14, f"{label.title()} input"))
        line = f"M{left + scale:.0f} {TOP - 6}V{height - 24}"
        parts.append(f'<path d="{line}" stroke="#1f2328" stroke-dasharray="2 3" opacity=".5"/>')
        parts.append(text(left + scale, height - 10, "original", 'text-anchor="middle"'))
        for row, name in enumerate(names):
            parts += bar_pair(left, TOP + row * ROW_HEIGHT, speeds.get((name, label), {}), scale)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="system-ui, sans-serif" font-size="12" fill="#1f2328">\n'
        + "\n".join(parts)
        + "\n</svg>\n",
        encoding="utf-8",
    )


def bar_pair(left: float, top: float, speeds: dict[str, float], scale: float) -> list[str]:
    best_peer = max((speed for tool, speed in speeds.items() if tool in PEERS), default=None)
    return [
        bar(left, top + offset, speed * scale, colour, f"{speed:.2f}")
        for offset, speed, colour in (
            (0, speeds.get(OURS), OUR_COLOUR),
            (12, best_peer, PEER_COLOUR),
        )
        if speed is not None
    ]


def bar(x: float, y: float, length: float, colour: str, label: str) -> str:
    shape = f'<rect x="{x}" y="{y}" width="{length:.1f}" height="11" fill="{colour}"/>'
    halo = 'font-size="11" stroke="#fff" stroke-width="3" paint-order="stroke"'
    return shape + text(x + length + 5, y + 9.5, label, halo)


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {attributes}>{escape(words)}</text>'
