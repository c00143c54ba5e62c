"""Decides what each output is held to: by the user's budget, or else by its kind."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from onnxfuse.errors import InputError
from onnxfuse.graph.interface import list_names
from onnxfuse.metrics.budget import LIMITS, Budget, agreements, flag_of
from onnxfuse.metrics.cosine import Cosine
from onnxfuse.metrics.error import Error
from onnxfuse.metrics.metric import Metric
from onnxfuse.metrics.results import Output
from onnxfuse.signature.kinds import Kind, Meaning

_ERROR, _TOP1, _ORDER = "max_error", "min_top1", "min_order"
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


@dataclass
class Terms:
    """`outputs` come with what is known or guessed of them."""

    outputs: Sequence[Output]
    terms: list[Term] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    suggestions: list[str] = field(default_factory=list)
    # For each flag whose examples are too few to tell that it holds on others: how many would.
    needed: dict[str, int] = field(default_factory=dict)

    def inform(self) -> None:
        """Adds the figures that each output's kind offers, even if that is a guess."""
        for output in self.outputs:
            own = {each.metric.name for each in self._own(output)}
            if output.meaning.kind == "embedding" and Cosine.name not in own:
                self.terms.append(Term(Cosine(output, None)))
            if own.isdisjoint({"top1", "matched"}):
                is_likely = self._may_be_classes(output) and output.position_axes(None) <= 2
                taken = _taken_for(output, "classes") if is_likely else output
                self.terms += map(Term, agreements(taken, None))

    def hold_to(self, budget: Budget) -> None:
        for name, limit in budget.limits.items():
            self._add_given(name, limit)
        for output in self.outputs:
            self._complete(output, budget)
        for output in self.outputs:
            self._replace_blind(output)
            # The report always has the error.
            if output.is_float and all(t.metric.name != Error.name for t in self._own(output)):
                self.terms.append(Term(Error(self._plain(output), None)))
        self.inform()

    def be_cautious(self) -> None:
        """Where the examples are too few for a share, the values must stay near too."""
        for term in list(self.terms):
            if term.budget and (count := term.metric.examples_needed):
                self.needed[f"{flag_of(term.budget)} {term.limit:g}"] = count
                self._add_default(self._plain(term.metric.output), _ERROR)

    @property
    def limits(self) -> dict[str, float]:
        """By the field of `BudgetOptions`: the limit that was given, or else a default in use."""
        ordered = sorted(self.terms, key=lambda each: each.is_given)
        return {t.budget: t.limit for t in ordered if t.budget and t.limit is not None}

    def _own(self, output: Output) -> list[Term]:
        return [t for t in self.terms if t.budget and t.metric.output.name == output.name]

    def _is_guess(self, output: Output) -> bool:
        known = output.signature.kinds.get(output.name)
        return output.meaning.kind != "detections" and (known is None or known.source == "guess")

    def _may_be_classes(self, output: Output) -> bool:
        is_likely = output.signature.outputs[output.name].may_be_scores
        return is_likely and _may_be(output, "classes", is_guess=self._is_guess(output))

    def _plain(self, output: Output) -> Output:
        """Without what is only guessed."""
        return _taken_for(output, "numbers") if self._is_guess(output) else output

    def _add(self, output: Output, name: str, limit: float, *, is_given: bool) -> bool:
        metrics = list(LIMITS[name].metrics(output, limit))
        self.terms += (Term(each, name, limit, is_given) for each in metrics)
        return bool(metrics)

    def _add_default(self, output: Output, name: str, limit: float | None = None) -> bool:
        is_there = any(each.budget == name for each in self._own(output))
        return is_there or self._add(output, name, limit or LIMITS[name].default, is_given=False)

    def _add_given(self, name: str, limit: float) -> None:
        """A flag says what the user takes the outputs for, where nothing else shows that."""
        implied, used = (
            LIMITS[name].implies,
            [o for o in self.outputs if o.meaning.kind != "unused"],
        )
        taken = [
            output
            for output in used
            if self._add(
                output if implied or name == _ORDER else self._plain(output),
                name,
                limit,
                is_given=True,
            )
        ]
        if not taken and implied:
            unknown = [o for o in used if _may_be(o, implied, is_guess=self._is_guess(o))]
            likely = [o for o in unknown if o.signature.outputs[o.name].may_be_scores] or unknown
            for output in unknown if implied == "embedding" else likely:
                if self._add(_taken_for(output, implied), name, limit, is_given=True):
                    taken.append(output)
                    # Which of several is meant is a guess, so each keeps its values too.
                    if len(likely) > 1 and implied == "classes":
                        self._add_default(self._plain(output), _ERROR)
        if not taken and name != _ERROR and (name != _TOP1 or not _finds_nothing(used)):
            raise InputError(_refusal(name, [self._plain(each) for each in used]))
        for output in taken if name == _TOP1 else ():
            if output.meaning.kind != "thresholds" and len(axes := output.meaning.axes) > 1:
                self.notes.append(
                    f"Nothing shows which axis of {output.name} holds its classes, so each of "
                    f"{list_names([*map(str, axes)])} had to agree; "
                    f"--output-kind {output.name}=classes:AXIS says which."
                )

    def _complete(self, output: Output, budget: Budget) -> None:
        plain, limits = self._plain(output), budget.limits
        kind, error = plain.meaning.kind, limits.get(_ERROR, budget.default_error)
        if kind == "unused" or (kind == "cache" and error is None):
            return
        if budget.default_error or (not limits and not output.examples.are_real):
            # A classifier gives all noise one label, which would agree however large the error.
            self._add_default(plain, _ERROR, budget.default_error)
        if kind == "labels" and error is not None and not self._own(output):
            # The error of labels is the share that changes.
            metrics = LIMITS[_TOP1].metrics(plain, max(1 - error, 1e-9))
            self.terms += (Term(each, _ERROR, error, bool(limits)) for each in metrics)
        elif kind == "thresholds" and _TOP1 in limits:
            # The user's threshold may be another, so the scores must stay near as well.
            self._add_default(
                plain, _ERROR, max(round(2 - 2 * limits[_TOP1], 9), LIMITS[_ERROR].default)
            )
        elif not self._own(output) or (not limits and output.examples.are_real):
            names = [name for name, limit in LIMITS.items() if kind in limit.default_for]
            names += [_ORDER] if kind == "thresholds" and not limits else []
            for name in names if output.examples.are_real or kind == "labels" else [_ERROR]:
                self._add_default(plain, name)
        if not limits and self._is_guess(output) and output.examples.are_real:
            self.suggestions += self._offer(output)

    def _offer(self, output: Output) -> Iterator[str]:
        if self._may_be_classes(output):
            yield f"--min-top1 0.95, if {output.name} holds scores of classes."
        elif output.meaning.kind == "embedding":
            yield f"--min-cosine 0.99, if {output.name} holds embeddings."

    def _replace_blind(self, output: Output) -> None:
        for term in self._own(output):
            was_held = any(each.budget == _ERROR for each in self._own(output))
            if (why := term.metric.blindness) and term.budget and not was_held:
                is_held = self._add_default(self._plain(output), _ERROR)
                self.notes.append(
                    f"The original's {output.name} {why}, so {flag_of(term.budget)} shows nothing"
                    + (", and its values were judged too." if is_held else ".")
                )


