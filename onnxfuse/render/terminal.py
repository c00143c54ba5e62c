"""A document as terminal text."""

from __future__ import annotations

import io

from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from onnxfuse.render.document import Chart, Document, Entries, Gallery, Plot, Table, Tone
from onnxfuse.render.wording import one_line, printable

VERDICT_STYLES: dict[Tone, str] = {
    "good": "bold green",
    "unproven": "bold yellow",
    "bad": "bold red",
    "neutral": "bold",
}
# Logs are searched line by line, so nothing is wrapped off a terminal.
UNWRAPPED = 100_000


def to_terminal(document: Document, *, width: int | None = None, colour: bool = False) -> str:
    console = Console(
        file=io.StringIO(),
        width=width or UNWRAPPED,
        height=25,  # rich honours the width only beside a height
        force_terminal=colour,
        color_system="standard" if colour else None,
    )

    def paragraph(heading: Text, *grids: Grid) -> str:
        with console.capture() as capture:
            if heading:
                console.print(heading, soft_wrap=True)
            for grid in grids:
                console.print(grid)
        return "\n".join(line.rstrip() for line in capture.get().splitlines())

    paragraphs = [paragraph(_text(document.subject, "bold"))]
    for section in document.filled_sections():
        if not isinstance(section.block, Gallery | Plot):
            paragraphs.append(paragraph(_text(section.title, "bold"), _grid(section.block)))
    paragraphs.append(paragraph(Text(one_line(document.verdict), VERDICT_STYLES[document.tone])))
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _text(text: str, style: str = "") -> Text:
    """rich reads markup and emoji codes in a str, but not in a Text."""
    return Text(printable(text), style)


def _grid(block: Entries | Table | Chart) -> Grid:
    grid = Grid.grid(padding=(0, 2))
    if isinstance(block, Entries):
        groups = block.grouped()
        labelled = any(groups)
        if labelled:
            grid.add_column(no_wrap=True)
        grid.add_column(overflow="fold")
        for label, lines in groups.items():
            body = Text("\n").join(map(_text, lines))
            grid.add_row(*([_text(label, "cyan")] if labelled else []), body)
        return grid
    table = block.as_table() if isinstance(block, Chart) else block
    for numeric in table.numeric:
        grid.add_column(justify="right" if numeric else "left", overflow="fold")
    grid.add_row(*(_text(title, "cyan") for title in table.titles))
    for row in table.rows:
        grid.add_row(*map(_text, row))
    return grid
