"""Times the alternative lowerings on this machine, and keeps the fastest that is right."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from onnxfuse import rules
from onnxfuse.files import stage_model
from onnxfuse.parity.reference import Reference
from onnxfuse.pipeline.bench import bench
from onnxfuse.pipeline.candidate import Candidate, Source, make_candidate
from onnxfuse.pipeline.phases import Plan
from onnxfuse.report.optimization import TuneChoice

_SECONDS = 2.0
# A smaller gain is too likely to be noise.
_MIN_GAIN = 1.01


def _alternatives(first: Candidate) -> Iterator[tuple[str, str, str]]:
    """Each choice that matters to this model, with the names of its default and its other side."""
    journal = first.workspace.journal
    applied = +(journal.fusions + journal.simplifications)
    target = first.workspace.target
    if "attention" in applied and target.contrib and target.runs("Attention", ir.DataType.FLOAT):
        yield "standard-attention", "MultiHeadAttention", "Attention"
    if target.is_tuned_for_cpu and any(rule.startswith(("attention", "gemm")) for rule in applied):
        yield "sibling-products", "apart", "merged"
    options = first.plan.options
    needed = {*options.require, *(("padding", "attention") if options.skip_padding else ())}
    for rule in rules.SPEED_CHOICES:
        if rule in applied and rule not in needed:
            yield rule, "on", "off"


def _with(plan: Plan, choice: str) -> Plan:
    if choice in rules.SPEED_CHOICES:
        return replace(plan, options=replace(plan.options, disable=(*plan.options.disable, choice)))
    return replace(plan, alternatives=plan.alternatives | {choice})


def tune(
    source: Source, first: Candidate, reference: Reference | None
) -> tuple[Candidate, list[TuneChoice]]:
    best, choices, options = first, [], first.plan.options
    for choice, default, other in _alternatives(first):
        options.progress(f"Tuning {choice}")
        rival = make_candidate(source, _with(best.plan, choice))
        with stage_model(best.model, None) as kept, stage_model(rival.model, None) as tried:
            if reference is not None and not _is_right(tried.path, reference):
                choices.append(TuneChoice(choice, f"{default} ({other} fails parity)", {}))
                continue
            cases = bench([kept.path, tried.path], options, seconds=_SECONDS).cases
        gain = math.prod(case.timings[1].speedup_low for case in cases) ** (1 / len(cases))
        times = {
            name: sum(case.timings[i].median_ms for case in cases)
            for i, name in enumerate((default, other))
        }
        best = rival if gain > _MIN_GAIN else best
        choices.append(TuneChoice(choice, other if best is rival else default, times))
    return best, choices


def _is_right(path: Path, reference: Reference) -> bool:
    return reference.check(path, locate=False).status == "passed"
