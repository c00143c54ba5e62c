"""The comparison of two models."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from decimal import ROUND_CEILING, Context

from onnxfuse.errors import plural
from onnxfuse.render.budgets import budget_entries, figure_sections
from onnxfuse.render.document import Document, Entries, Entry, Section, Table, Tone
from onnxfuse.render.program import program_entries
from onnxfuse.render.wording import amount, figure, first_few, share
from onnxfuse.report.parity import Coverage, OutputParity, Parity

TONES: dict[str, Tone] = {"passed": "good", "failed": "bad", "unchecked": "unproven"}
OUTPUTS_IN_SUMMARY = 6
_AS_GOOD = 0.9999


def parity_summary(parity: Parity, original: str, candidate: str) -> Document:
    shown = _worst_first(parity)[:OUTPUTS_IN_SUMMARY]
    entries = [*program_entries(parity.program, is_private=True), *_entries(parity)]
    if has_budget(parity) or parity.is_lossy:
        document = _document(parity, original, candidate, [Section("", Entries(entries))])
        # The figures stand above it already.
        is_told = parity.status == "passed" or any(key == "Missed" for key, _ in entries)
        short = (
            "Passed: within the budget" if parity.status == "passed" else "Failed: over the budget"
        )
        return replace(document, verdict=short) if is_told else document
    if hidden := len(parity.outputs) - len(shown):
        entries.append(("Note", f"--report lists the other {plural(hidden, 'output')}"))
    table = _output_table(shown).without("rtol", "atol")  # to fit 80 columns
    sections = [Section("", Entries(entries)), Section("", table)]
    return _document(parity, original, candidate, sections)


def parity_report(parity: Parity, original: str, candidate: str) -> Document:
    entries = [*program_entries(parity.program, is_private=False), *_entries(parity)]
    sections = [Section("", Entries(entries)), *parity_sections(parity)]
    return _document(parity, original, candidate, sections)


def has_budget(parity: Parity) -> bool:
    return any(each.flag for each in parity.figures)


def parity_entries(parity: Parity, *, in_full: bool = True) -> Iterator[Entry]:
    """`in_full` adds what a user cannot act on."""
    yield from (("Interface", line) for line in first_few(parity.interface))
    if has_budget(parity) and not any(each.problem for each in parity.outputs):
        yield from budget_entries(parity.figures)
    elif parity.status == "failed":
        yield from _mismatch_entries(parity)
    elif parity.status == "passed" and parity.outputs and not parity.is_lossy:
        worst = _worst_first(parity)[0]
        # The values before a model's decisions are listed too, and are no outputs of it.
        count = parity.coverage.outputs if parity.coverage else len(parity.outputs)
        ran = f"{plural(count, 'output')} on {plural(len(parity.cases), 'input')}"
        yield "Parity", f"{ran}; {_error(worst)}"
    if not has_budget(parity):
        said = dict.fromkeys(f"{each.output}: {each.wording}" for each in parity.figures)
        is_news = in_full or any(each.value < _AS_GOOD for each in parity.figures)
        yield from (("Agreement", line) for line in first_few(list(said), 3) if is_news)
    if run := parity.generated:
        steps = f"{plural(run.steps, 'step')} on each model's own cache"
        yield "Generated", f"{run.agreeing:,} of {plural(run.tokens, 'token')} agree, in {steps}"
    if in_full and parity.coverage and parity.status != "failed" and not parity.is_lossy:
        yield "Covered", _covered(parity.coverage)
    yield from (("Note", note) for note in parity.notes)


def _entries(parity: Parity) -> list[Entry]:
    ran_in = [("Ran in", ", ".join(parity.runtimes))] if parity.runtimes else []
    return [*parity_entries(parity), *ran_in]


def parity_sections(parity: Parity) -> list[Section]:
    cases = [[case, "yes" if case == parity.failing_case else ""] for case in parity.cases]
    inputs = Table(["Input", "Shows the mismatch"], cases)
    if parity.failing_case is None:
        inputs = inputs.without("Shows the mismatch")
    return [
        Section("Interface", Table(["Difference"], [[line] for line in parity.interface])),
        *figure_sections(parity.figures),
        Section("Outputs", _output_table(_worst_first(parity))),
        Section("Inputs that ran", inputs),
    ]


def _document(parity: Parity, original: str, candidate: str, sections: list[Section]) -> Document:
    subject = f"{candidate} against {original}"
    verdict = f"{parity.status.title()}: {parity.message}"
    return Document(subject, sections, verdict, TONES[parity.status])


def _worst_first(parity: Parity) -> list[OutputParity]:
    return sorted(parity.outputs, key=lambda output: (output.passed, -output.tolerance_used))


def _error(output: OutputParity) -> str:
    used = output.tolerance_used
    against = f"{amount(used)} times" if used > 1 else f"{share(used)} of"
    return f"largest error {figure(output.max_abs_error)} in {output.name}, {against} its tolerance"


def _covered(coverage: Coverage) -> str:
    outputs = plural(coverage.outputs, "output")
    said = [f"{coverage.informative_outputs} of {outputs} carried information"]
    if coverage.longest_length is not None:
        said.append(f"lengths up to {coverage.longest_length:,}")
    if coverage.branches:
        said.append(f"{coverage.branches_taken} of {coverage.branches} branches taken")
    return "; ".join(said)


def _mismatch_entries(parity: Parity) -> Iterator[Entry]:
    wrong = [
        f"{output.name}: {why}" if (why := output.problem or output.shortfall) else _error(output)
        for output in _worst_first(parity)
        if not output.passed
    ]
    yield from (("Mismatch", line) for line in first_few(wrong, 2))
    if parity.failing_case:
        yield "On input", parity.failing_case
    if place := parity.divergence:
        yield "Starts at", f"{place.op_type} node {place.node}, value {place.value}"
        if place.candidate_node and place.candidate_node != place.node:
            yield "Starts at", f"in the candidate: node {place.candidate_node}"
        yield "Starts at", place.detail


def _output_table(outputs: list[OutputParity]) -> Table:
    errors = [">Max abs", ">Max rel", ">Rel L2", ">Cosine"]
    rows = [
        [
            output.name,
            *map(figure, (output.max_abs_error, output.max_rel_error, output.rel_l2_error)),
            f"{output.cosine:.6f}",
            *map(figure, (output.rtol, output.atol)),
            _rounded_up(output.smallest_atol),
            "passed" if output.passed else "failed",
        ]
        for output in outputs
    ]
    return Table(["Output", *errors, ">rtol", ">atol", ">Needs atol", "Result"], rows)


def _rounded_up(tolerance: float) -> str:
    """People copy this figure into --atol, so it must not be rounded down."""
    return figure(float(Context(prec=2, rounding=ROUND_CEILING).create_decimal(str(tolerance))))
