"""Shows, element by element, that two models choose differently only between tied scores.

The original's decisions are fed the candidate's scores. If those are equal to its own up to
rounding, and it then gives the candidate's outputs, nothing but rounding tipped the choices.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from onnxfuse.data.case import Case
from onnxfuse.parity.comparison import Comparison
from onnxfuse.parity.criterion import Run
from onnxfuse.parity.decision_pairs import Decisions, pair_decisions
from onnxfuse.parity.finding import Finding
from onnxfuse.parity.tolerance import for_any_output
from onnxfuse.parity.tolerating import Tolerances
from onnxfuse.parity.variants.decisions import FED, feed_operands, operand_names, show_operands
from onnxfuse.parity.variants.variant import Variant
from onnxfuse.run.failure import Failure
from onnxfuse.run.session import Session
from onnxfuse.run.values import Array, Outputs, compare

USUAL_CASES = 5  # A tied score may be near zero, so these give the scale of the scores.
FEWEST_ON_A_PLATEAU, ONE_SIDED = 4, 0.9


def find_ties(
    comparison: Comparison,
    own: Decisions,
    candidate: Path,
    run: Run,
    results: Mapping[Case, Outputs],
) -> dict[tuple[Case, str], Finding]:
    """Has no entry where the experiment cannot be made, or the scores themselves differ."""
    other = Decisions.of(candidate)
    pairs = [each for each in pair_decisions(own, other) if own.all[each.own].is_last]
    if not pairs:
        return {}
    chosen = tuple(each.own for each in pairs)
    variant = Variant(
        "Looking for ties",
        partial(feed_operands, chosen=chosen),
        partial(show_operands, chosen=[each.other for each in pairs]),
        tuple(name for name in run.names if comparison.outputs[name].decided),
        chosen,
    )
    scores = operand_names(own.all, chosen)
    if scores != operand_names(other.all, [each.other for each in pairs]):
        return {}
    shown = _with_scores(variant, candidate, run, results)
    fed = _fed(shown, [name for names in scores for name in names])
    criterion = Tolerances(for_any_output(comparison.options))
    level, cases = (run.runner, run.optimized), list(fed.values())
    seen = comparison.through(variant, candidate, cases, criterion, level=level) if fed else None
    if seen is None or seen.baseline is None:
        return {}
    by_case = defaultdict(list)
    for each in seen.findings:
        by_case[each.case].append(each)
    levels = {names[0]: own.all[n].level for n, names in zip(chosen, scores, strict=True)}
    found = {}
    for case in (case for case in results if fed.get(case) in by_case):
        findings, refed = by_case[fed[case]], seen.baseline.results[fed[case]]
        taps = [each for each in findings if each.name not in variant.outputs]
        if not all(each.passed for each in taps):
            continue
        is_shifted = any(_leaves_a_plateau(refed[n], shown[case][n], t) for n, t in levels.items())
        for name in variant.outputs:
            last = max((f for f in findings if f.name == name), key=_severity)
            alike = partial(_is_close, last)
            # With further outputs, a runtime may optimise the candidate in another way.
            if not alike(shown[case][name], results[case][name]):
                continue
            if not alike(run.baseline.results[case][name], refed[name]):
                last = replace(last, allowance="tie", drowned=any(f.drowned for f in [last, *taps]))
                if is_shifted:
                    last = replace(last, difference=replace(last.difference, tolerance_used=np.inf))
            found[case, name] = replace(last, case=case)
    return found


def _with_scores(
    variant: Variant, candidate: Path, run: Run, doubted: Iterable[Case]
) -> dict[Case, Outputs]:
    """The candidate's results with its scores, as the runtime in question gives them."""
    wanted = {*run.baseline.usual[:USUAL_CASES], *doubted}
    for case in list(wanted):
        while case.after is not None:
            wanted.add(case := case.after)
    # A random op's numbers depend on every earlier run of its session.
    cases = [case for case in run.baseline.results if case in wanted or run.original.random_ops]
    variant.candidate(model := run.original.load_seeded(candidate))
    results = run.baseline.results_of(Session(run.runner, model, optimize=run.optimized), cases)
    return {case: result for case, result in results if not isinstance(result, Failure)}


def _fed(shown: Mapping[Case, Outputs], names: Sequence[str]) -> dict[Case, Case]:
    fed: dict[Case, Case] = {}
    for case, result in shown.items():
        feed = {**case.feed, **{name + FED: result[name] for name in names}}
        fed[case] = replace(case, feed=feed, after=case.after and fed[case.after])
    return fed


def _leaves_a_plateau(own: Array, other: Array, level: float | None) -> bool:
    """Scores that rest on the threshold, as after a Relu, are not all rounded off it one way."""
    for resting, moved in ((own, other), (other, own)) if level is not None else ():
        at = np.asarray(level, own.dtype)
        there = moved[resting == at]
        one_way = max(np.count_nonzero(there > at), np.count_nonzero(there < at))
        if one_way >= max(FEWEST_ON_A_PLATEAU, ONE_SIDED * there.size):
            return True
    return False


def _severity(finding: Finding) -> tuple[bool, bool, float]:
    return not finding.passed, finding.drowned, finding.used


def _is_close(by: Finding, expected: object, actual: object) -> bool:
    return compare(expected, actual, rtol=by.tolerance.rtol, atol=by.tolerance.atol).passed
