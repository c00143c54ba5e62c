"""The criterion of exact parity: each output is within its tolerance, or its miss is excused."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from onnxfuse.data.case import Case
from onnxfuse.options import RunOptions
from onnxfuse.parity.criterion import Assessment, Run
from onnxfuse.parity.finding import Finding, worst
from onnxfuse.parity.judge import Judge
from onnxfuse.report.parity import Parity
from onnxfuse.run.values import Outputs

# Below this share of the tolerance it is not worth a session to learn whose rounding it is.
NEGLIGIBLE_SHARE = 0.25


@dataclass
class Tolerances:
    """Serves one candidate."""

    options: RunOptions
    is_exact: bool = field(default=True, init=False)
    # The share of the tolerance that was used with optimisation off.
    plain: float | None = field(default=None, init=False)

    def tally(self, run: Run) -> _Tally:
        return _Tally(self, run)

    def behind_decisions(self) -> Tolerances:
        return Tolerances(self.options)

    def describe_pass(self, parity: Parity, findings: Sequence[Finding]) -> str:
        inputs = f"{len(parity.cases)} input{'' if len(parity.cases) == 1 else 's'}"
        closest = worst([each for each in findings if each.allowance != "runtime"] or findings)
        share = max(math.ceil(100 * closest.used), 1)
        widened = "widened " if closest.allowance else ""
        return f"outputs match on {inputs}, within {share}% of the {widened}tolerance"


class _Tally:
    def __init__(self, tolerances: Tolerances, run: Run) -> None:
        self._tolerances, self._run, self._findings = tolerances, run, list[Finding]()
        self._judge = Judge(run.baseline, tolerances.options, run.noise)

    def add(self, case: Case, outputs: Outputs) -> None:
        find = self._deployed if self._run.runtime else self._local
        self._findings += (each for name in self._run.names for each in find(case, name, outputs))

    def finish(self) -> Assessment:
        if not self._run.optimized and self._findings:
            self._tolerances.plain = worst(self._findings).used
        return Assessment(self._findings)

    def _local(self, case: Case, name: str, result: Outputs) -> list[Finding]:
        judge, optimized, plain = self._judge, self._run.optimized, self._tolerances.plain
        if plain is None or not judge.expected.is_own:
            return judge.findings(case, name, result, optimized)
        found = judge.findings(case, name, result, optimized, strictly=True)
        if worst(found).used <= (min(max(2 * plain, NEGLIGIBLE_SHARE), 1) if plain else 0):
            return found
        original = self._run.beside(case)
        baselines = (original, None) if original else (None,)
        if original:
            alike = judge.findings(case, name, result, optimized, original, strictly=True)
            found = min(alike, found, key=_rank)
        for against in baselines:
            if any(_rank(found)[:2]):
                found = min(
                    judge.findings(case, name, result, optimized, against), found, key=_rank
                )
        return found

    def _deployed(self, case: Case, name: str, outputs: Outputs) -> list[Finding]:
        found = self._judge.findings(case, name, outputs, True)
        if worst(found).passed or not (there := self._run.beside(case)):
            return found
        # What this runtime makes of the original is what the user has today.
        if worst(alike := self._judge.findings(case, name, outputs, True, there)).passed:
            return alike
        return [self._judge.allowing_for(there, each, outputs) for each in found]


def _rank(findings: list[Finding]) -> tuple[bool, bool, bool, float]:
    failed = not all(each.passed for each in findings)
    drowned, allowed = any(f.drowned for f in findings), any(f.allowance for f in findings)
    return failed, drowned, allowed, worst(findings).used
