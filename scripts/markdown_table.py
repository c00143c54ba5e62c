"""Markdown tables for the docs."""

from collections.abc import Iterable, Sequence


def table_row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def table_head(headers: Sequence[str], text_columns: int = 1) -> str:
    rule = ["---"] * text_columns + ["--:"] * (len(headers) - text_columns)
    return f"{table_row(headers)}\n{table_row(rule)}"
