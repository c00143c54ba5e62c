"""Markdown tables for the docs."""

from collections.abc import Iterable, Sequence
from pathlib import Path


def table_row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def table_head(headers: Sequence[str], text_columns: int = 1) -> str:
    rule = ["---"] * text_columns + ["--:"] * (len(headers) - text_columns)
    return f"{table_row(headers)}\n{table_row(rule)}"


def write_section(page: Path, name: str, content: str) -> None:
    """Replace what stands between the page's two markers of this name."""
    text, (start, end) = page.read_text("utf-8"), (f"<!-- {name}:{e} -->" for e in ("start", "end"))
    if start not in text or end not in text:
        raise SystemExit(f"{page} lacks the markers {start} and {end}")
    before, after = text.partition(start)[0], text.partition(end)[2]
    page.write_text(f"{before}{start}\n{content}\n{end}{after}", "utf-8")
