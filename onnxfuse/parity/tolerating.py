"""The criterion of exact parity: each output is within its tolerance, or its miss is excused."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from onnxfuse.data.case import Case
from onnxfuse.metrics.parts import WHOLE, Part
from onnxfuse.options import RunOptions
from onnxfuse.parity.baseline import SideBySide
from onnxfuse.parity.criterion import Assessment, Miss, Run
from onnxfuse.parity.excuses import Doubt, FindTies, excuse, measured
from onnxfuse.parity.finding import Finding, worst
from onnxfuse.parity.tolerance import choose_tolerance, for_any_output
from onnxfuse.report.parity import Parity
from onnxfuse.run.values import Outputs, flatten, incomparable

AT_DEFAULT_LEVEL = " with onnxruntime's own optimisations on"
# Below this share of the tolerance it is not worth a session to learn whose rounding it is.
NEGLIGIBLE_SHARE = 0.25


@dataclass
class Tolerances:
    """Serves one candidate."""

    options: RunOptions
    find_ties: FindTies | None = None
    is_exact: bool = field(default=True, init=False)
    # The share of the tolerance that was used with optimisation off.
    plain: float | None = field(default=None, init=False)

    def tally(self, run: Run) -> _Tally:
        return _Tally(self, run)

    def behind_decisions(self) -> Tolerances:
        return Tolerances(for_any_output(self.options))

    def describe_pass(self, parity: Parity, findings: Sequence[Finding]) -> str:
        inputs = f"{len(parity.cases)} input{'' if len(parity.cases) == 1 else 's'}"
        closest = worst([each for each in findings if each.allowance != "runtime"] or findings)
        share = max(math.ceil(100 * closest.used), 1)
        widened = "widened " if closest.allowance else ""
        return f"outputs match on {inputs}, within {share}% of the {widened}tolerance"


class _Tally:
    """Excuses load other models, so they wait until the candidate has run on every case."""

    has_seen_enough = False

    def __init__(self, tolerances: Tolerances, run: Run) -> None:
        self._tolerances, self._run = tolerances, run
        # For each output on each case: the whole, then each part that has a scale of its own.
        self._seen: list[list[Finding | Doubt]] = []
        # Much more than with optimisation off may be onnxruntime's own doing.
        plain = None if run.runtime else tolerances.plain
        self._sure = 1 if plain is None else plain and min(max(2 * plain, NEGLIGIBLE_SHARE), 1)

    def add(self, case: Case, outputs: Outputs) -> None:
        baseline = self._run.baseline
        for name in self._run.names:
            pair = baseline.paired(case, name, outputs)
            found = [whole := self._by_default(case, name, WHOLE, pair)]
            if problem := pair.other_count or baseline.padding_fault(case, name, outputs):
                found = [replace(whole, difference=incomparable(problem))]
            elif whole.tolerance.adjustable and 0 < whole.difference.max_abs_error < math.inf:
                parts = (part for part in baseline.parts(name) if part.fits(pair.expected))
                found += (self._by_default(case, name, part, pair) for part in parts)
            self._seen.append(
                [f if f.used <= self._sure else Doubt(f, whole, outputs, pair) for f in found]
            )

    def finish(self) -> Assessment:
        doubts = [each for seen in self._seen for each in seen if isinstance(each, Doubt)]
        excuse(doubts, self._run, self._tolerances.find_ties)
        findings: list[Finding] = []
        for seen in self._seen:
            whole, *parts = (each.finding if isinstance(each, Doubt) else each for each in seen)
            findings += [whole, *parts] if whole.passed else [whole]
        if findings and not self._run.optimized:
            self._tolerances.plain = worst(findings).used
        return Assessment(findings, miss=clearest_miss(findings, self._run.runtime))

    def _by_default(self, case: Case, name: str, part: Part, pair: SideBySide) -> Finding:
        baseline, options = self._run.baseline, self._tolerances.options
        dtype, scale = flatten(pair.expected).dtype, baseline.scale(case, name, part)
        narrowest = part.narrowest or baseline.outputs[name].precision.narrowest
        is_delicate = case.probe or (part != WHOLE and not part.narrowest)
        tolerance = choose_tolerance(options, name, dtype, scale, narrowest, is_delicate)
        difference = measured(pair, part, tolerance)
        return Finding(case, name, self._run.optimized, difference, tolerance, part)


def clearest_miss(findings: Sequence[Finding], runtime: str | None = None) -> Miss | None:
    """A failing output, on the first input that shows the fault clearly."""
    failed = [finding for finding in findings if not finding.passed]
    # A fault that usual inputs show is best told by them.
    if not (failed := [each for each in failed if not each.case.probe] or failed):
        return None
    clear = min(worst(failed).used / 10, 100)
    shown = next(finding for finding in failed if finding.used >= clear)
    if not (what := shown.difference.problem):
        what = f"differs by up to {shown.difference.max_abs_error:.3g}"
        what += f" at {shown.part}" if shown.part != WHOLE else ""
        what += f", {shown.used:,.1f} times its tolerance," if shown.used < 1e15 else ""
    level = AT_DEFAULT_LEVEL if shown.optimized and not runtime else ""
    # At the default level onnxruntime runs a graph of its own, which cannot be traced.
    traceable = None if shown.optimized else shown
    return Miss(shown.case, shown.name, f"{what} on {shown.case.label}{level}", traceable)
