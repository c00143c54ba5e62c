"""What `inspect` found."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxfuse.errors import plural
from onnxfuse.render.declines import decline_table
from onnxfuse.render.document import Chart, Document, Entries, Entry, Section, Table
from onnxfuse.render.runtimes import runs_on_entries
from onnxfuse.render.wording import chart_rows, scaled, size, tally, whole
from onnxfuse.report.inspection import Cost, Inspection, TensorInfo


def inspection_summary(found: Inspection) -> Document:
    return _document(found, Section("Ops", Entries([("", tally(found.stats.ops) or "none")])))


def inspection_report(found: Inspection) -> Document:
    chart = Chart("Op", ["Nodes"], chart_rows(found.stats.ops), whole)
    return _document(found, Section("Ops", chart))


def _document(found: Inspection, ops: Section) -> Document:
    sections = [
        Section("", Entries(list(_entries(found)))),
        Section("Inputs", _tensor_table(found.inputs)),
        Section("Outputs", _tensor_table(found.outputs)),
        ops,
        Section("Largest weights", _tensor_table(found.largest_weights)),
        Section("Cost of one run", Entries(list(_cost_entries(found.cost)))),
        Section("Would be declined", decline_table(found.declines)),
    ]
    declined = f"; would decline {plural(len(found.declines), 'region')}" if found.declines else ""
    verdict = f"Would fuse {tally(found.fusions) or 'nothing'}{declined}."
    return Document(found.model, sections, verdict)


def _entries(found: Inspection) -> Iterator[Entry]:
    stats = found.stats
    opsets = ", ".join(f"{domain or 'ai.onnx'} {n}" for domain, n in found.opsets.items())
    yield "Opsets", f"{opsets} (IR {stats.ir_version})"
    inlined = f"{stats.inlined_nodes:,} once functions are inlined"
    yield "Nodes", f"{stats.nodes:,} in the file, {inlined}"
    yield "Size", size(stats.bytes)
    yield from runs_on_entries(found.runs_on)


def _cost_entries(cost: Cost) -> Iterator[Entry]:
    if cost.dims:
        yield "At", ", ".join(f"{name}={length}" for name, length in cost.dims.items())
    if cost.assumed_dims:
        yield "At", f"{', '.join(cost.assumed_dims)} taken as 1; --dim NAME=N sets one"
    yield "Work", scaled(cost.flops, "FLOP")
    parts = {
        "weights": cost.weight_bytes,
        "inputs": cost.input_bytes,
        "activations at their peak": cost.peak_activation_bytes,
    }
    split = ", ".join(f"{size(count)} {part}" for part, count in parts.items())
    yield "Memory", f"{size(sum(parts.values()))}: {split}"
    if cost.unsized_values:
        yield "Not counted", f"{plural(cost.unsized_values, 'value')} whose size depends on data"


def _tensor_table(tensors: Sequence[TensorInfo]) -> Table:
    rows = [
        [t.name, t.type, "unknown" if t.shape is None else f"[{', '.join(map(str, t.shape))}]"]
        for t in tensors
    ]
    if all(tensor.bytes is None for tensor in tensors):
        return Table(["Name", "Type", "Shape"], rows)
    for row, tensor in zip(rows, tensors, strict=True):
        row.append("" if tensor.bytes is None else size(tensor.bytes))
    return Table(["Name", "Type", "Shape", ">Size"], rows)
