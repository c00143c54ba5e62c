"""A document as one HTML page that needs no other file and runs no script."""

from __future__ import annotations

import html
from collections.abc import Sequence
from importlib.resources import files

from onnxfuse.errors import plural
from onnxfuse.render.document import Block, Chart, Document, Entries, Plot, Table
from onnxfuse.render.plot import plot_svg
from onnxfuse.render.svg import to_svg
from onnxfuse.render.wording import one_line, printable
from onnxfuse.report.optimization import Drawing, Example
from onnxfuse.version import __version__

SERIES_COLOURS = 4
PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>onnxfuse: {subject}</title>
<style>{style}</style>
</head>
<body>
<header><p>onnxfuse {version}</p><h1>{subject}</h1></header>
<main>
<p class="verdict {tone}">{verdict}</p>
{sections}
</main>
</body>
</html>
"""


def to_html(document: Document) -> str:
    sections = [
        f"<section>{_tag('h2', section.title) if section.title else ''}"
        f"{_block(section.block)}</section>"
        for section in document.filled_sections()
    ]
    return PAGE.format(
        subject=_escape(document.subject),
        style=files("onnxfuse.render").joinpath("report.css").read_text(encoding="utf-8"),
        version=__version__,
        tone=document.tone,
        verdict=_escape(one_line(document.verdict)),
        sections="\n".join(sections),
    )


def _escape(text: str) -> str:
    return html.escape(printable(text))


def _tag(name: str, text: str, css_class: str = "") -> str:
    attribute = f' class="{css_class}"' if css_class else ""
    return f"<{name}{attribute}>{_escape(text)}</{name}>"


def _block(block: Block) -> str:
    if isinstance(block, Entries):
        return _entries(block)
    if isinstance(block, Table):
        return _table(block)
    if isinstance(block, Chart):
        return _chart(block)
    if isinstance(block, Plot):
        return plot_svg(block)
    return "\n".join(map(_example, block.rows))


def _entries(entries: Entries) -> str:
    terms = [
        _tag("dt", label) + "".join(_tag("dd", line) for line in lines)
        for label, lines in entries.grouped().items()
    ]
    return f"<dl>{''.join(terms)}</dl>"


def _table(table: Table) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        pairs = zip(cells, table.numeric, strict=True)
        return f"<tr>{''.join(_tag(tag, c, 'number' if n else '') for c, n in pairs)}</tr>"

    body = "\n".join(row("td", cells) for cells in table.rows)
    return f"<table><thead>{row('th', table.titles)}</thead><tbody>{body}</tbody></table>"


def _chart(chart: Chart) -> str:
    longest = max(value for _, values in chart.rows for value in values) or 1

    def bar(series: int, value: float) -> str:
        return (
            f'<dd class="series{series % SERIES_COLOURS}" title="{_escape(chart.series[series])}">'
            f'<i style="width:{value / longest:.1%}"></i>{_escape(chart.format(value))}</dd>'
        )

    legend = "".join(
        _tag("span", name, f"series{index % SERIES_COLOURS}")
        for index, name in enumerate(chart.series)
    )
    rows = "\n".join(
        f"<div>{_tag('dt', label)}{''.join(bar(*entry) for entry in enumerate(values))}</div>"
        for label, values in chart.rows
    )
    return f'<p class="legend">{legend}</p><dl class="chart">{rows}</dl>'


def _example(example: Example) -> str:
    def figure(side: str, drawing: Drawing) -> str:
        caption = f"{side.title()}: {plural(len(drawing.labels) - drawing.inputs, 'node')}"
        picture = to_svg(drawing, f"{example.rule}, {side}")
        return f'<figure class="{side}">{_tag("figcaption", caption)}{picture}</figure>'

    heading = f"<h3>{_escape(example.rule)} {_tag('small', f'at {example.node}')}</h3>"
    pair = figure("before", example.before) + figure("after", example.after)
    return f'<article>{heading}<div class="pair">{pair}</div></article>'