def _taken_for(output: Output, kind: Kind) -> Output:
    if output.meaning.kind == kind:
        return output
    rank = max((each.ndim for each in output.values()), default=0)
    axes = (rank - 1,) if kind == "embedding" else output.meaning.axes
    return replace(output, meaning=Meaning(kind, axes))


def _may_be(output: Output, kind: Kind, *, is_guess: bool) -> bool:
    if not output.is_float or not output.signature.outputs[output.name].follows_data:
        return False
    if kind == "embedding":
        is_row = all(
            v.shape[-1:] > (1,) and v.ndim - 1 != output.batch_axis for v in output.values()
        )
        return is_row and output.meaning.kind not in ("cache", "detections")
    sizes = (
        v.shape[axis] for v in output.values() for axis in output.meaning.axes if axis < v.ndim
    )
    return is_guess and max(sizes, default=0) > 1


def _finds_nothing(outputs: Sequence[Output]) -> bool:
    return any(each.meaning.kind == "detections" for each in outputs)


def _refusal(name: str, outputs: Sequence[Output]) -> str:
    cause = f"{flag_of(name)}: no output holds {LIMITS[name].wants}"
    for output in (each for each in outputs if each.meaning.kind != "cache"):
        kind = output.meaning.kind
        flags = [flag_of(each) for each, limit in LIMITS.items() if kind in limit.default_for]
        return (
            f"{cause}; {output.name} holds {_KINDS.get(kind, kind)}, so use "
            f"{' or '.join(reversed(flags))}, or say what it holds with --output-kind"
        )
    return cause
