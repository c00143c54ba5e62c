"""The commands on a folder: a row for each model, and in a report all that each one found."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from onnxfuse.errors import plural
from onnxfuse.render.declines import decline_table
from onnxfuse.render.document import Document, Entries, Entry, Section, Table, Tone
from onnxfuse.render.inspection import inspection_report
from onnxfuse.render.optimization import (
    gate_entries,
    optimization_report,
    optimization_summary,
    tone_of,
)
from onnxfuse.render.parity import TONES, parity_entries, parity_report
from onnxfuse.render.program import program_entries
from onnxfuse.render.wording import size, tally, whole
from onnxfuse.report.folders import FolderReport
from onnxfuse.report.inspection import Inspection
from onnxfuse.report.optimization import Report
from onnxfuse.report.parity import Parity

# The lines of a model's own summary that the folder's table cannot hold.
_TOLD = (
    "Fused",
    "Wrappers",
    "Declined",
    "Speed",
    "Budget",
    "Pruned",
    "Precision",
    "Gate",
    "Left out",
    "Generated",
)
_REMARKS = ("Runs on", "Note", "Try")
_MOST_LINKS = 50


def folder_documents(report: FolderReport, *, explain: bool) -> tuple[Document, Document]:
    """The report and the summary of `optimize`."""
    rows = [_optimized_row(name, each) for name, each in report.models.items()]
    table = Section("", Table(["Model", ">Fused", ">Nodes", ">Size", "Parity"], rows))
    own = [*gate_entries(report.gates), *(("Note", note) for note in report.notes)]
    if report.links:
        names = ", ".join(report.links[:_MOST_LINKS])
        if more := report.links[_MOST_LINKS:]:
            names += f", and {len(more):,} more that a JSON report lists"
        own.insert(0, ("Links", f"These lead outside the input, and stay links: {names}"))
    if report.written:
        own.insert(0, ("Copied", f"{plural(len(report.copied), 'other file')}, unchanged"))
    lines = {name: list(_lines(each, explain)) for name, each in report.models.items()}
    first = next(iter(lines.values()), [])
    shared = [e for e in first if e[0] in _REMARKS and all(e in each for each in lines.values())]
    summary = [table]
    private, public = (program_entries(report.program, is_private=each) for each in (True, False))
    for name, entries in lines.items():
        summary.append(Section(name, Entries([each for each in entries if each not in shared])))
        if explain:
            summary.append(
                Section(f"{name}: declined", decline_table(report.models[name].declines))
            )
    summary.append(Section("All models", Entries([*private, *own, *shared])))
    whole_report = [table, Section("", Entries([*public, *own]))]
    whole_report += _by_model({k: optimization_report(v) for k, v in report.models.items()})
    tones = {tone_of(each) for each in report.models.values()}
    tone: Tone = "unproven" if "unproven" in tones else "bad" if report.exit_code else "good"
    subject = f"{report.input} → {report.output}" if report.output else report.input
    return (
        Document(subject, whole_report, report.verdict, tone),
        Document(subject, summary, report.verdict, tone),
    )


def _optimized_row(name: str, report: Report) -> list[str]:
    parity = report.parity.status if report.parity else "stopped" if report.exit_code else "not run"
    if not (report.before and report.after):
        return [name, "", "", "", parity]
    before, after = report.before, report.after
    nodes = f"{before.inlined_nodes:,} → {after.inlined_nodes:,}"
    sizes = f"{size(before.bytes)} → {size(after.bytes)}"
    return [name, whole(sum(report.fusions.values())), nodes, sizes, parity]


def _lines(report: Report, explain: bool) -> Iterator[Entry]:
    block = optimization_summary(report, explain=explain).sections[0].block
    assert isinstance(block, Entries)
    return (each for each in block.rows if report.exit_code or each[0] in (*_TOLD, *_REMARKS))


def parity_documents(
    found: Mapping[str, Parity], overall: Parity, original: str, candidate: str
) -> tuple[Document, Document]:
    """The report and the summary of `verify`."""
    rows = [[name, each.status, each.message] for name, each in found.items()]
    table = Section("", Table(["Model", "Result", "Finding"], rows))
    missed = (
        Section(name, Entries(list(parity_entries(each))))
        for name, each in found.items()
        if each.status != "passed"
    )
    details = _by_model({name: parity_report(each, "", "") for name, each in found.items()})
    subject, verdict = (
        f"{candidate} against {original}",
        f"{overall.status.title()}: {overall.message}",
    )
    private, public = (
        Section("", Entries(list(program_entries(overall.program, is_private=each))))
        for each in (True, False)
    )
    return (
        Document(subject, [table, public, *details], verdict, TONES[overall.status]),
        Document(subject, [table, private, *missed], verdict, TONES[overall.status]),
    )


def inspection_documents(folder: str, found: Mapping[str, Inspection]) -> tuple[Document, Document]:
    """The report and the summary of `inspect`."""
    rows = [
        [name, whole(each.stats.inlined_nodes), size(each.stats.bytes), tally(each.fusions)]
        for name, each in found.items()
    ]
    table = Section("", Table(["Model", ">Nodes", ">Size", "Would fuse"], rows))
    details = _by_model({name: inspection_report(each) for name, each in found.items()})
    verdict = f"{plural(len(found), 'model')}; name one, or use --report, to see more."
    return (
        Document(folder, [table, *details], f"{plural(len(found), 'model')}."),
        Document(folder, [table], verdict),
    )


def _by_model(documents: Mapping[str, Document]) -> Iterable[Section]:
    for name, document in documents.items():
        for each in document.sections:
            yield Section(f"{name}: {each.title}" if each.title else name, each.block)
