"""`--min-same`: the share of a program's results that stay the same.

Three kinds of run tell which lines are results. The first run of the original prints them. A second
shows what varies by itself. Runs with a disturbed model show what depends on the model.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from onnxfuse.metrics.shares import wilson_bound
from onnxfuse.program.printed import Line, Slot, Token, paired
from onnxfuse.program.program import Run
from onnxfuse.report.program import Change

# Decimals may differ by this share of their column's size in an exact run.
ROUNDING = 1e-4
_VERY_SURE = 2.33  # standard deviations, for 99%
_FEWEST_WITH_A_LABEL, _FEWEST_WHOLE = 3, 5
_UNMOVED = 0.1  # So many lines for each result are taken for headings.

Place = tuple[Line, int]


@dataclass(frozen=True)
class Tally:
    count: int  # the results, and any other lines that changed
    changes: list[Change]
    # Of the results that are not the commonest answer: how many there are, and how many stay.
    rare: int
    rare_kept: int

    @property
    def same(self) -> int:
        return self.count - len(self.changes)

    def keeps_rare_answers(self, least: float) -> bool:
        """A rare answer could vanish within a share of all lines."""
        if not self.rare:
            return True
        hoped = wilson_bound(self.rare_kept, self.rare, _VERY_SURE)
        return self.rare_kept >= self.rare * least / 2 and hoped >= 2 * least - 1


class Results:
    def __init__(self, first: Run, second: Run, disturbed: Sequence[Run]) -> None:
        # Threads and processes print in any order.
        self._is_shuffled = _is_reordered(first.lines, second.lines)
        self._lines = self._in_order(first.lines)
        # What varies by itself: whole lines, the forms of lines that come and go, and numbers.
        self._varying: set[Line] = set()
        self._passing_forms: set[str] = set()
        self._varying_places: set[Place] = set()
        self._ignored_slots: set[Slot] = set()
        # For each result, the span of its tokens that a disturbed model changes.
        self._answers: dict[Line, range] = {}
        self._learn_what_varies(second)
        self._learn_what_depends(disturbed)

    def __len__(self) -> int:
        return len(self._answers)

    @property
    def are_all_found(self) -> bool:
        """Whether another disturbance could show little. A rare answer may hide in a few lines."""
        others = len(self._lines) - len(self) - len(self._varying)
        is_varied = 2 * len(self._rare(ROUNDING)) >= len(self)
        return bool(self) and others <= (_UNMOVED * len(self) if is_varied else 0)

    @property
    def left_out(self) -> int:
        return len(self._varying)

    @property
    def varies(self) -> bool:
        return bool(self._varying or self._varying_places)

    @property
    def are_all_alike(self) -> bool:
        """Whether a model that always gives one answer would print them."""
        answers = {self._answer(line, lambda at: at[0].tokens[at[1]]) for line in self._answers}
        return len(self) > 1 and len(answers) == 1

    def tally(self, run: Run, error: float) -> Tally:
        """`error` is how far a decimal may move, as a share of its column's size."""
        changes, changed = [], set()
        for old, new in self._pairs(run):
            if old is None:
                assert new
                if new.form not in self._passing_forms:
                    changes.append(Change(new.number, None, new.text))
            elif old not in self._varying and (new is None or self._differ(old, new, error)):
                changes.append(Change(old.number, old.text, new.text if new else None))
                changed.add(old)
        rare = self._rare(error)
        count = len(self._answers.keys() - changed) + len(changes)
        changes.sort(key=lambda each: each.line)
        return Tally(count, changes, len(rare), len(rare - changed))

    def _in_order(self, lines: list[Line]) -> list[Line]:
        return _sorted(lines) if self._is_shuffled else lines

    def _pairs(self, run: Run) -> Iterator[tuple[Line | None, Line | None]]:
        other = self._in_order(run.lines)
        for a, b in paired(self._lines, other):
            yield None if a is None else self._lines[a], None if b is None else other[b]

    def _learn_what_varies(self, second: Run) -> None:
        for old, new in self._pairs(second):
            if old and new and old.form == new.form:
                unequal = _unequal(old, new, lambda line, at: _rounding(line.tokens[at]))
                self._varying_places |= {(old, at) for at in unequal}
            else:
                self._varying |= {old} if old else set()
                self._passing_forms |= {each.form for each in (old, new) if each}
        # A timing may come out the same twice, so its like in other lines is left out too.
        seen = Counter(line.slot(at) for line, at in self._places())
        varied = Counter(line.slot(at) for line, at in self._varying_places)
        self._ignored_slots = {slot for slot, count in varied.items() if 2 * count > seen[slot]}
        self._ignored_slots |= {own.slot(at) for own, at in self._varying_places if own.is_time(at)}

    def _learn_what_depends(self, disturbed: Sequence[Run]) -> None:
        times = {line.slot(at) for line, at in self._places() if line.is_time(at)}
        own_counts = Counter(line.text for line in self._lines)
        for run in disturbed:
            # Once lines have come or gone, one that is still there may only have lost its partner.
            is_even = len(run.lines) == len(self._lines)
            gone = own_counts - Counter(line.text for line in run.lines)
            for old, new in self._pairs(run):
                if old is None or old in self._varying or not (is_even or old.text in gone):
                    continue
                if new is None and run.failure:
                    continue
                if new is None or self._differ(old, new, ROUNDING, by_column=False):
                    span = self._span(old, new)
                    known = self._answers.get(old, span)
                    self._answers[old] = min(known, span, key=len)
                    kept = {token.text for token in new.tokens} if new else set()
                    times -= {old.slot(at) for at in span if old.tokens[at].text not in kept}
        # A faster model changes a time that no disturbed one did.
        self._ignored_slots |= times

    def _places(self) -> Iterator[Place]:
        return (
            (line, at)
            for line in self._lines
            for at, token in enumerate(line.tokens)
            if token.kind != "text"
        )

    def _is_ignored(self, line: Line, at: int) -> bool:
        return line.tokens[at].kind != "text" and (
            (line, at) in self._varying_places or line.slot(at) in self._ignored_slots
        )

    def _differ(self, old: Line, new: Line, error: float, *, by_column: bool = True) -> bool:
        if old.text == new.text:
            return False

        def allowed(old: Line, at: int) -> float:
            if not by_column or (old, at) not in self._columns:
                return max(_rounding(old.tokens[at]), error * abs(float(old.tokens[at].text)))
            size, last_digit = self._columns[old, at]
            return max(error * size, last_digit)

        return old.form != new.form or any(
            not self._is_ignored(old, at) for at in _unequal(old, new, allowed)
        )

    def _span(self, old: Line, new: Line | None) -> range:
        """What is left of a line without the start and the end that it shares with another."""
        own = [None if self._is_ignored(old, at) else t for at, t in enumerate(old.tokens)]

        def shared(left: Sequence[Token | None], right: Sequence[Token]) -> int:
            equal = (a is None or a == b for a, b in zip(left, right, strict=False))
            return sum(takewhile(bool, equal))

        other = new.tokens if new else []
        start = shared(own, other)
        return range(start, len(own) - shared(own[start:][::-1], other[start:][::-1]))

    @cached_property
    def _columns(self) -> dict[Place, tuple[float, float]]:
        """For each decimal of a result: its column's size, and the finest last digit there."""
        labels = {line: line.before(span.start) for line, span in self._answers.items()}
        uses = Counter(labels.values())
        columns: dict[Hashable, list[Place]] = defaultdict(list)
        for line, label in labels.items():
            decimals = [at for at, token in enumerate(line.tokens) if token.kind == "decimal"]
            for number, at in enumerate(decimals):
                key = uses[label] >= _FEWEST_WITH_A_LABEL and label, len(decimals), number
                columns[key].append((line, at))
        found: dict[Place, tuple[float, float]] = {}
        for places in columns.values():
            tokens = {place: place[0].tokens[place[1]] for place in places}
            sizes = {place: abs(float(token.text)) for place, token in tokens.items()}
            # The largest are set aside, since a total among its parts would set the size alone.
            usual = sorted(sizes.values())[: len(places) - 1 - len(places) // 50] or [0.0]
            size = math.hypot(*usual) / math.sqrt(len(usual))
            size = size if math.isfinite(size) else 0.0
            finest = min(token.last_digit for token in tokens.values())
            # Labels may be printed as floats, and 101.0 is then no nearer to 100.0 than 7.0 is.
            are_whole = len(places) >= _FEWEST_WHOLE and all(map(float.is_integer, sizes.values()))
            most = 1.0 if are_whole else math.inf
            for place, own in sizes.items():
                found[place] = min(own if own > usual[-1] else size, most), finest
        return found

    def _answer(self, line: Line, decimal: Callable[[Place], Hashable]) -> Hashable:
        return tuple(
            decimal((line, at)) if line.tokens[at].kind == "decimal" else line.tokens[at]
            for at in self._answers[line]
            if not self._is_ignored(line, at)
        )

    def _rare(self, error: float) -> set[Line]:
        def coarse(place: Place) -> float:
            size, last_digit = self._columns[place]
            steps = float(place[0].tokens[place[1]].text) / (2 * max(error * size, last_digit))
            return round(steps) if math.isfinite(steps) else steps

        answers = {line: self._answer(line, coarse) for line in self._answers}
        commonest = [answer for answer, _ in Counter(answers.values()).most_common(1)]
        return {line for line, answer in answers.items() if answer not in commonest}


def _rounding(token: Token) -> float:
    return ROUNDING * abs(float(token.text))


def _unequal(old: Line, new: Line, allowed: Callable[[Line, int], float]) -> Iterator[int]:
    """The places at which two lines of one form differ. A whole number may be a label."""
    for at, (a, b) in enumerate(zip(old.tokens, new.tokens, strict=False)):
        if a == b:
            continue
        is_measured = a.is_number and b.is_number and "decimal" in (a.kind, b.kind)
        if not (
            is_measured and abs(float(a.text) - float(b.text)) <= allowed(old, at) * (1 + 1e-9)
        ):
            yield at


def _sorted(lines: list[Line]) -> list[Line]:
    return sorted(lines, key=lambda line: (line.outline, line.text))


def _is_reordered(first: list[Line], second: list[Line]) -> bool:
    pairs = paired(first, second)
    unequal = [
        (a, b) for a, b in pairs if a is None or b is None or first[a].outline != second[b].outline
    ]
    gone = Counter(first[a].outline for a, _ in unequal if a is not None)
    come = Counter(second[b].outline for _, b in unequal if b is not None)
    return 2 * (gone & come).total() > gone.total()
