"""Times the alternative lowerings on this machine, and keeps the fastest that is right."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from onnxfuse import rules
from onnxfuse.files import stage_model
from onnxfuse.parity.reference import Reference
from onnxfuse.pipeline.bench import timed_feeds
from onnxfuse.pipeline.candidate import Candidate, make_candidate
from onnxfuse.pipeline.phases import Plan, Source
from onnxfuse.report.optimization import TuneChoice
from onnxfuse.rules.skip import row_attention
from onnxfuse.run.race import race, winner
from onnxfuse.run.timing import Pace

_SECONDS = 2.0


def _alternatives(first: Candidate) -> Iterator[tuple[str, str, str]]:
    """Each choice that matters to this model, with the names of its default and its other side."""
    journal = first.workspace.journal
    applied = +(journal.fusions + journal.simplifications)
    target = first.workspace.target
    if "attention" in applied and target.contrib and target.runs("Attention", ir.DataType.FLOAT):
        yield "standard-attention", "MultiHeadAttention", "Attention"
    if target.is_tuned_for_cpu and any(rule.startswith(("attention", "gemm")) for rule in applied):
        yield "sibling-products", "apart", "merged"
    if row_attention.OFFER in journal.suggestions:
        yield row_attention.NAME, "off", "on"
    options = first.plan.options
    needed = {*options.require, *(("padding", "attention") if options.skip_padding else ())}
    if row_attention.NAME in needed:
        needed |= {"padding", "attention"}
    for rule in rules.SPEED_CHOICES:
        if rule in applied and rule not in needed:
            yield rule, "on", "off"


def _with(plan: Plan, choice: str, side: str) -> Plan:
    if side == "off":
        return replace(plan, options=replace(plan.options, disable=(*plan.options.disable, choice)))
    return replace(plan, alternatives=plan.alternatives | {choice})


def tune(
    source: Source, first: Candidate, reference: Reference | None
) -> tuple[Candidate, list[TuneChoice]]:
    best, choices, options = first, [], first.plan.options
    feeds = partial(timed_feeds, options, first.plan.home)
    for choice, default, other in _alternatives(first):
        options.progress(f"Tuning {choice}")
        rival = make_candidate(source, _with(best.plan, choice, other))
        with stage_model(rival.model, None) as tried:
            if reference and reference.check(tried.path, locate=False).status != "passed":
                choices.append(TuneChoice(choice, f"{default} ({other} fails parity)", {}))
                continue
            cases = race([best.model, tried.path], options, feeds, Pace(_SECONDS)).cases
        laps, places = [each.timings for each in cases], dict.fromkeys(c.place for c in cases)
        names, kept = (default, other), winner(laps)
        times = {name: sum(lap[i].median_ms for lap in laps) for i, name in enumerate(names)}
        best = (best, rival)[kept]
        choices.append(TuneChoice(choice, names[kept], times, " and ".join(places)))
    # What has been timed is no longer worth a try.
    journal = best.workspace.journal
    journal.suggestions = [each for each in journal.suggestions if each != row_attention.OFFER]
    return best, choices
