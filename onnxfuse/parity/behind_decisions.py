"""Compares two models with their thresholds and choices opened, so that they hide nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import cycle, islice, product
from pathlib import Path
from typing import Literal

import numpy as np
import onnx_ir as ir

from onnxfuse.data.case import Case
from onnxfuse.data.information import blind_outputs
from onnxfuse.data.stepping import run_cases
from onnxfuse.parity.comparison import Comparison
from onnxfuse.parity.evidence import Evidence
from onnxfuse.parity.pairing import Decisions, Pair, pair_decisions
from onnxfuse.parity.tolerating import clearest_miss
from onnxfuse.parity.variants.decisions import TURN, TURNS, Opening, Taps, open_chosen, show_results
from onnxfuse.parity.variants.variant import Variant
from onnxfuse.run.failure import Failure
from onnxfuse.run.session import Session
from onnxfuse.run.values import Array, Outputs
from onnxfuse.signature.decisions import THRESHOLD, Decision

OPENED_CASES = 5
SAME_ORDER = 0.99  # the share of scores that rise together, for two forms of one score
SAME_MARGINS = 1e-3
SATURATED = 1e-6
NO_CAP = 2**31 - 1
# The scores of one decision: as in the original, in a form with the same boundary, or in another.
Form = Literal["same", "respelled", "unknown"]
Runs = Sequence[tuple[Outputs, Outputs]]  # of the original and the candidate, on each case


class Opener:
    def __init__(self, comparison: Comparison) -> None:
        self._comparison, outputs = comparison, comparison.outputs
        self.names = [name for name in outputs if outputs[name].decided]
        self._hides = any(outputs[name].picked or outputs[name].selected for name in self.names)
        self._turned: dict[tuple[Case, int], Case] = {}

    @cached_property
    def decisions(self) -> Decisions:
        return Decisions.of(self._comparison.original.path)

    def look_behind(self, evidence: Evidence, candidate: Path, model: ir.Model) -> None:
        """Adds what the opened models show."""
        criterion, is_exact = evidence.criterion.behind_decisions(), evidence.criterion.is_exact
        is_blind = any(name in evidence.blind for name in self.names)
        is_needed = is_blind or (is_exact and self._hides)
        # Scores differ at the tokens that a candidate skips.
        opens_all = is_exact and not self._comparison.padding
        if criterion is None or not (is_needed or opens_all):
            return
        own, other = self.decisions, Decisions.of(candidate, model)
        pairs = [p for p in pair_decisions(own, other) if opens_all or own.all[p.own].is_last]
        has_ties = any(each.allowance == "tie" for each in evidence.findings)
        variant, taps = self._variant(other, pairs, is_needed, has_ties)
        cases, unknown = self._cases(evidence), list[Pair]()
        through = partial(self._comparison.through, kept_results=OPENED_CASES)
        if seen := through(variant, candidate, list(cases), criterion) if pairs else None:
            assert seen.baseline
            runs = [(seen.baseline.results[case], result) for case, result in seen.results.items()]
            missed = {each.name for each in seen.findings if not each.passed}
            forms = [_form(each, runs, missed) for each in taps]
            unknown = [pair for pair, form in zip(pairs, forms, strict=True) if form == "unknown"]
            ignored = {each.cap for each in taps if each.cap and _cap_is_idle(each, runs)}
            for each in (each for each, form in zip(taps, forms, strict=True) if form != "same"):
                ignored |= {*each.values, *variant.outputs}  # Their patterns differ too.
            self._take(evidence, seen, taps, cases, ignored, is_needed)
            once = {cases[case]: seen.baseline.results[case] for case in reversed(seen.cases)}
            blind = blind_outputs(seen.baseline.outputs, list(once.values()))
            lacks = [blind.get(each.logits or each.scores) for each in taps]
            if unknown and is_blind:
                evidence.notes.append("The two models decide on scores of different forms.")
            elif not all(lacks):
                evidence.opened.update(self.names)
            elif is_blind:
                evidence.notes.append(f"The scores before {taps[0].label} are {lacks[0]}.")
        if opens_all and not evidence.miss:
            evidence.unchecked = evidence.unchecked or next(
                self._unseen(other, pairs if seen else [], unknown, evidence.cases), None
            )

    def _variant(
        self, other: Decisions, pairs: Sequence[Pair], is_needed: bool, has_ties: bool
    ) -> tuple[Variant, list[Taps]]:
        own = self.decisions
        ours = tuple(_opening(p.own, own.all[p.own], other.all[p.other], is_needed) for p in pairs)
        if not (own.takes_patterns and other.takes_patterns):
            ours = tuple(replace(each, patterned=None) for each in ours)
        # A choice that follows no pattern would show its tie once more.
        patterned = sum(bool(each.patterned) for each in ours)
        may_tie = has_ties and patterned < max(len(own.all), len(other.all))
        names = own.reached if patterned and not may_tie else ()
        theirs = [replace(each, index=p.other) for each, p in zip(ours, pairs, strict=True)]
        variant = Variant(
            "Comparing the values before thresholds and choices",
            partial(open_chosen, openings=ours),
            partial(open_chosen, openings=theirs),
            tuple(name for name in self._comparison.outputs if name in names),
            ours,
        )
        return variant, [Taps.of(n, own.all[each.index], each) for n, each in enumerate(ours)]

    def _cases(self, evidence: Evidence) -> dict[Case, Case]:
        """Each with its turn of the pattern, and the case that it was made from."""
        usual = [case for case in evidence.cases if not (case.probe or case.after)]
        count = len(usual) if not evidence.criterion.is_exact else min(len(usual), OPENED_CASES)
        chosen = list(zip(islice(cycle(usual), max(count, TURNS)), cycle(range(TURNS))))
        for case, turn in chosen:
            feed = {**case.feed, TURN: np.array(turn, np.int64)}
            self._turned.setdefault((case, turn), replace(case, feed=feed))
        return {self._turned[case, turn]: case for case, turn in chosen}

    def _take(
        self,
        evidence: Evidence,
        seen: Evidence,
        taps: Sequence[Taps],
        cases: Mapping[Case, Case],
        ignored: set[str],
        shows_all: bool,
    ) -> None:
        labels = {name: f"{name} (opened)" for name in self._comparison.outputs}
        labels |= {name: label for each in taps for name, label in each.labels.items()}
        kept = [each for each in seen.findings if each.name not in ignored]
        # What a decision is given tells more than what follows from it.
        causes = [each for each in kept if each.name not in self._comparison.outputs]
        miss = (
            clearest_miss(causes) or clearest_miss(kept) if seen.criterion.is_exact else seen.miss
        )
        evidence.findings += (
            replace(each, name=labels[each.name], case=cases[each.case])
            for each in kept
            if shows_all or not each.passed
        )
        if miss and miss.name not in ignored:
            # What the opened models show is still made by the values before the decisions.
            case, traced = cases[miss.case], None
            if miss.finding and (names := self.decisions.reached & {*self._comparison.outputs}):
                traced = replace(miss.finding, case=case, name=min(names))
            evidence.miss = replace(miss, case=case, name=labels[miss.name], finding=traced)

    def _unseen(
        self,
        other: Decisions,
        pairs: Sequence[Pair],
        unknown: Sequence[Pair],
        cases: Sequence[Case],
    ) -> Iterator[str]:
        """Thresholds that no input crossed, and that could not be compared either."""
        own = self.decisions
        if own.has_attention or other.has_attention:  # Its guards have too many spellings.
            return
        for who, side, facing, compared in (
            ("original", own, other, {each.own for each in pairs} - {p.own for p in unknown}),
            ("candidate", other, own, {each.other for each in pairs}),
        ):
            # Equal thresholds may have been merged.
            levels = {each.level for each in facing.all if each.form == THRESHOLD}
            lone = [
                index
                for index, each in enumerate(side.all)
                if each.form == THRESHOLD and index not in compared
                if (unknown or each.level not in levels) and not each.is_activation
            ]
            for index in self._uncrossed(side, lone, cases) if lone else ():
                yield (
                    f"no input crosses the threshold of the {who}'s {side.all[index].label}, and "
                    "the other model has none like it; give inputs that do with --inputs, or skip "
                    "the check with --no-verify"
                )

    def _uncrossed(self, side: Decisions, chosen: list[int], cases: Sequence[Case]) -> list[int]:
        model = self._comparison.original.load_seeded(side.path)
        names = show_results(model, chosen, self._comparison.outputs)
        sides: dict[int, set[bool]] = {index: set() for index in names}
        for result in run_cases(Session(self._comparison.runner, model), cases) if names else ():
            for index, name in () if isinstance(result, Failure) else names.items():
                assert not isinstance(result, Failure)
                sides[index].update(np.unique(result[name]).tolist())
            if all(len(each) == 2 for each in sides.values()):
                break
        return [index for index, each in sides.items() if len(each) == 1]


def _opening(index: int, own: Decision, other: Decision, is_needed: bool) -> Opening:
    """A rewrite may have changed what else reads the scores, and a pattern would show only that."""
    steps = [[node.op_type for node in each.from_logits] for each in (own, other)]
    has_logits = bool(steps[0]) and steps[0] == steps[1]
    if own.is_fixed and other.is_fixed and len(own.readers) == len(other.readers):
        return Opening(index, "readers", has_logits)
    is_alone = len(own.readers) == len(other.readers) == 1
    return Opening(index, "node" if is_alone or (own.is_last and is_needed) else None, has_logits)


def _form(taps: Taps, runs: Runs, missed: set[str]) -> Form:
    if any(
        np.shape(own[name]) != np.shape(other[name]) for own, other in runs for name in taps.values
    ):
        return "unknown"
    if taps.scores not in missed or missed.intersection(taps.boxes):
        return "same"
    if taps.threshold and _share_a_boundary(taps.scores, taps.threshold, runs):
        return "respelled"
    # Other scores against the same threshold decide otherwise for some input.
    if taps.threshold and any(np.isfinite(own[taps.threshold]).any() for own, _ in runs):
        if taps.threshold not in missed:
            return "same"
        if any(_is_saturated([run[side][taps.scores] for run in runs]) for side in (0, 1)):
            return "unknown"
    is_ordered = (
        all(
            _rise_together(own[taps.scores], sign * other[taps.scores], taps.axis)
            for own, other in runs
        )
        for sign in (1, -1)
    )
    return "unknown" if any(is_ordered) else "same"


def _share_a_boundary(scores: str, threshold: str, runs: Runs) -> bool:
    """Whether both are as far from their thresholds, but for a factor, a power or a Sigmoid."""

    def margins(side: int) -> Iterator[Array]:
        values, limits = (
            np.concatenate([np.ravel(each[part]).astype(np.float64) for each in pairs])
            for pairs in [[np.broadcast_arrays(r[side][scores], r[side][threshold]) for r in runs]]
            for part in (0, 1)
        )
        yield values - limits
        yield np.log(values / limits)
        # Near its ends a Sigmoid has lost its digits.
        clear = np.where((values > 1e-3) & (values < 1 - 1e-3), values, np.nan)
        yield np.log(clear / (1 - clear) * (1 - limits) / limits)

    with np.errstate(all="ignore"):
        for own, other in product(margins(0), margins(1)):
            known = np.isfinite(own) & np.isfinite(other)
            left, right = own[known], other[known]
            if 2 * known.sum() >= known.size and np.unique(left).size > 2 and right.any():
                rest = right - left * (left @ right) / (left @ left)
                if np.linalg.norm(rest) <= SAME_MARGINS * np.linalg.norm(right - right.mean()):
                    return True
    return False


def _is_saturated(scores: Sequence[Array]) -> bool:
    """A Sigmoid gives one number for all that is far from its middle, so no order shows."""
    values = np.concatenate([each.ravel() for each in scores]).astype(np.float64)
    return bool(np.all(np.minimum(np.abs(values), np.abs(1 - values)) < SATURATED))


def _rise_together(left: Array, right: Array, axis: int | None) -> bool:
    order = np.argsort(left, axis=axis)
    own, other = (
        np.take_along_axis(each.astype(np.float64), order, axis) for each in (left, right)
    )
    along = -1 if axis is None else axis
    steps, rises = np.diff(own, axis=along) > 0, np.diff(other, axis=along)
    if not steps.any():
        return True
    return bool(np.mean(rises[steps] >= 0) >= SAME_ORDER and np.any(rises[steps] > 0))


def _cap_is_idle(taps: Taps, runs: Runs) -> bool:
    """Neither cap can be reached, since the number of boxes is fixed below both."""
    counts = {np.shape(own[taps.scores])[-1] for own, _ in runs}
    most = counts.pop() if len(counts) == 1 else NO_CAP
    return all(np.all(result[str(taps.cap)] >= most) for run in runs for result in run)
