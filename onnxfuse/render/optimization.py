"""A run of `optimize`: a summary for the terminal, and the whole report."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from onnxfuse.render.declines import decline_table
from onnxfuse.render.document import Chart, Document, Entries, Entry, Gallery, Section, Table, Tone
from onnxfuse.render.parity import parity_entries, parity_sections
from onnxfuse.render.runtimes import runs_on_entries
from onnxfuse.render.search import shrink_entries, shrink_sections
from onnxfuse.render.wording import (
    chart_rows,
    duration,
    first_few,
    largest_first,
    plural,
    size,
    tally,
    whole,
)
from onnxfuse.report.optimization import Gate, ModelStats, Report, is_version_note


def optimization_summary(report: Report, *, explain: bool = False) -> Document:
    faults = list(_fault_entries(report))
    if faults or (report.parity and report.parity.status == "failed"):
        # What a wrong model gained is of no interest.
        entries = [*(parity_entries(report.parity) if report.parity else ()), *faults]
    elif report.expected and report.expected.status == "failed":
        entries = list(parity_entries(report.expected))
    else:
        entries = list(_entries(report, "" if explain else "; --explain says why"))
    sections = [Section("", Entries(entries))]
    if explain:
        sections.append(Section("Declined", decline_table(report.declines)))
        sections.append(Section("Not checked alone", _unchecked_table(report)))
    return _document(report, sections)


def optimization_report(report: Report) -> Document:
    sections = [Section("", Entries([*_fault_entries(report), *_entries(report, "")]))]
    if report.before and report.after:
        sections += _charts(report.before, report.after)
    sections += [
        Section("Declined", decline_table(report.declines)),
        *(parity_sections(report.parity) if report.parity else ()),
        Section("Not checked alone", _unchecked_table(report)),
        *(shrink_sections(report.shrink) if report.shrink else ()),
        Section("Rules", _rule_table(report)),
        Section("One region for each rule", Gallery(report.examples)),
    ]
    return _document(report, sections)


def _document(report: Report, sections: list[Section]) -> Document:
    files = f"{report.input} → {report.output}" if report.output else report.input
    subject = f"{files} (target {report.target}, {report.provider})"
    return Document(subject, sections, report.verdict, tone_of(report))


def tone_of(report: Report) -> Tone:
    if any(each and each.status == "unchecked" for each in (report.parity, report.expected)):
        return "unproven"
    if report.exit_code:
        return "bad"
    return "good" if report.parity else "unproven"


def _entries(report: Report, decline_hint: str) -> Iterator[Entry]:
    if report.before and report.after:
        yield from _rule_entries(report, decline_hint)
        yield from _size_entries(report.before, report.after, report.saved_bytes)
    yield from (("Versions", note) for note in report.notes if is_version_note(note))
    yield from _search_entries(report)
    yield from gate_entries(report.gates)
    if checks := report.rewrite_checks:
        ran = f"{checks.checked:,} of {checks.total:,} checked alone"
        yield "Rewrites", f"{ran} ({checks.distinct:,} distinct)"
    for each in report.left_out:
        yield "Left out", f"{each.rule} at node '{each.node}': {each.detail}"
    if report.left_out:
        yield "Left out", "This is a fault in onnxfuse, so please report it."
    if report.parity:
        yield from parity_entries(report.parity)
    elif report.after and not report.exit_code:
        yield "Parity", "not checked (--no-verify)"
    if report.expected:
        yield "Expected", report.expected.message
        shown = report.parity.notes if report.parity else []
        yield from (("Note", note) for note in report.expected.notes if note not in shown)
    yield from runs_on_entries(report.runs_on)
    yield from (("Note", note) for note in report.notes if not is_version_note(note))
    yield from (("Try", suggestion) for suggestion in report.suggestions)


def gate_entries(gates: Iterable[Gate]) -> Iterator[Entry]:
    for gate in gates:
        result = "passed" if gate.passed else "FAILED"
        yield "Gate", f"{gate.name} {result}: wanted {gate.wanted}, found {gate.found}"


def _rule_entries(report: Report, decline_hint: str) -> Iterator[Entry]:
    yield "Fused", tally(report.fusions) or "nothing"
    if report.wrappers:
        yield "Wrappers", f"{tally(report.wrappers)}: the same nodes in a function, so no faster"
    if report.simplifications:
        yield "Simplified", plural(sum(report.simplifications.values()), "place")
    if report.declines:
        yield "Declined", plural(len(report.declines), "region") + decline_hint


def _size_entries(
    before: ModelStats, after: ModelStats, saved: Mapping[str, int]
) -> Iterator[Entry]:
    inlined = f"{before.inlined_nodes:,} → {after.inlined_nodes:,} once functions are inlined"
    yield "Nodes", f"{before.nodes:,} → {after.nodes:,} in the file, {inlined}"
    change = f" ({after.bytes / before.bytes - 1:+.1%})" if before.bytes else ""
    yield "Size", f"{size(before.bytes)} → {size(after.bytes)}{change}"
    if causes := [f"{size(count)} {cause}" for cause, count in largest_first(saved) if count]:
        yield "Saved", ", ".join(causes)
    versions = [
        f"{name} {old} → {new}"
        for name, old, new in (
            ("opset", before.opset, after.opset),
            ("IR", before.ir_version, after.ir_version),
        )
        if old != new
    ]
    if versions:
        yield "Versions", ", ".join(versions)


def _search_entries(report: Report) -> Iterator[Entry]:
    if report.shrink:
        yield from shrink_entries(report.shrink)
    for choice in report.tuning:
        times = ", ".join(f"{name} {duration(ms)}" for name, ms in choice.milliseconds.items())
        yield "Tuned", f"{choice.choice}: kept {choice.kept} ({times})"


def _fault_entries(report: Report) -> Iterator[Entry]:
    faults = report.rewrite_checks.faults if report.rewrite_checks else []
    lines = [f"{fault.rule} at {fault.node}: {fault.detail}" for fault in faults]
    yield from (("Wrong rule", line) for line in first_few(lines, 2))
    if rules := dict.fromkeys(fault.rule for fault in faults if fault.can_disable):
        yield "Avoid it", " ".join(f"--disable {rule}" for rule in rules)


def _unchecked_table(report: Report) -> Table:
    return decline_table(report.rewrite_checks.unchecked if report.rewrite_checks else [])


def _rule_table(report: Report) -> Table:
    rows = []
    for rule, count in largest_first(report.fusions):
        wrapped = report.wrappers.get(rule)
        kind = f"fusion; {plural(wrapped, 'wrapper')}, no faster" if wrapped else "fusion"
        rows.append([rule, whole(count), kind])
    rows += [[r, whole(n), "simplification"] for r, n in largest_first(report.simplifications)]
    return Table(["Rule", ">Applied", "Kind"], rows)


def _charts(before: ModelStats, after: ModelStats) -> list[Section]:
    sides = "Before", "After"
    ops = Chart("Op", sides, chart_rows(before.ops, after.ops), whole)
    parts = Chart("Part", sides, chart_rows(_byte_parts(before), _byte_parts(after)), size)
    return [Section("Ops", ops), Section("Bytes", parts)]


def _byte_parts(stats: ModelStats) -> dict[str, int]:
    weights = {f"{dtype} weights": count for dtype, count in stats.weight_bytes.items()}
    return {"all, on disk": stats.bytes, **weights}
