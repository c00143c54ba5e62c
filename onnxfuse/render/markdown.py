"""A document as GitHub-flavoured Markdown, for a job summary or a review comment."""

from __future__ import annotations

import re
from collections.abc import Iterable

from onnxfuse.render.document import Chart, Document, Entries, Gallery, Plot, Table, Tone
from onnxfuse.render.wording import one_line, printable

MARKS: dict[Tone, str] = {"good": "✅ ", "unproven": "⚠️ ", "bad": "❌ ", "neutral": ""}
# Longer tables start folded, so that a job summary stays short.
OPEN_ROWS = 12
MEANINGFUL = re.compile(
    r"""[\\`*\[\]<>|~&$#@]
    | (?<![^\W_])_ | _(?![^\W_])    # inside a word, an underscore means nothing
    | :(?=\S) | (?<=www)\.          # emoji codes and bare links
    """,
    re.VERBOSE | re.IGNORECASE,
)


def to_markdown(document: Document) -> str:
    verdict = f"{MARKS[document.tone]}**{escape(one_line(document.verdict))}**"
    parts = [f"## onnxfuse: {escape(document.subject)}", verdict if document.verdict else ""]
    for section in document.filled_sections():
        block = section.block
        if isinstance(block, Gallery | Plot):
            continue
        if section.title:
            parts.append(f"### {escape(section.title)}")
        if isinstance(block, Entries):
            parts.append(_entries(block))
        else:
            parts.append(_table(block.as_table() if isinstance(block, Chart) else block))
    return "\n\n".join(filter(None, parts)) + "\n"


def escape(text: str) -> str:
    return MEANINGFUL.sub(r"\\\g<0>", printable(text))


def _entries(entries: Entries) -> str:
    return "\n".join(
        f"- **{escape(label)}:** {'<br>'.join(map(escape, lines))}"
        for label, lines in entries.grouped().items()
    )


def _table(table: Table) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    rule = line("--:" if numeric else "---" for numeric in table.numeric)
    rows = [line(map(escape, row)) for row in table.rows]
    text = "\n".join([line(map(escape, table.titles)), rule, *rows])
    if len(rows) <= OPEN_ROWS:
        return text
    return f"<details><summary>{len(rows)} rows</summary>\n\n{text}\n\n</details>"
