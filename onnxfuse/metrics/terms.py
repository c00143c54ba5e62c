"""Decides what each output is held to: by the user's budget, or else by its kind."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxfuse.errors import InputError
from onnxfuse.metrics.budget import LIMITS, Budget, agreements, flag_of
from onnxfuse.metrics.cosine import Cosine
from onnxfuse.metrics.error import Error
from onnxfuse.metrics.metric import Metric
from onnxfuse.metrics.results import Output

_ERROR, _TOP1 = "max_error", "min_top1"
_TAKEN = "Only --min-top1 says that {name} holds scores of classes; other numbers need --max-error."
_KINDS = {
    "classes": "scores of classes",
    "thresholds": "scores that are read against a threshold",
    "embedding": "embeddings",
    "score": "one score for each example",
    "numbers": "plain numbers",
}


@dataclass(frozen=True)
class Term:
    metric: Metric
    budget: str | None = None  # its field of `BudgetOptions`; None if it only informs
    limit: float | None = None  # as that flag would state it
    is_given: bool = False

    @property
    def flag(self) -> str | None:
        return self.budget and f"{flag_of(self.budget)} {self.limit:g}"


class Terms:
    """Without a budget, all of them only inform. Raises InputError for a flag with no meaning."""

    def __init__(self, outputs: Sequence[Output], budget: Budget | None) -> None:
        self._by_output: dict[str, list[Term]] = defaultdict(list)
        self.notes: list[str] = []
        self.suggestions: list[str] = []
        # For each flag whose examples are too few to tell that it holds on others: how many would.
        self.needed: dict[str, int] = {}
        used = [each for each in outputs if each.meaning.kind != "unused"]
        for name, limit in budget.limits.items() if budget else ():
            self._add_given(used, name, limit)
        for output in used:
            if budget and budget.defaults != "none":
                self._add_defaults(output, budget)
            if budget:
                self._stand_in_for_blind(output)
            self._inform(output, of_error=bool(budget))

    def __iter__(self) -> Iterator[Term]:
        return (term for own in self._by_output.values() for term in own)

    @property
    def limits(self) -> dict[str, float]:
        """By the field of `BudgetOptions`: the limit that was given, or else a default in use."""
        ordered = sorted(self, key=lambda each: each.is_given)
        return {t.budget: t.limit for t in ordered if t.budget and t.limit is not None}

    def be_cautious(self) -> None:
        """Where the examples are too few for a share, the values must stay near too."""
        for term in list(self):
            if term.flag and (count := term.metric.examples_needed()):
                self.needed[term.flag] = count
                self._hold(term.metric.output, _ERROR)

    def _add(self, output: Output, name: str, limit: float, *, is_given: bool = False) -> bool:
        metrics = list(LIMITS[name].metrics(output, limit))
        self._by_output[output.name] += (Term(each, name, limit, is_given) for each in metrics)
        return bool(metrics)

    def _held_to(self, output: Output) -> set[str]:
        return {each.budget for each in self._by_output[output.name] if each.budget}

    def _hold(self, output: Output, name: str, limit: float | None = None) -> bool:
        """To a default, unless that flag holds for it already."""
        is_held = name in self._held_to(output)
        return is_held or self._add(output.as_shown, name, limit or LIMITS[name].default)

    def _add_given(self, outputs: Sequence[Output], name: str, limit: float) -> None:
        """A flag says what the user takes the outputs for, where nothing else shows that."""
        implied = LIMITS[name].implies
        meant = [each if implied else each.as_shown for each in outputs]
        taken = [each for each in meant if self._add(each, name, limit, is_given=True)]
        if implied and not taken:
            possible = [each.taken_for(implied) for each in outputs if each.may_hold(implied)]
            likely = [each for each in possible if LIMITS[name].suits(each.traits)] or possible
            taken = [each for each in likely if self._add(each, name, limit, is_given=True)]
            for each in taken if name == _TOP1 else ():
                self.notes += [_TAKEN.format(name=each.name)] if len(each.meaning.axes) == 1 else []
                if taken[1:]:  # Which of several is meant is a guess, so each keeps its values too.
                    self._hold(each, _ERROR)
        for each in (each for each in taken if name == _TOP1 and each.meaning.axes[1:]):
            self._hold(each, _ERROR)
            self.notes.append(
                f"Nothing shows which axis of {each.name} holds its classes, so each had to agree, "
                f"and its values too; --output-kind {each.name}=classes:AXIS says which."
            )
        finds_nothing = name == _TOP1 and any(o.meaning.kind == "detections" for o in outputs)
        if not (taken or name == _ERROR or finds_nothing):
            raise InputError(_refusal(name, outputs))

    def _add_defaults(self, output: Output, budget: Budget) -> None:
        kind, are_real = output.as_shown.meaning.kind, output.examples.are_real
        error = budget.limits.get(_ERROR, budget.default_error)
        if budget.default_error:
            self._hold(output, _ERROR, budget.default_error)
        if kind == "labels" and error is not None and not self._held_to(output):
            # The error of labels is the share that changes.
            metrics = LIMITS[_TOP1].metrics(output, max(1 - error, 1e-9))
            terms = (Term(each, _ERROR, error, bool(budget.limits)) for each in metrics)
            self._by_output[output.name] += terms
        elif kind != "cache" and not (budget.limits and self._held_to(output)):
            # A classifier gives all noise one label, which would agree however large the error.
            names = [name for name, limit in LIMITS.items() if kind in limit.default_for]
            if budget.by_program:  # The worst cosine or order says little of what a program bears.
                names = [_TOP1] if _TOP1 in names else [_ERROR]
            for name in names if are_real or kind == "labels" else [_ERROR]:
                self._hold(output, name)
        if output.is_guess and are_real and not budget.limits:
            self.suggestions += _offer(output)

    def _stand_in_for_blind(self, output: Output) -> None:
        for term in list(self._by_output[output.name]):
            if term.budget and _ERROR not in self._held_to(output) and term.metric.blindness:
                ending = ", and its values were judged too." if self._hold(output, _ERROR) else "."
                self.notes.append(
                    f"The original's {output.name} {term.metric.blindness}, so "
                    f"{flag_of(term.budget)} shows nothing{ending}"
                )

    def _inform(self, output: Output, *, of_error: bool) -> None:
        """Adds the figures that its kind offers, even if that is a guess."""
        own = self._by_output[output.name]
        measured = {each.metric.name for each in own}
        if of_error and output.is_float and Error.name not in measured:
            own.append(Term(Error(output.as_shown, None)))
        if output.meaning.kind == "embedding" and Cosine.name not in measured:
            own.append(Term(Cosine(output, None)))
        if measured.isdisjoint({"top1", "matched"}):
            is_likely = _is_like_classes(output) and output.position_axes(None) <= 2
            own += map(Term, agreements(output.taken_for("classes") if is_likely else output, None))


def _is_like_classes(output: Output) -> bool:
    is_plain = output.meaning.kind in ("numbers", "classes")
    return is_plain and output.traits.may_be_scores and output.may_hold("classes")


def _offer(output: Output) -> Iterator[str]:
    if _is_like_classes(output):
        yield f"--min-top1 {LIMITS[_TOP1].default:g}, if {output.name} holds scores of classes."
    elif output.meaning.kind == "embedding":
        yield f"--min-cosine {LIMITS['min_cosine'].default:g}, if {output.name} holds embeddings."


def _refusal(name: str, outputs: Sequence[Output]) -> str:
    cause = f"{flag_of(name)}: no output holds {LIMITS[name].wants}"
    for output in (each.as_shown for each in outputs if each.meaning.kind != "cache"):
        kind = output.meaning.kind
        flags = [flag_of(each) for each, limit in LIMITS.items() if kind in limit.default_for]
        return (
            f"{cause}; {output.name} holds {_KINDS.get(kind, kind)}, so use "
            f"{' or '.join(reversed(flags))}, or say what it holds with --output-kind"
        )
    return cause
