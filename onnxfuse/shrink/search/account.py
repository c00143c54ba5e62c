"""Tells what a search did, and what its figures do not show."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxfuse.parity.budgeting import Budget
from onnxfuse.report.optimization import SearchStep
from onnxfuse.shrink.cases import Cases
from onnxfuse.shrink.items import Selection
from onnxfuse.shrink.mode import Mode
from onnxfuse.shrink.search.discontinuities import items_before_jumps
from onnxfuse.shrink.search.measurement import rows_needed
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


def caveats(mode: Mode, selection: Selection, cases: Cases | None) -> Iterator[str]:
    if cases is None:
        yield "The error was not measured (--no-verify), so no budget was applied."
    elif cases.invented and cases.given:
        yield "Too few --inputs were left to hold some back, so invented inputs count too."
    elif cases.invented:
        yield "The error was measured on invented inputs; --inputs gives real ones."
    if not items_before_jumps(mode.model, mode.items).isdisjoint(selection):
        yield (
            f"Narrowed {mode.unit}s feed an op that rounds or picks, such as Ceil or ArgMax, "
            "so on some inputs a result can jump by more than the budget."
        )


def held_out_labels(trial: Trial, budget: Budget) -> Iterator[str]:
    if budget.min_top1 and (share := trial.held_out.top1):
        found = f"On the held-out inputs, {share.agreeing:,} of {share.rows:,} results agree."
        if not trial.held_out.is_conclusive:
            found += (
                f" That is too few to tell whether {100 * budget.min_top1:g}% holds on others;"
                f" about {3 * rows_needed(budget.min_top1):,} in --inputs would tell."
            )
        yield found


def search_steps(
    trials: Sequence[Trial], best: Trial, speeds: tuple[float, float] | None, *, kept: bool
) -> Iterator[SearchStep]:
    """`speeds` are those of the exact output and of `best`. The others' follow from their gain."""
    for trial in trials:
        speedup = None
        if speeds and trial.gain <= _FARTHEST_GUESS * best.gain:
            exact, narrow = (1 / each for each in speeds)
            time = exact - (exact - narrow) * trial.gain / best.gain
            speedup = 1 / max(time, narrow / 2)
        found = trial.measured
        yield SearchStep(
            len(trial.selection),
            trial.size,
            found.error,
            found.top1.value if found.top1 else None,
            found.least_cosine,
            found.strain,
            trial.passed,
            kept=kept and trial is best,
            speedup=speedup,
            timed=bool(speeds) and trial is best,
        )
