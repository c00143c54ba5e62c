"""The budget benchmark's figures as the tables of docs/shrinking.md, and the README's chart."""

from collections.abc import Sequence
from pathlib import Path

from markdown_table import table_head, table_row, write_section

from benchmarking.chart import Bar, Series, write_panels
from benchmarking.figures import Figures

EXACT, BUDGETED, PEER = "exact", "budgeted", "peer"
DOCS = Path(__file__).resolve().parents[2] / "docs"
SERIES = {
    EXACT: Series("exact", "#80b8f5"),
    BUDGETED: Series("--precision auto", "#0969da"),
    PEER: Series("onnxruntime's quantizer", "#9aa5b1"),
}


def write_budget_docs(targets: Sequence[Figures], corpus: Sequence[Figures], machine: str) -> None:
    page = DOCS / "shrinking.md"
    write_section(page, "targets", f"Measured on {machine}.\n\n{table(targets, with_flags=True)}")
    write_section(page, "auto", table(corpus, with_flags=False))
    rows = {
        row["name"]: [bar(row[name]) for name in SERIES]
        for row in sorted(corpus, key=lambda row: -row[BUDGETED].get("speed", 0))
    }
    panels = {"The error is that of the first output, on inputs that no tool was given": rows}
    write_panels(panels, list(SERIES.values()), DOCS / "budgets.svg")


def bar(figures: Figures) -> Bar | None:
    if "speed" not in figures:
        return None
    return Bar(figures["speed"], f", {quality(figures)}" if "error" in figures else "")


def quality(figures: Figures) -> str:
    if "top1" in figures:
        return f"top-1 {figures['top1']:.1%}"
    return "another shape" if figures["error"] == float("inf") else f"error {figures['error']:.3f}"


def table(rows: Sequence[Figures], *, with_flags: bool) -> str:
    names = ["Model", "Flags"] if with_flags else ["Model"]
    headers = [*names, "Exact", "Budgeted", "Peer", "Ours, unseen", "Peer, unseen", "Size", "CPU s"]
    lines = [table_head(headers, text_columns=len(names))]
    for row in rows:
        ours, peer = row[BUDGETED], row[PEER]
        cells = [row["name"], f"`{row['flags'].removeprefix('--precision ')}`"][: len(names)]
        cells += [
            f"{row[each]['speed']:.2f}" if "speed" in row[each] else "fails" for each in SERIES
        ]
        cells += [quality(each) if "error" in each else "" for each in (ours, peer)]
        cells += (
            [f"{ours['size']:.3f}", f"{ours['cpu_seconds']:.0f}"] if "size" in ours else [""] * 2
        )
        lines.append(table_row(cells))
    return "\n".join(lines)
