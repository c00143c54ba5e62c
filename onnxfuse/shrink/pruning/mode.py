"""Pruning as the search sees it: each group is an item, and each of its widths a form."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph.facts import Array
from onnxfuse.graph.nodes import operands
from onnxfuse.ops import DeclinedError
from onnxfuse.report.optimization import PrunedLayer, Pruning
from onnxfuse.shrink.items import Form, Item, Selection
from onnxfuse.shrink.mode import Mode
from onnxfuse.shrink.observe import Observer
from onnxfuse.shrink.pruning.costs import Costs, widths_of
from onnxfuse.shrink.pruning.cutting import Change, Cut
from onnxfuse.shrink.pruning.fitting import Fitter, Spread
from onnxfuse.shrink.pruning.groups import Group, find_groups
from onnxfuse.shrink.pruning.ranking import Ranking, rank, with_ridge
from onnxfuse.shrink.search.probe import MOST_PROBED_WORK
from onnxfuse.shrink.switches import Switchboard
from onnxfuse.targets.finish import finished

# In multiplications: of one pass that a fit makes, of all such passes, and of all the probes.
_MOST_FITTED_WORK, _MOST_FITTING, _MOST_PROBING = 2e12, 2.4e12, 2e12
_FEWEST_FILES, _MOST_FILES = 2, 4
_MOST_PROBED_CASES = 16
# With this many rows for each input, a refit pays even where the group loses nothing.
_ROWS_TO_REPAIR = 2
# A smaller group is only refitted.
_LEAST_SHARE = 0.002
# A sublayer that is gone also saves its passes over the tokens.
_WHOLE_SUBLAYER = 1.1
# A wider covariance would take over a gigabyte, and minutes to invert.
_WIDEST = 12_288


@dataclass(frozen=True)
class _Ranked:
    group: Group
    ranking: Ranking
    widths: dict[Form, int]
    probed: Form
    probe: Change  # which gives the reader the result that it has in the probed form


class Pruned(Mode):
    """`wide` is recognised, and not yet lowered. `complete` makes a file of a pruned copy of it.

    `folder` must last as long as the mode.
    """

    unit, is_fitted = "layer", True
    complete: Callable[[ir.Model], ir.Model]
    narrowing: Mode | None = None  # what `complete` applies

    def __init__(self, wide: Workspace, observer: Observer, folder: Path) -> None:
        super().__init__(wide)
        groups, self.excluded = find_groups(wide)
        groups = [each for each in groups if self._can_be_cut(each)]
        self._ranked: dict[Item, _Ranked] = {}
        self._repairing: set[Group] = set()
        # How many examples would do for the group that needs the fewest, if these are too few.
        self.examples_needed: float | None = None
        if not groups:
            return
        self._costs = costs = Costs(wide, groups, observer)
        self.work_per_example = costs.total
        case_work = max(costs.total * observer.examples_per_case, 1)
        probing = _MOST_PROBING / len(groups) / min(case_work, MOST_PROBED_WORK)
        self.probed_cases = int(np.clip(probing, 2, _MOST_PROBED_CASES))
        observer = observer.on_at_most(_MOST_FITTED_WORK / max(costs.total, 1))
        self._groups, self._fitter = groups, Fitter(wide, groups, observer, folder)
        examples = len(observer.cases) * observer.examples_per_case
        files = _MOST_FITTING // max(costs.total * examples, 1)
        self.most_files = int(np.clip(files, _FEWEST_FILES, _MOST_FILES))
        self._survey(examples)
        self.items = list(self._ranked)

    def _can_be_cut(self, group: Group) -> bool:
        try:
            if (width := group.reader.channels * group.reader.places) > _WIDEST:
                raise DeclinedError(f"its {width:,} inputs are more than {_WIDEST:,}")
            if group.has_a_choice:
                Cut(self.wide, {group: np.arange(1, group.units)})
        except DeclinedError as reason:
            self.excluded[group.name] = str(reason)
            return False
        return True

    def _survey(self, examples: float) -> None:
        lacking = []
        for group, spread in self._fitter.survey():
            if spread.rows >= _ROWS_TO_REPAIR * len(spread.mean):
                self._repairing.add(group)
            if not group.has_a_choice or self._costs.of(group) < _LEAST_SHARE * self._costs.total:
                continue
            if spread.rows < len(spread.mean):
                lacking.append(examples * len(spread.mean) / max(spread.rows, 1))
                reason = (
                    f"the examples give {spread.rows:,} rows for its {len(spread.mean):,} inputs"
                )
                self.excluded[group.name] = reason
            elif np.isfinite(spread.covariance).all():
                try:
                    self._add(group, spread)
                except np.linalg.LinAlgError:
                    self.excluded[group.name] = "its inputs differ too much in size to be ranked"
        self.examples_needed = None if self._ranked else min(lacking, default=None)

    def _add(self, group: Group, spread: Spread) -> None:
        weights = group.reader.weights().reshape(len(spread.mean), -1)
        ranking = rank(spread.covariance, spread.rows, weights, group.units)
        if not (widths := widths_of(group, ranking.free)):
            return
        losses = {width: ranking.losses[group.units - width - 1] + 1e-30 for width in widths}
        half = min(group.units / 2, group.units - ranking.free - 1)
        probed = next((width for width in widths if width <= half), widths[-1])
        work, forms = self._costs.of(group), {}
        for width in widths:
            gain = work * (1 - width / group.units if width else _WHOLE_SUBLAYER)
            noise = math.sqrt(losses[width] / losses[probed])
            forms[Form(f"{width} of {group.units}", gain, noise)] = width
        item = Item(group.name, tuple(forms), (group.reader.node,))
        change = _without(group, ranking.kept(probed), spread, weights)
        form = list(forms)[widths.index(probed)]
        self._ranked[item] = _Ranked(group, ranking, forms, form, change)

    def attempts(self) -> Iterator[Selection]:
        yield {item: each.probed for item, each in self._ranked.items()}

    def trying(self, selection: Selection) -> str:
        return f"Trying {self.work_kept(selection):.0%} of the work"

    def work_kept(self, selection: Selection) -> float:
        return self.record(selection).work_kept

    def is_free(self, selection: Selection) -> bool:
        """Whether only dead and repeated units go."""
        own = ((self._ranked[item], form) for item, form in selection.items())
        return all(e.group.units - e.widths[form] <= e.ranking.free for e, form in own)

    def as_measured(self, path: Path) -> AbstractContextManager[Path]:
        return self.narrowing.as_measured(path) if self.narrowing else nullcontext(path)

    def build(self, selection: Selection) -> ir.Model:
        kept = {
            each.group: each.ranking.kept(each.widths[selection[item]])
            for item, each in self._ranked.items()
            if item in selection
        }
        losing = {layer for group in kept for layer in (group.reader, *group.gates)}
        later = dropwhile(lambda each: each.reader not in losing, self._groups)
        refitted = [each for each in later if each.reader in losing or each in self._repairing]
        cut = Cut(self.wide, kept)
        cut.apply(self._fitter.refit(cut, refitted))
        return self.complete(finished(cut.workspace))

    def wire(self, board: Switchboard) -> None:
        def probed(ranked: _Ranked, node: ir.Node, build: Builder) -> ir.Value:
            reader, change = ranked.group.reader, ranked.probe
            weights, bias = reader.weights(), reader.bias()
            weights = weights + change.weights.reshape(weights.shape)
            bias = change.bias + (0 if bias is None else bias)
            return reader.applied(operands(node)[0], weights, bias, build)

        for item, each in self._ranked.items():
            board.switch(each.group.reader.node, item, partial(probed, each))

    def record(self, selection: Selection) -> Pruning:
        widths = {
            e.group: e.widths[selection[i]] for i, e in self._ranked.items() if i in selection
        }
        layers = [
            PrunedLayer(
                group.name,
                "heads" if group.has_heads else "channels",
                group.units,
                widths.get(group, group.units),
            )
            for group in (each.group for each in self._ranked.values())
        ]
        shares = {group: width / group.units for group, width in widths.items()}
        return Pruning(layers, self._costs.share_kept(shares) if shares else 1.0, self.excluded)


def _without(group: Group, kept: Array, spread: Spread, weights: Array) -> Change:
    """The reader ignores the other units, and those that stay predict them as well as they can."""
    stays = np.repeat(np.isin(np.arange(group.units), kept), len(weights) // group.units)
    damped, change = with_ridge(spread.covariance, spread.rows), -weights.astype(np.float64)
    lost = damped[np.ix_(stays, ~stays)] @ weights[~stays]
    change[stays] = np.linalg.solve(damped[np.ix_(stays, stays)], lost)
    return Change(change.astype(np.float32), (-spread.mean @ change).astype(np.float32))
