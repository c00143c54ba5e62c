"""Tells what a search did, and what its figures do not show."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxfuse.report.optimization import SearchStep
from onnxfuse.shrink.items import Selection
from onnxfuse.shrink.mode import Mode
from onnxfuse.shrink.search.discontinuities import items_before_jumps
from onnxfuse.shrink.search.judges import Judges
from onnxfuse.shrink.search.search import Trial

_FARTHEST_GUESS = 4


def kept_wide(mode: Mode, selection: Selection) -> dict[str, str]:
    """What the budget kept from its narrowest form, the largest first; then what the policy did."""
    wider = [
        item for item in mode.items if item not in selection or selection[item] in item.forms[:-1]
    ]
    wider.sort(key=lambda item: -item.forms[-1].gain)
    return {
        item.name: selection[item].name if item in selection else item.wide for item in wider
    } | mode.excluded


def caveats(mode: Mode, selection: Selection, judges: Judges | None) -> Iterator[str]:
    if judges is None:
        yield "Neither error nor speed was measured (--no-verify), so no budget was applied."
    elif judges.split.invented and judges.split.given:
        yield "One example leaves none to test the result on, so invented inputs count too."
    elif judges.split.invented:
        yield "The error was measured on invented inputs; --inputs gives real ones."
    if not items_before_jumps(mode.model, mode.items).isdisjoint(selection):
        yield (
            f"Narrowed {mode.unit}s feed an op that rounds or picks, such as Ceil or ArgMax, "
            "so on some inputs a result can jump by more than the budget."
        )


def too_few(judges: Judges) -> Iterator[str]:
    for flag, needed in judges.scorecard.terms.needed.items():
        yield (
            f"The examples are too few to tell that {flag} holds on others, so the search kept the "
            f"outputs' values near too. About {needed:,} in --inputs would allow more."
        )


def search_steps(
    mode: Mode,
    trials: Sequence[Trial],
    best: Trial | None,
    speeds: tuple[float, float] | None,
    *,
    kept: bool,
) -> Iterator[SearchStep]:
    """`speeds` are those without any step and of `best`. The others' follow from their gain."""
    for trial in trials:
        speedup = None
        if speeds and best and trial.gain <= _FARTHEST_GUESS * best.gain:
            exact, narrow = (1 / each for each in speeds)
            time = exact - (exact - narrow) * trial.gain / best.gain
            speedup = 1 / max(time, narrow / 2)
        found = trial.measured
        yield SearchStep(
            len(trial.selection),
            trial.size,
            found.error,
            min(found.values("top1", "matched"), default=None),
            min(found.values("least_cosine"), default=None),
            found.strain,
            trial.passed,
            kept=kept and trial is best,
            speedup=speedup,
            timed=bool(speeds) and trial is best,
            order=min(found.values("order"), default=None),
            work_kept=mode.work_kept(trial.selection),
        )
