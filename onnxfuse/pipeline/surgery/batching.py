"""`--input-shape` with another batch: which axes that is, and which rewrite keeps rows apart."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from onnxfuse.errors import InputError, UnverifiableError
from onnxfuse.graph.fingerprint import fingerprint
from onnxfuse.graph.interface import read_interface
from onnxfuse.parity.edits.experiments import Experimenter
from onnxfuse.parity.edits.new_batch import NewBatch
from onnxfuse.parity.edits.rows_alone import RowsAlone
from onnxfuse.pipeline.surgery.following import Axes, Sizes, forget_sizes, regrouping
from onnxfuse.pipeline.surgery.rebatching import rebatch
from onnxfuse.run.failure import explain_unrunnable
from onnxfuse.signature.axis_names import names_a_batch, names_a_length
from onnxfuse.targets.inline import inline_functions

_UNNAMED = re.compile(r".*_dim_\d+")
_HINT = "; if that axis is no batch, name it as a length, such as 'length'"


def find_batches(
    model: ir.Model,
    shapes: Mapping[str, Sizes],
    changed: Axes,
    experimenter: Experimenter,
    sizes: Mapping[str, int],
) -> list[NewBatch]:
    """`changed` has the fixed sizes that `shapes` replaces, and `sizes` those of `--fix-dim`."""
    ports, batches = read_interface(model).inputs, []
    groups: dict[tuple[int, int | str], dict[str, int]] = {}
    for name, dims in shapes.items():
        if (axis := _possible_batch(name, dims, changed)) is not None:
            new = "" if _UNNAMED.fullmatch(str(dims[axis])) else dims[axis]
            groups.setdefault((changed[name, axis], new), {})[name] = axis
    for (old, _), axes in groups.items():
        name, axis = min(axes.items(), key=lambda each: each[1])
        stated = shapes[name][axis]
        # Another input may have had this dynamic axis all along.
        others = {n: list(shapes.get(n, port.shape or ())) for n, port in ports.items()}
        if isinstance(stated, str):
            axes = {n: dims.index(stated) for n, dims in others.items() if stated in dims} | axes
        batch = NewBatch(axes, old, sizes.get(str(stated), stated))
        # One row cannot show whether it is a row of a batch, so it is held to be.
        is_early = axis == 0 or (axis == 1 and (old == 1 or len(shapes[name]) <= 3))
        if batch.new != 0 and (
            names_a_batch(stated)
            or (is_early and (old == 1 or RowsAlone(model, batch, experimenter).are_independent()))
        ):
            batches.append(batch)
    return batches


def _possible_batch(name: str, dims: Sizes, changed: Axes) -> int | None:
    """An input has one batch axis at most, and what the user calls its axes goes first."""
    words = ["" if _UNNAMED.fullmatch(str(dim)) else str(dim) for dim in dims]
    axes = [axis for axis, word in enumerate(words) if names_a_batch(word)]
    axes = axes or [axis for axis, word in enumerate(words) if not names_a_length(word)]
    axes = [axis for axis in axes if changed.get((name, axis))]
    return min(axes, key=lambda axis: changed[name, axis] != 1, default=None)


def rebatched(
    model: ir.Model, batch: NewBatch, experimenter: Experimenter, *, checks: bool
) -> tuple[ir.Model, list[str]]:
    """A model with the new batch, and notes. Without `checks`, one that cannot run is accepted."""
    experimenter.options.progress("Comparing a batch with its rows run alone")
    inline_functions(model)  # Each call has its own shapes, and takes its own branches.
    rows, problems = RowsAlone(model, batch, experimenter), []
    old = dict.fromkeys(batch.axes.items(), batch.old)
    new = dict.fromkeys(old, batch.new if isinstance(batch.new, int) else 2 * batch.old)
    for candidate, count in _candidates(model, batch):
        outcome = rows.compare(candidate)
        problem = outcome.problem
        # What no run showed is at least held to the shapes.
        if problem or outcome.missed or not outcome.is_shown:
            mixing = regrouping(candidate, old, new)
            problem = f"{problem}; {mixing}" if problem and mixing else problem or mixing
        if problem:
            problems.append(problem)
            continue
        if checks and rows.groups and not outcome.is_shown:
            raise UnverifiableError(
                "Parity could not be checked: every row gives the same result, so it does not "
                "show whether a batch keeps its rows apart; give rows that differ with --inputs"
            )
        if checks and outcome.undecided:
            raise UnverifiableError(
                f"Parity could not be checked: no row takes {outcome.undecided}, which the rows of "
                "a batch would choose together; give one that does with --inputs"
            )
        if checks and not rows.groups and rows.failure:
            why = explain_unrunnable("the original", rows.failure, experimenter.runner.version)
            raise UnverifiableError(f"Parity could not be checked: {why}")
        return candidate, _notes(batch, count)
    hint = "" if names_a_batch(batch.new) else _HINT
    raise InputError(f"--input-shape: the graph cannot follow a new batch: {problems[0]}{hint}")


def truly_dynamic(
    model: ir.Model, shapes: Mapping[str, Sizes], experimenter: Experimenter
) -> tuple[ir.Model, list[str]]:
    """For a batch that is declared dynamic while constants hold it at 1, as after an edit by hand.

    If it runs on several rows as it is, its results are what the user has today, so it stays.
    """
    ports = read_interface(model).inputs
    stated = (dim for dims in shapes.values() for dim in dims if names_a_batch(dim))
    name = next(stated, "")
    axes = {
        n: port.shape.index(name) for n, port in ports.items() if port.shape and name in port.shape
    }
    if not axes:
        return model, []
    batch, alone = NewBatch(axes, 1, name), model.clone()
    inline_functions(alone)
    _declare_batch(alone, batch, 1)
    candidates, rows = list(_candidates(alone, batch)), RowsAlone(alone, batch, experimenter)
    if any(count for _, count in candidates) and not rows.compare(candidates[-1][0]).runs:
        for candidate, count in candidates[:-1]:
            found = rows.compare(candidate)
            if found.is_shown and not (found.problem or found.undecided):
                return candidate, _notes(batch, count)
    return model, []


def _notes(batch: NewBatch, count: int) -> list[str]:
    nodes = "1 node" if count == 1 else f"{count} nodes"
    return [f"The old batch of {batch.old} was held in {nodes}, now rewritten."] if count else []


def _declare_batch(model: ir.Model, batch: NewBatch, size: int | str) -> None:
    for value in (each for each in model.graph.inputs if each.name in batch.axes):
        dims, axis = list(value.shape or ()), batch.axes[value.name or ""]
        value.shape = ir.Shape([*dims[:axis], size, *dims[axis + 1 :]])
    forget_sizes(model.graph)


def _candidates(model: ir.Model, batch: NewBatch) -> Iterator[tuple[ir.Model, int]]:
    """Each with the number of nodes that were changed. The last is the graph as it is."""
    seen: set[object] = set()
    for contrary in (False, True, None):
        candidate = model.clone()
        count = 0 if contrary is None else rebatch(candidate, batch, contrary=contrary)
        _declare_batch(candidate, batch, batch.new)
        if (key := fingerprint(candidate) if count else "") not in seen:
            seen.add(key)
            yield candidate, count
