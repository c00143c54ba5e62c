"""Finds the rewrite that fails a check, and plans the run again without it."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxfuse import rules
from onnxfuse.engine.journal import DECOMPOSE
from onnxfuse.errors import ParityError
from onnxfuse.pipeline.candidate import Candidate, make_candidate
from onnxfuse.pipeline.phases import Plan, Source
from onnxfuse.report.optimization import Report, RewriteChecks, RewriteFault
from onnxfuse.rules.skip import padding
from onnxfuse.targets import opset

# How often a run starts again. The tests set it to 0, so that they see every fault.
MAX_ROUNDS = 6


def first_wrong_rewrite(
    source: Source, candidate: Candidate, fails: Callable[[ir.Model], bool], check: str
) -> RewriteFault | None:
    """Bisects over the rewrites of a candidate that fails. `check` names what it fails."""
    rewrites, plan = candidate.workspace.journal.optional, candidate.plan

    def fails_with(count: int) -> bool:
        plan.options.progress(f"Looking for the wrong rewrite, with the first {count}")
        partial = make_candidate(source, replace(plan, budget=count))
        # Without the rewrite that zeroes padded positions, they would count as a mismatch.
        return partial.padding == candidate.padding and fails(partial.model)

    if count := bisect_left(range(len(rewrites)), True, key=fails_with):
        detail = f"{check} holds until it is applied, as rewrite {count} of {len(rewrites)}"
        return RewriteFault(*rewrites[count - 1], detail)
    for region in candidate.recorder.regions.values():
        if region.rule == DECOMPOSE:
            return RewriteFault(DECOMPOSE, region.nodes[0], f"{check} fails with no other rewrite")
    return None


def without(candidate: Candidate, faults: Sequence[RewriteFault]) -> Plan | None:
    """A plan that leaves these rewrites out. None if one of them is not ours to leave out."""
    plan, left_out = candidate.plan, set(candidate.plan.left_out)
    disabled, own_opset = list(plan.options.disable), candidate.workspace.first_opset
    theirs = (each.name for each in plan.extensions.rules)
    ours = {each.name for each in rules.catalog()}.difference(disabled, theirs)
    # The user asked for the zeros that it writes.
    ours -= {padding.NAME} if candidate.padding else set()
    for fault in faults:
        if fault.rule == opset.NAME and candidate.workspace.facts.opset > own_opset:
            plan = replace(plan, deployment=replace(plan.deployment, opset=own_opset))
        elif fault.rule not in ours:
            return None
        elif any(rule == fault.rule for rule, _ in candidate.plan.left_out):
            disabled.append(fault.rule)  # It failed before, and its nodes may have other names now.
        else:
            regions = (r for r in candidate.recorder.regions.values() if r.rule == fault.rule)
            alike = next((r.nodes for r in regions if r.nodes[0] == fault.node), [fault.node])
            left_out |= {(fault.rule, node) for node in alike}
    options = replace(plan.options, disable=tuple(disabled))
    return replace(plan, options=options, left_out=frozenset(left_out)) if faults else None


def blame(message: str, faults: Sequence[RewriteFault], plan: Plan, report: Report) -> ParityError:
    """Put the faults into the report, and the first of them into the error."""
    faults = [replace(each, can_disable=each.rule in plan.rule_names) for each in faults]
    if faults:
        first = faults[0]
        report.rewrite_checks = replace(report.rewrite_checks or RewriteChecks(), faults=faults)
        message += f". Rule {first.rule} at node '{first.node}': {first.detail}"
        message += f"; --disable {first.rule} avoids it" if first.can_disable else ""
    return ParityError(message)
