"""A run of `optimize`: a summary for the terminal, and the whole report."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnxfuse.errors import plural
from onnxfuse.render.declines import decline_table
from onnxfuse.render.document import Chart, Document, Entries, Entry, Gallery, Section, Table, Tone
from onnxfuse.render.parity import parity_entries, parity_sections
from onnxfuse.render.program import program_entries
from onnxfuse.render.runtimes import runs_on_entries
from onnxfuse.render.search import shrink_entries, shrink_sections, speed_entries
from onnxfuse.render.wording import (
    chart_rows,
    duration,
    first_few,
    largest_first,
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
    elif report.program and not report.program.passed:
        entries = []
    else:
        entries = list(_entries(report, in_full=explain))
    entries[:0] = program_entries(report.program, is_private=True)
    sections = [Section("", Entries(entries))]
    if explain:
        sections.append(Section("Declined", decline_table(report.declines)))
        sections.append(Section("Not checked alone", _unchecked_table(report)))
    return _document(report, sections)


def optimization_report(report: Report) -> Document:
    entries = [*program_entries(report.program, is_private=False), *_fault_entries(report)]
    sections = [Section("", Entries([*entries, *_entries(report, in_full=True)]))]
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


def _entries(report: Report, *, in_full: bool) -> Iterator[Entry]:
    """What was gained and paid comes first. `in_full` adds what a user cannot act on."""
    shrink, parity = report.shrink, report.parity
    checked = list(parity_entries(parity, in_full=in_full)) if parity else []
    notes = [each for each in checked if each[0] == "Note"]
    checked = [each for each in checked if each not in notes]
    if shrink:
        yield from speed_entries(shrink)
        yield from _size_entries(report, in_full=in_full)
        yield from checked
        yield from shrink_entries(shrink, in_full=in_full)
    if report.before and report.after and (in_full or not (shrink and shrink.is_lossy)):
        yield from _rule_entries(report, report.before, report.after, in_full=in_full)
    yield from () if shrink else _size_entries(report, in_full=in_full)
    for choice in report.tuning:
        times = ", ".join(f"{name} {duration(ms)}" for name, ms in choice.milliseconds.items())
        place = f", in {choice.timed_in}" if choice.timed_in else ""
        yield "Tuned", f"{choice.choice}: kept {choice.kept} ({times}{place})"
    yield from gate_entries(report.gates)
    if in_full and (checks := report.rewrite_checks):
        ran = f"{checks.checked:,} of {checks.total:,} checked alone"
        yield "Rewrites", f"{ran} ({checks.distinct:,} distinct)"
    for each in report.left_out:
        yield "Left out", f"{each.rule} at node '{each.node}': {each.detail}"
    if report.left_out:
        yield "Left out", "This is a fault in onnxfuse, so please report it."
    yield from () if shrink else checked
    if not parity and report.after and not report.exit_code:
        yield "Parity", "not checked (--no-verify)"
    if report.expected:
        yield "Expected", report.expected.message
        notes += (("Note", note) for note in report.expected.notes)
    yield from _version_entries(report, in_full=in_full)
    yield from runs_on_entries(report.runs_on)
    notes += (("Note", note) for note in report.notes if not is_version_note(note))
    yield from dict.fromkeys(notes)
    yield from (("Try", suggestion) for suggestion in report.suggestions)


def gate_entries(gates: Iterable[Gate]) -> Iterator[Entry]:
    for gate in gates:
        result = "passed" if gate.passed else "FAILED"
        yield "Gate", f"{gate.name} {result}: wanted {gate.wanted}, found {gate.found}"


def _rule_entries(
    report: Report, before: ModelStats, after: ModelStats, *, in_full: bool
) -> Iterator[Entry]:
    yield "Fused", tally(report.fusions) or "nothing"
    if report.wrappers:
        yield "Wrappers", f"{tally(report.wrappers)}: the same nodes in a function, so no faster"
    if in_full and report.simplifications:
        yield "Simplified", plural(sum(report.simplifications.values()), "place")
    if report.declines:
        hint = "" if in_full else "; --explain says why"
        yield "Declined", plural(len(report.declines), "region") + hint
    inlined = f"{before.inlined_nodes:,} → {after.inlined_nodes:,} once functions are inlined"
    yield "Nodes", f"{before.nodes:,} → {after.nodes:,} in the file, {inlined}"


def _size_entries(report: Report, *, in_full: bool) -> Iterator[Entry]:
    if (before := report.before) and (after := report.after):
        change = f" ({after.bytes / before.bytes - 1:+.1%})" if before.bytes else ""
        yield "Size", f"{size(before.bytes)} → {size(after.bytes)}{change}"
        saved = largest_first(report.saved_bytes) if in_full else []
        if causes := [f"{size(count)} {cause}" for cause, count in saved if count]:
            yield "Saved", ", ".join(causes)


def _version_entries(report: Report, *, in_full: bool) -> Iterator[Entry]:
    """`--opset` can hold the opset back. The IR version only follows, as `Runs on` tells."""
    if in_full and (before := report.before) and (after := report.after):
        pairs = ("opset", before.opset, after.opset), ("IR", before.ir_version, after.ir_version)
        if versions := [f"{name} {old} → {new}" for name, old, new in pairs if old != new]:
            yield "Versions", ", ".join(versions)
    changes = (note for note in report.notes if is_version_note(note))
    yield from (("Versions", note) for note in changes if in_full or "opset was" in note)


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
