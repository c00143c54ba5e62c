"""What `bench` measured."""

from __future__ import annotations

from onnxfuse.errors import plural
from onnxfuse.render.document import Chart, Document, Entries, Section, Table
from onnxfuse.render.wording import chart_rows, duration, whole
from onnxfuse.report.timing import Benchmark, CaseTiming, Timing

OPS_IN_SUMMARY = 10


def timing_summary(benchmark: Benchmark) -> Document:
    return timing_report(benchmark, OPS_IN_SUMMARY)


def timing_report(benchmark: Benchmark, op_limit: int | None = None) -> Document:
    own = f"onnxruntime {benchmark.onnxruntime_version}"
    runtimes = dict.fromkeys(case.runtime or own for case in benchmark.cases) or [own]
    sections = []
    for case in benchmark.cases:
        place = f", in {case.runtime}" if len(runtimes) > 1 else ""
        sections.append(Section(f"Input: {case.label}{place}", _timing_table(case)))
        sections.append(Section("Time by op", _op_chart(case, op_limit)))
    sections.append(Section("", Entries([("Note", note) for note in benchmark.notes])))
    threads = plural(benchmark.threads, "thread") if benchmark.threads else "default threads"
    subject = f"{' and '.join(runtimes)}, {benchmark.provider}, {threads}"
    return Document(subject, sections, _verdict(benchmark))


def _timing_table(case: CaseTiming) -> Table:
    headers = ["Model", ">Median", ">p95", ">Load", ">Runs"]
    rows = [
        [t.model, *map(duration, (t.median_ms, t.p95_ms, t.load_ms)), whole(t.runs)]
        for t in case.timings
    ]
    if len(rows) > 1:
        headers += [">Speedup", ">95% interval"]
        rows[0] += ["", ""]
        for row, t in zip(rows[1:], case.timings[1:], strict=True):
            row += [f"{t.speedup:.2f}×", f"{t.speedup_low:.2f} to {t.speedup_high:.2f}"]
    return Table(headers, rows)


def _op_chart(case: CaseTiming, limit: int | None) -> Chart:
    rows = chart_rows(*({op.op_type: op.ms for op in timing.ops} for timing in case.timings))
    if limit is not None and len(rows) > limit + 1:
        rest = [sum(times) for times in zip(*(row[1] for row in rows[limit:]), strict=True)]
        rows[limit:] = [(f"{len(rows) - limit} others", rest)]
    return Chart("Op", [timing.model for timing in case.timings], rows, duration)


def _verdict(benchmark: Benchmark) -> str:
    if not benchmark.cases:
        return "Nothing was timed."
    first, *others = zip(*(case.timings for case in benchmark.cases), strict=True)
    if not others:
        medians = [duration(ms) for ms in sorted(t.median_ms for t in first)]
        return f"{first[0].model} takes {_span(medians)}."
    return f"Against {first[0].model}: {'; '.join(map(_comparison, others))}."


def _comparison(timings: tuple[Timing, ...]) -> str:
    if all(t.speedup_low <= 1 <= t.speedup_high for t in timings):
        return f"{timings[0].model} is as fast, within noise"
    speeds = [f"{speedup:.2f}" for speedup in sorted(t.speedup for t in timings)]
    return f"{timings[0].model} runs at {_span(speeds)} times the speed"


def _span(figures: list[str]) -> str:
    return figures[0] if figures[0] == figures[-1] else f"{figures[0]} to {figures[-1]}"
