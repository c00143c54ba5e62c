"""Bar charts of speed on one thread."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

from benchmarking.figures import OURS, OWN_INPUT, Figures, cases, speedups
from benchmarking.peers import PEERS

WIDTH, LABEL_WIDTH, TOP, BAR_HEIGHT = 800, 200, 96, 12
# The longest bar takes this share of its panel, and leaves the rest to its label.
LONGEST = 0.76


@dataclass(frozen=True)
class Series:
    name: str
    colour: str


@dataclass(frozen=True)
class Bar:
    speed: float
    remark: str = ""


Panel = Mapping[str, Sequence[Bar | None]]  # for each model, a bar of each series


def write_chart(results: Figures, path: Path) -> None:
    """Our exact speed and the fastest peer's."""
    panels: dict[str, dict[str, list[Bar | None]]] = {"Large input": {}, "Small input": {}}
    sized = (each for each in cases(results, 1) if each[1]["input"] != OWN_INPUT)
    for name, case in sorted(sized, key=lambda c: -speedups(c[1]).get(OURS, 0)):
        speeds = speedups(case)
        best_peer = max((speed for tool, speed in speeds.items() if tool in PEERS), default=None)
        bars = [Bar(speed) if speed else None for speed in (speeds.get(OURS), best_peer)]
        panels[f"{case['input'].split()[-1].title()} input"][name] = bars
    if any(panels.values()):
        write_panels(panels, [Series(OURS, "#0969da"), Series("fastest peer", "#9aa5b1")], path)


def write_panels(panels: Mapping[str, Panel], series: Sequence[Series], path: Path) -> None:
    names = list(dict.fromkeys(name for panel in panels.values() for name in panel))
    speeds = [b.speed for panel in panels.values() for bars in panel.values() for b in bars if b]
    panel_width, row_height = (WIDTH - LABEL_WIDTH) // len(panels), BAR_HEIGHT * len(series) + 8
    scale, height = LONGEST * panel_width / max(1, *speeds), TOP + row_height * len(names) + 24
    tops = {name: TOP + row * row_height for row, name in enumerate(names)}
    parts = [
        f'<rect width="{WIDTH}" height="{height}" rx="6" fill="#fff"/>',
        text(16, 26, "Speed over the original in onnxruntime, one CPU thread", 'font-weight="600"'),
    ]
    right = WIDTH
    for each in reversed(series):
        right -= 36 + 6 * len(each.name)
        parts.append(bar(right, 40, 12, each.colour, each.name))
    for name, top in tops.items():
        parts.append(text(LABEL_WIDTH - 10, top + row_height // 2, name, 'text-anchor="end"'))
    for column, (title, panel) in enumerate(panels.items()):
        left = LABEL_WIDTH + column * panel_width
        parts.append(text(left, TOP - 14, title))
        line = f"M{left + scale:.0f} {TOP - 6}V{height - 24}"
        parts.append(f'<path d="{line}" stroke="#1f2328" stroke-dasharray="2 3" opacity=".5"/>')
        parts.append(text(left + scale, height - 10, "original", 'text-anchor="middle"'))
        for name, bars in panel.items():
            for place, (each, own) in enumerate(zip(series, bars, strict=True)):
                if own:
                    top, label = tops[name] + place * BAR_HEIGHT, f"{own.speed:.2f}{own.remark}"
                    parts.append(bar(left, top, own.speed * scale, each.colour, label))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" '
        'font-family="system-ui, sans-serif" font-size="12" fill="#1f2328">\n'
        + "\n".join(parts)
        + "\n</svg>\n",
        encoding="utf-8",
    )


def bar(x: float, y: float, length: float, colour: str, label: str) -> str:
    shape = f'<rect x="{x}" y="{y}" width="{length:.1f}" height="11" fill="{colour}"/>'
    halo = 'font-size="11" stroke="#fff" stroke-width="3" paint-order="stroke"'
    return shape + text(x + length + 5, y + 9.5, label, halo)


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {attributes}>{escape(words)}</text>'
