"""Compares two models with their last thresholds and choices opened. See outputs/decisions.py."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxfuse.data.case import Case
from onnxfuse.data.information import blind_outputs
from onnxfuse.data.original import Original
from onnxfuse.files import load_model, stage_model
from onnxfuse.graph.dataflow import inline_functions
from onnxfuse.metrics.agreement import Agreement
from onnxfuse.options import RunOptions
from onnxfuse.parity.criterion import Criterion
from onnxfuse.parity.evidence import Evidence
from onnxfuse.parity.examiner import Examiner
from onnxfuse.parity.finding import Finding
from onnxfuse.parity.variants.decisions import Taps, open_decisions, pair_decisions
from onnxfuse.run.failure import Failure
from onnxfuse.run.runner import Runner
from onnxfuse.run.values import Array, Difference, Outputs
from onnxfuse.signature.decisions import find_decisions

OPENED_CASES = 5
SAME_ORDER = 0.99  # the share of scores that rise together, for two forms of one score


class Opener:
    def __init__(
        self,
        original: Original,
        runner: Runner,
        options: RunOptions,
        names: Sequence[str],
        cleanup: ExitStack,
    ) -> None:
        self._original, self._runner, self._cleanup = original, runner, cleanup
        self._options = replace(options, inputs=(), ranges={}, dims={})
        self.names = [name for name in names if original.outputs[name].decided]
        self._opened: dict[tuple[int, ...], tuple[Examiner, list[Taps]]] = {}

    def look_behind(self, evidence: Evidence, candidate: Path) -> None:
        """Adds what the opened models show, and takes back the misses that prove to be ties."""
        outputs, is_exact = self._original.outputs, evidence.criterion.is_exact
        blind = [name for name in self.names if name in evidence.blind]
        missed = [f for f in evidence.findings if not f.passed and f.name in self.names]
        hides = any(outputs[name].picked or outputs[name].selected for name in self.names)
        if not (blind or (is_exact and (missed or hides))):
            return
        usual = [case for case in evidence.cases if not case.probe][:OPENED_CASES]
        cases = list(dict.fromkeys([*usual, *(each.case for each in missed)]))
        cases = cases if is_exact else list(evidence.cases)
        criterion = evidence.criterion.behind_decisions()
        if not criterion or not (found := self._compare(cases, criterion, candidate)):
            return
        opened, taps, expected = found
        doubted = {
            name
            for each in taps
            if _is_respelled(each, opened, expected, bool(blind))
            for name in each.names
        }
        kept = [each for each in opened.findings if each.name not in doubted]
        if doubted and blind:
            evidence.notes.append("The two models decide on scores of different forms.")
        else:
            evidence.opened.update(self.names)
        if not doubted and all(each.passed for each in kept):
            _excuse_ties(evidence, kept, taps, self.names)
        labels = {name: f"{name} (opened)" for name in self.names}
        for each in taps:
            labels |= dict.fromkeys(each.names, f"(before {each.label})")
        # A miss that the real outputs show is best told by them.
        if not evidence.mismatch:
            if (miss := opened.miss) and miss.name not in doubted:
                evidence.miss = replace(miss, name=labels[miss.name])
            evidence.findings += (
                replace(each, name=labels[each.name], agreement=Agreement()) for each in kept
            )

    def _compare(
        self, cases: list[Case], criterion: Criterion, candidate: Path
    ) -> tuple[Evidence, list[Taps], dict[Case, Outputs]] | None:
        """None if the models cannot be opened alike, or show nothing even then."""
        model = _inlined(candidate)
        theirs = find_decisions(model.graph)
        if not (pairs := pair_decisions(self._original.decisions, [each.key for each in theirs])):
            return None
        self._options.progress("Comparing the values before thresholds and choices")
        examiner, taps = self._examiner(tuple(own for own, _ in pairs))
        other_taps = open_decisions(model, [theirs[other] for _, other in pairs])
        judge = examiner.judge(cases)
        if isinstance(judge, Failure) or [t.names for t in taps] != [t.names for t in other_taps]:
            return None
        results = {
            case: judge.expected.results[case] for case in cases if case in judge.expected.results
        }
        opened = Evidence(list(results), criterion, keeps_results=True)
        with stage_model(model, None) as staged:
            examiner.gather(opened, judge, staged.path, model, levels=(False,))
        tapped = {name for each in taps for name in each.names}
        other_layout = any(
            np.shape(result[name]) != np.shape(results[case][name])
            for case, result in opened.results.items()
            for name in tapped
        )
        scores = {each.scores: judge.expected.outputs[each.scores] for each in taps}
        if (
            opened.breakdown
            or other_layout
            or len(blind_outputs(scores, [*results.values()])) == len(scores)
        ):
            return None
        return opened, taps, results

    def _examiner(self, chosen: tuple[int, ...]) -> tuple[Examiner, list[Taps]]:
        if chosen not in self._opened:
            model = _inlined(self._original.path)
            decisions = find_decisions(model.graph)
            taps = open_decisions(model, [decisions[index] for index in chosen])
            path = self._cleanup.enter_context(stage_model(model, None)).path
            original = Original(path, self._options, self._runner, self._cleanup, {})
            # Rows that the pattern selects are still rows, though no score selects them now.
            outputs = {name: self._original.outputs[name] for name in self.names}
            outputs |= {name: original.outputs[name] for each in taps for name in each.names}
            self._opened[chosen] = Examiner(original, self._runner, self._options, outputs), taps
        return self._opened[chosen]


def _inlined(path: Path) -> ir.Model:
    model = load_model(path).model
    inline_functions(model)
    return model


def _is_respelled(taps: Taps, opened: Evidence, expected: dict[Case, Outputs], blind: bool) -> bool:
    """Whether the scores differ only in form, as logits and probabilities do.

    Such a pair may decide alike, if its thresholds differ too or are 0.
    """
    missed = {each.name for each in opened.findings if not each.passed}
    if taps.scores not in missed or missed.intersection(taps.others):
        return False
    shared = taps.threshold if blind and taps.threshold not in missed else None
    if shared and any(np.any(each[shared]) for each in expected.values()):
        return False
    return all(
        _rise_together(expected[case][taps.scores], result[taps.scores], taps.axis)
        for case, result in opened.results.items()
    )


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


def _excuse_ties(
    evidence: Evidence, opened: list[Finding], taps: list[Taps], names: list[str]
) -> None:
    """Scores that differ only by rounding, and yet are decided differently, were tied."""
    scores = {name for each in taps for name in (each.scores, *each.others)}
    rounded = {
        each.case for each in opened if each.name in scores and each.difference.max_abs_error
    }
    evidence.findings = [
        replace(each, difference=Difference(), allowance="tie")
        if not each.passed
        and each.name in names
        and each.case in rounded
        and each.tolerance.adjustable
        else each
        for each in evidence.findings
    ]
