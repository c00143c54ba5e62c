"""One figure for each budget, and for a miss its worst example and what to try."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxfuse.render.document import Entry, Section, Table
from onnxfuse.report.parity import Figure, headline


def budget_entries(figures: Sequence[Figure]) -> Iterator[Entry]:
    shown, is_one = headline(figures), len({each.output for each in figures}) == 1
    missed = [each for each in shown if not each.passed]
    for each in missed or shown:
        flag = (
            f"{each.flag}{' (default)' * each.is_default}{'' if is_one else f' on {each.output}'}"
        )
        where = f" in {each.runtime}" if each.runtime else ""
        yield "Budget" if each.passed else "Missed", f"{flag}{where}: {each.wording}"
    for each in missed[:1]:
        yield "Worst", each.worst
        yield "Try", _advice(each)


def _advice(missed: Figure) -> str:
    if missed.is_default:
        return (
            f"a limit of your own in place of {missed.flag}, or --output-kind "
            f"{missed.output}=unused if nothing reads that output."
        )
    return (
        f"`onnxfuse optimize --precision auto {missed.flag}` on the original, which searches for a "
        "file within that budget."
    )


def figure_sections(figures: Sequence[Figure]) -> Iterator[Section]:
    rows = [
        [
            each.output + (f" in {each.runtime}" if each.runtime else ""),
            each.wording,
            each.flag or "",
            "" if each.flag is None else "passed" if each.passed else "failed",
            each.worst,
        ]
        for each in figures
    ]
    if any(each.flag for each in figures):
        yield Section("Figures", Table(["Output", "Figure", "Budget", "Result", "Worst on"], rows))
