"""Puts the outcome of a comparison into the words and records that the user sees."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from onnxfuse.graph.interface import list_names
from onnxfuse.metrics.parts import WHOLE
from onnxfuse.parity.budgeting import with_figures
from onnxfuse.parity.evidence import Breakdown, Evidence
from onnxfuse.parity.finding import Allowance, Finding, summarize
from onnxfuse.parity.tolerating import AT_DEFAULT_LEVEL
from onnxfuse.report.parity import Coverage, Divergence, Parity
from onnxfuse.run.failure import explain_unrunnable
from onnxfuse.run.values import flatten, is_float


def conclude(evidence: Evidence, runtime_version: str, coverage: Coverage | None = None) -> Parity:
    case, nan_shares = evidence.failing_case, _nan_shares(evidence)
    parity = Parity(
        "failed",
        "",
        cases=[each.label for each in evidence.cases],
        interface=evidence.interface,
        outputs=[with_figures(each, evidence.figures) for each in summarize(evidence.findings)],
        failing_case=case.label if case else None,
        notes=[
            *evidence.notes,
            *_blind_notes(evidence),
            *_nan_notes(nan_shares if evidence.criterion.is_exact else {}),
            *_allowance_notes(evidence.findings),
        ],
        runtimes=evidence.runtimes,
        coverage=coverage,
        generated=evidence.generated,
        figures=evidence.figures,
        is_lossy=not evidence.criterion.is_exact,
    )
    if evidence.unrounded and not evidence.miss:
        parity.notes.append(
            "The models also match with the rounding of their activations switched off, which "
            "shows the faults that this noise hides."
        )
    broken = evidence.breakdown
    if broken and (node := broken.failure.node):
        parity.divergence = Divergence(node[1], node[0], "", node[1], broken.failure.message)
    if evidence.interface:
        more = len(evidence.interface) - 1
        parity.message = f"the interfaces differ: {evidence.interface[0]}"
        parity.message += f" (and {more} more)" if more else ""
    elif broken and not broken.runtime and broken.failure.too_new(runtime_version):
        parity.status = "unchecked"
        parity.message = explain_unrunnable("the candidate", broken.failure, runtime_version)
    elif broken:
        parity.message = _describe_breakdown(broken)
    elif miss := evidence.miss:
        parity.message = f"output {miss.name} {miss.wording}"
    elif evidence.unchecked:
        parity.status, parity.message, parity.coverage = "unchecked", evidence.unchecked, None
    elif coverage and coverage.outputs and not coverage.informative_outputs:
        parity.status = "unchecked"
        parity.message = (
            f"nothing informative could be compared: {_blindness(evidence.blind)}; give inputs "
            "that move it with --inputs or --range, or skip the check with --no-verify"
        )
    elif only_nan := [name for name, share in nan_shares.items() if share == 1]:
        parity.status = "unchecked"
        parity.message = (
            f"the original gives only NaN for {list_names(only_nan)}, which would match any "
            "model; give inputs that it can compute with --inputs or --range, or skip the check "
            "with --no-verify"
        )
    elif drowned := _drowned_outputs(evidence):
        parity.status = "unchecked"
        parity.message = (
            f"rounding alone changes the original's {list_names(drowned)} beyond recognition; "
            "give realistic inputs with --inputs, set --atol, or skip the check with --no-verify"
        )
    else:
        parity.status = "passed"
        parity.message = _describe_pass(evidence, parity)
    return parity


def _describe_breakdown(broken: Breakdown) -> str:
    level = AT_DEFAULT_LEVEL if broken.optimized else ""
    level = f" in {broken.runtime}" if broken.runtime else level
    if broken.failure.stage == "run":
        return f"the candidate fails{level} on {broken.case.label}: {broken.failure.message}"
    hint = "; give its library with --custom-op-library" if broken.failure.unknown_op else ""
    return f"the candidate does not load{level}: {broken.failure.message}{hint}"


def _describe_pass(evidence: Evidence, parity: Parity) -> str:
    count, findings = len(evidence.cases), evidence.findings
    inputs = f"{count} input{'' if count == 1 else 's'}"
    if not any(each.difference.max_abs_error or each.allowance for each in findings):
        return f"outputs are identical on {inputs}"
    return evidence.criterion.describe_pass(parity, findings)


def _drowned_outputs(evidence: Evidence) -> list[str]:
    """Those with no usual case in which all of their parts stand out from the noise."""
    usual = [each for each in evidence.findings if not each.case.probe]
    drowned = {(each.name, each.runtime, each.case): each for each in usual if each.drowned}
    clear = {(f.name, f.runtime) for f in usual if (f.name, f.runtime, f.case) not in drowned}
    clear |= {(name, None) for name in evidence.unrounded}
    names = (
        f"{each.name}{f' at {each.part}' if each.part != WHOLE else ''}"
        + (f" in {each.runtime}" if each.runtime else "")
        for each in drowned.values()
        if (each.name, each.runtime) not in clear
    )
    return list(dict.fromkeys(names))


def _blindness(blind: Mapping[str, str]) -> str:
    return list_names([f"{name} is {why}" for name, why in blind.items()])


def _blind_notes(evidence: Evidence) -> Iterator[str]:
    if opened := {name: why for name, why in evidence.blind.items() if name in evidence.opened}:
        yield (
            f"On these inputs {_blindness(opened)}, so the values before the last thresholds and "
            "choices were compared."
        )
    unseen = {name: why for name, why in evidence.blind.items() if name not in opened}
    if unseen and any(each.name not in unseen for each in evidence.findings):
        yield f"On these inputs {_blindness(unseen)}, which is no evidence; --inputs gives others."


def _nan_shares(evidence: Evidence) -> dict[str, float]:
    """For each output in which the original has NaN on the usual inputs, the share of those."""
    shares, baseline = dict[str, float](), evidence.baseline
    for name, output in baseline.outputs.items() if baseline else ():
        assert baseline
        count = total = 0
        for case in (each for each in evidence.cases if output.follows_data and not each.probe):
            values = flatten(baseline.value(case, name))
            count += int(np.count_nonzero(np.isnan(values))) if is_float(values.dtype) else 0
            total += values.size
        shares |= {name: count / total} if count else {}
    return shares


def _nan_notes(nan_shares: Mapping[str, float]) -> Iterator[str]:
    said = [f"{100 * share:.3g}% of {name}" for name, share in nan_shares.items() if share < 1]
    if said:
        yield f"The original gives NaN in {list_names(said)}, so no number was compared there."


def _allowance_notes(findings: Sequence[Finding]) -> Iterator[str]:
    # Extreme inputs are ill-conditioned in most models, which is no news.
    passed = [each for each in findings if each.passed and not each.case.probe]

    def allowed(why: Allowance) -> tuple[str, float]:
        chosen = [each for each in passed if each.allowance == why and not each.drowned]
        names = list(dict.fromkeys(each.name for each in chosen))
        return list_names(names) if names else "", max(
            (f.tolerance.atol for f in chosen), default=0
        )

    if names := allowed("runtime")[0]:
        yield (
            f"onnxruntime's own optimisations change the original's {names} too, which was "
            "allowed for at the default level."
        )
    names, atol = allowed("rounding")
    if names:
        yield (
            f"The original amplifies rounding by itself, so the tolerance of {names} was widened "
            f"to the measured noise: atol up to {atol:.2g}."
        )
    if names := allowed("float64")[0]:
        yield f"In {names} the candidate differs, but is as near to a float64 run as the original."
    if names := allowed("tie")[0]:
        yield f"In {names} some choices differ, between scores that are equal up to rounding."
    if skipped := [f"{each.name} on {each.case.label}" for each in passed if each.drowned]:
        pairs = list_names(list(dict.fromkeys(skipped)))
        yield f"Rounding alone changes these too much to compare: {pairs}."
