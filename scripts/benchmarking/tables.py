"""The figures of the exact outputs as the tables of docs/benchmarks.md."""

from pathlib import Path

from markdown_table import table_head, table_row, write_section

from benchmarking.figures import OURS, OWN_INPUT, TOOLS, Figures, ceiling, speedups
from benchmarking.peers import PEERS


def write_tables(results: Figures, page: Path) -> None:
    def distinct(key: str) -> str:
        return " and ".join(sorted({subject[key] for subject in results.values()}))

    setting = f"Measured on {distinct('machine')}, with onnxruntime {distinct('onnxruntime')}."
    counts = sorted({case["threads"] for each in results.values() for case in each["cases"]})
    tables = [tool_table(results), *(speed_table(results, threads) for threads in counts)]
    write_section(page, "benchmark", "\n\n".join([setting, *tables]))


def speed_table(results: Figures, threads: int) -> str:
    """A cell has a figure for each input."""

    def figures(case: Figures) -> tuple[float | None, ...]:
        speeds = speedups(case)
        peers = (speed for tool, speed in speeds.items() if tool in PEERS)
        return speeds.get(OURS), max(peers, default=None), ceiling(case)

    title = f"Speed on {threads} thread{'s' * (threads > 1)}"
    lines = [table_head([title, OURS, "Fastest peer", "Ceiling"])]
    for name, subject in results.items():
        own = [figures(case) for case in subject["cases"] if case["threads"] == threads]
        columns = zip(*own, strict=True)
        cells = (", ".join(f"{each:.2f}" if each else "none" for each in c) for c in columns)
        lines.append(table_row([name, *cells]))
    return "\n".join(lines)


def tool_table(results: Figures) -> str:
    """Each model of the corpus counts once, without flags."""
    corpus = [
        subject
        for name, subject in results.items()
        if subject["cases"][0]["input"] != OWN_INPUT and " --" not in name
    ]
    headers = ["Attention blocks fused", "Largest L2 error", "CPU seconds", "Peak MB"]
    lines = [table_head(["Tool, on the corpus", *headers])]
    for tool in TOOLS:
        tried = [each for each in corpus if tool in each["tools"]]
        if not (done := [each for each in tried if tool not in each["failures"]]):
            continue
        runs = [each["tools"][tool] for each in done]
        failures = f", which fails on {len(tried) - len(done)}" * (len(done) < len(tried))
        cells = [
            f"{tool} {runs[0]['version']}{failures}",
            sum(each["fused"][tool] for each in done),
            f"{max(case['errors'][tool] for each in done for case in each['cases']):.0e}",
            f"{sum(run['cpu_seconds'] for run in runs):.0f}",
            f"{max(run['peak_bytes'] for run in runs) / 1e6:.0f}",
        ]
        lines.append(table_row(cells))
    return "\n".join(lines)
