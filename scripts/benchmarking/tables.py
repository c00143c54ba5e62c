"""The benchmark's figures as the tables of docs/benchmarks.md."""

import statistics
from collections.abc import Callable
from pathlib import Path

from markdown_table import table_head, table_row, write_section

from benchmarking.figures import OWN_INPUT, TOOLS, Figures, cases, ceiling, speedups


def write_tables(results: Figures, page: Path) -> None:
    write_section(page, "benchmark", tables(results))


def tables(results: Figures) -> str:
    tools = [tool for tool in TOOLS if any(tool in s["tools"] for s in results.values())]
    parts = [setting(results, tools)]
    for threads in sorted({case["threads"] for s in results.values() for case in s["cases"]}):
        parts.append(f"### Speed over the original, {threads} thread{'s' * (threads > 1)}")
        parts.append(speed_table(results, tools, threads))
    results = {name: s for name, s in results.items() if s["cases"][0]["input"] != OWN_INPUT}
    for title, cell in (
        ("Attention blocks fused", fused_cell),
        ("Largest relative L2 error of any output", error_cell),
        ("Each tool's own CPU time and peak memory, imports included", cost_cell),
    ):
        parts += [f"### {title}", tool_table(results, tools, cell)]
    return "\n\n".join(parts)


def setting(results: Figures, tools: list[str]) -> str:
    def distinct(key: str) -> str:
        return " and ".join(sorted({subject[key] for subject in results.values()}))

    versions = {
        f"{tool} {run['version']}": None
        for tool in tools
        for subject in results.values()
        if "version" in (run := subject["tools"].get(tool, {}))
    }
    machine = f"Measured on {distinct('machine')}, with onnxruntime {distinct('onnxruntime')}."
    return f"{machine} Tools: {', '.join(versions)}."


def absent(subject: Figures, tool: str) -> str:
    return "fails" if tool in subject["failures"] else ""


def speed_table(results: Figures, tools: list[str], threads: int) -> str:
    profiled = any(ceiling(case) for _, case in cases(results, threads))
    headers = ["Model", "Input", "Original, ms", *tools, *["Ceiling"] * profiled, "Rounds"]
    lines = [table_head(headers, text_columns=2)]
    for name, case in cases(results, threads):
        speeds, original = speedups(case), case["ms"]["original"]
        cells = [f"{speeds[t]:.2f}" if t in speeds else absent(results[name], t) for t in tools]
        if profiled:
            cells.append(f"{limit:.2f}" if (limit := ceiling(case)) else "")
        median = f"{statistics.median(original):.1f}"
        lines.append(table_row([name, case["input"], median, *cells, len(original)]))
    return "\n".join(lines)


def tool_table(results: Figures, tools: list[str], cell: Callable[[Figures, str], str]) -> str:
    rows = [table_row([name, *(cell(s, tool) for tool in tools)]) for name, s in results.items()]
    return "\n".join([table_head(["Model", *tools]), *rows])


def fused_cell(subject: Figures, tool: str) -> str:
    if tool in subject["failures"] or tool not in subject["fused"]:
        return absent(subject, tool)
    return f"{subject['fused'][tool]}/{subject['blocks']}"


def error_cell(subject: Figures, tool: str) -> str:
    errors = [case["errors"][tool] for case in subject["cases"] if tool in case["errors"]]
    if tool in subject["failures"] or not errors:
        return absent(subject, tool)
    return f"{max(errors):.0e}" if max(errors) else "0"


def cost_cell(subject: Figures, tool: str) -> str:
    run = subject["tools"].get(tool)
    if not run or "failure" in run:
        return absent(subject, tool)
    return f"{run['cpu_seconds']:.1f} s, {run['peak_bytes'] / 1e6:.0f} MB"
