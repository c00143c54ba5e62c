"""How much of its budget a narrowed file uses."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from onnxfuse.parity.budgeting import Budget
from onnxfuse.parity.finding import Finding

# A share of agreement means little until this many disagreements would be allowed.
_ENOUGH_MISSES = 10


@dataclass(frozen=True)
class Share:
    """Of one output, over some inputs."""

    agreeing: int
    rows: int
    likely_flips: float

    @property
    def value(self) -> float:
        return self.agreeing / self.rows

    def is_enough_for(self, least: float) -> bool:
        return self.rows >= rows_needed(least)


def rows_needed(least: float) -> int:
    return round(_ENOUGH_MISSES / max(1 - least, 1e-3))


class Measurement:
    """Of the worst output on some inputs. Without findings, the file did not run."""

    def __init__(self, findings: Iterable[Finding] | None, budget: Budget) -> None:
        found, self._budget = list(findings or ()), budget
        is_broken = findings is None or any(each.difference.problem for each in found)
        errors = (each.difference.rel_l2_error for each in found)
        self.error = math.inf if is_broken else max(errors, default=0.0)
        cosines = (each.agreement.least_cosine for each in found)
        self.least_cosine = min((each for each in cosines if each is not None), default=None)
        counts = defaultdict(list)
        for each in found:
            if (count := each.agreement.matched or each.agreement.top1) and count[1]:
                flips = each.agreement.likely_flips
                counts[each.name].append((*count, count[1] - count[0] if flips is None else flips))
        self.shares = {
            name: Share(*map(sum, zip(*own, strict=True))) for name, own in counts.items()
        }
        self.top1 = min(self.shares.values(), key=lambda share: share.value, default=None)

    @property
    def strain(self) -> float:
        """The share of the budget that is used, on a scale that grows as the noise does."""
        return max(self.strain_of_values, self.strain_of_labels)

    @property
    def strain_of_values(self) -> float:
        budget, strains = self._budget, [math.inf if math.isinf(self.error) else 0.0]
        if budget.max_error:
            strains.append(self.error / budget.max_error)
        if budget.min_cosine and self.least_cosine is not None:
            lost = max(1 - self.least_cosine, 0)
            strains.append(math.sqrt(lost / max(1 - budget.min_cosine, 1e-15)))
        return max(strains)

    @property
    def strain_of_labels(self) -> float:
        if not (least := self._budget.min_top1):
            return 0.0
        strains = (s.likely_flips / max((1 - least) * s.rows, 0.5) for s in self.shares.values())
        return max(strains, default=0.0)

    @property
    def is_conclusive(self) -> bool:
        """Whether these inputs alone have enough rows to judge a share of agreement by."""
        least = self._budget.min_top1
        return not least or all(share.is_enough_for(least) for share in self.shares.values())

    @property
    def holds(self) -> bool:
        least = self._budget.min_top1 or 0
        return self.strain <= 1 and (self.top1 is None or self.top1.value >= least - 1e-12)
