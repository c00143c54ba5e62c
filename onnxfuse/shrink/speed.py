"""Times the results of a search beside the exact output, where they will run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from onnxfuse.data.case import Case
from onnxfuse.errors import plural
from onnxfuse.options import RuntimeOptions
from onnxfuse.report.optimization import Shrink
from onnxfuse.run.deployments import deployments
from onnxfuse.run.race import race, winner
from onnxfuse.run.session import Session
from onnxfuse.run.timing import Pace, is_undecided
from onnxfuse.run.values import Feed
from onnxfuse.shrink.search.split import Split
from onnxfuse.signature.batch import BatchAxes

# A smaller gain is not worth any error.
_LEAST_GAIN = 1.05
_PACE = Pace(seconds=0.3, rounds=15)
_LONG_RUN = 0.2  # seconds


def why_untimed(options: RuntimeOptions) -> str | None:
    """The CPU's speed says nothing of another provider's."""
    with deployments(options) as runners:
        lacking = next((each.wanted for each in runners if each.missing), None)
    return lacking and (
        f"It was not timed, since provider {lacking} does not run here, and it may be slower than "
        "the exact output."
    )


def _quick_part(case: Case, batch: BatchAxes | None, original: Session) -> tuple[str, Feed]:
    """A row that keeps the processor this busy has the same gain as its whole batch."""
    count = batch.size(case.feed) if batch and not (batch.is_fixed or case.cache) else 1
    seconds = None if count == 1 or original.keep(case.feed) else original.time(1)
    if not (batch and isinstance(seconds, list)) or seconds[0] < 2 * _LONG_RUN:
        return case.label, case.feed
    rows = max(int(count * _LONG_RUN / seconds[0]), 1)
    return f"{plural(rows, 'row')} of {case.label}", batch.take(case.feed, range(rows))


class Speeds:
    """The first of `models` is the exact output. They are numbered in that order."""

    def __init__(
        self, original: Path, models: Sequence[ir.Model], split: Split, options: RuntimeOptions
    ) -> None:
        by_size = sorted((each for each in split.cases if not each.cache), key=lambda c: c.size)
        usual = by_size[(len(by_size) - 1) // 2]
        # A decoder spends its time on steps, and what speeds those up must not slow down a prompt.
        decisive = (usual, *split.generated)[-1]
        options.progress(f"Timing the result on {decisive.label}")
        cases, batch = dict.fromkeys([decisive, usual]), split.searched.batch

        def feeds(_path: Path, session: Session) -> list[tuple[str, Feed]]:
            return [_quick_part(each, batch, session) for each in cases]

        found = race([original, *models], options, feeds, _PACE)
        # The original only sets the scale.
        self._cases = [replace(each, timings=each.timings[1:]) for each in found.cases]
        self._decisive, self._notes = self._cases[:: len(cases)], found.notes

    @property
    def over_original(self) -> list[float]:
        return [each.speedup for each in self._cases[0].timings]

    def fastest(self) -> int:
        laps, others = ([each.timings for each in own] for own in (self._decisive, self._cases))
        return winner(laps, least_gain=_LEAST_GAIN, not_slower_in=others)

    def faster_of(self, usual: int, rival: int) -> int:
        """The rival only if it is clearly faster."""
        laps = [[each.timings[usual], each.timings[rival]] for each in self._decisive]
        return rival if winner(laps) else usual

    def recorded(self, record: Shrink, kept: int) -> Shrink:
        case, speeds = self._cases[0], self.over_original
        return replace(
            record,
            speedup=speeds[kept],
            exact_speedup=speeds[0],
            timed_on=case.label,
            timed_in=case.place,
        )

    def notes(self, kept: int) -> Iterator[str]:
        yield from self._notes
        for case in self._cases:
            exact, own = case.timings[0], case.timings[kept]
            where = f"In {case.place}, on {case.label},"
            if case is not self._cases[0]:
                yield f"{where} the speed is {own.speedup:.2f}x the original's."
            if own.speedup_high < exact.speedup_low:
                ratio = own.speedup / exact.speedup
                yield f"{where} it is slower than the exact output: {ratio:.2f}x that speed."
        for case in self._decisive:
            exact, *others = case.timings
            rival = case.timings[kept] if kept else max(others or [exact], key=lambda t: t.speedup)
            if others and is_undecided(exact, rival):
                yield (
                    f"The timing in {case.place} could not decide: the result has "
                    f"{rival.speedup_low / exact.speedup_high:.2f} to "
                    f"{rival.speedup_high / exact.speedup_low:.2f} times the speed of the exact "
                    "output. Run it again on a quieter machine."
                )
