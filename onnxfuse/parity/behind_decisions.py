"""Compares two models with their thresholds and choices opened, so that they hide nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxfuse.data.case import Case
from onnxfuse.data.information import blind_outputs
from onnxfuse.data.stepping import run_cases
from onnxfuse.parity.comparison import Comparison
from onnxfuse.parity.decision_pairs import Decisions, Pair, pair_decisions
from onnxfuse.parity.evidence import Evidence
from onnxfuse.parity.score_forms import Form, cap_is_idle, form_of_scores
from onnxfuse.parity.tolerating import clearest_miss
from onnxfuse.parity.variants.decisions import TURN, TURNS, Opening, Taps, open_chosen, show_results
from onnxfuse.parity.variants.variant import Variant
from onnxfuse.run.failure import Failure
from onnxfuse.run.session import Session
from onnxfuse.signature.decisions import THRESHOLD, Decision

OPENED_CASES = 5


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
        cases, forms = self._cases(evidence), dict[Pair, Form]()
        through = partial(self._comparison.through, kept_results=OPENED_CASES)
        if seen := through(variant, candidate, list(cases), criterion) if pairs else None:
            assert seen.baseline
            runs = [(seen.baseline.results[case], result) for case, result in seen.results.items()]
            missed = {each.name for each in seen.findings if not each.passed}
            ignored = {each.cap for each in taps if each.cap and cap_is_idle(each, runs)}
            for pair, each in zip(pairs, taps, strict=True):
                is_renamed = own.all[pair.own].key != other.all[pair.other].key
                forms[pair] = form_of_scores(each, runs, missed, may_be_moved=is_renamed)
                if forms[pair] != "same":
                    ignored |= {*each.values, *variant.outputs}  # Their patterns differ too.
            self._take(evidence, seen, taps, cases, ignored, is_needed)
            last = {p: each for p, each in zip(pairs, taps, strict=True) if own.all[p.own].is_last}
            if is_blind and any(forms[pair] == "unknown" for pair in last):
                evidence.notes.append("The two models decide on scores of different forms.")
            elif is_blind and last:
                self._credit(evidence, seen, list(last.values()), cases)
        if opens_all and not evidence.miss:
            compared = [pair for pair, form in forms.items() if form != "unknown"]
            unseen = self._unseen(other, compared, evidence.cases)
            evidence.unchecked = evidence.unchecked or next(unseen, None)

    def _credit(
        self, evidence: Evidence, seen: Evidence, taps: Sequence[Taps], cases: Mapping[Case, Case]
    ) -> None:
        """Outputs that say nothing count as compared, if the scores before them say something."""
        assert seen.baseline
        once = {cases[case]: seen.baseline.results[case] for case in reversed(seen.cases)}
        blind = blind_outputs(seen.baseline.outputs, list(once.values()))
        lacks = [blind.get(each.logits or each.scores) for each in taps]
        if all(lacks):
            evidence.notes.append(f"The scores before {taps[0].label} are {lacks[0]}.")
        else:
            evidence.opened.update(self.names)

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
        self, other: Decisions, pairs: Sequence[Pair], cases: Sequence[Case]
    ) -> Iterator[str]:
        """Thresholds that no input crossed, and that could not be compared either."""
        own = self.decisions
        if own.has_attention or other.has_attention:  # Its guards have too many spellings.
            return
        for who, side, facing, compared in (
            ("original", own, other, {each.own for each in pairs}),
            ("candidate", other, own, {each.other for each in pairs}),
        ):
            # Equal thresholds may have been merged.
            levels = {each.level for each in facing.all if each.form == THRESHOLD}
            lone = [
                index
                for index, each in enumerate(side.all)
                if each.form == THRESHOLD and index not in compared
                if each.level not in levels and not each.is_activation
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
