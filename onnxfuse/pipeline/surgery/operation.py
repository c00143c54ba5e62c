"""The edits in order. Every flag names a tensor as the input model does."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxfuse.errors import InputError
from onnxfuse.files import runnable, stage_model
from onnxfuse.graph.interface import matching, read_interface
from onnxfuse.options import Options
from onnxfuse.parity.edits.confirmation import confirm_edits, held_to_expected
from onnxfuse.parity.edits.experiments import Experimenter, given_feeds
from onnxfuse.parity.entry import home_of
from onnxfuse.pipeline.candidate import Source
from onnxfuse.pipeline.interface import freeze_initializers
from onnxfuse.pipeline.phases import Plan
from onnxfuse.pipeline.surgery import branches, cutting, ports, sizing
from onnxfuse.pipeline.surgery.following import Sizes, declare, in_words
from onnxfuse.report.parity import Parity
from onnxfuse.run.runner import Runner
from onnxfuse.run.session import Session
from onnxfuse.run.values import Feed


@dataclass(frozen=True)
class Operated:
    """What is left to do: to optimize this source by this plan."""

    source: Source
    plan: Plan
    notes: tuple[str, ...] = ()
    # How the input compares with `expect`, where the result's types or batch do not fit it.
    expected: Parity | None = None


@contextmanager
def operated(source: Source, model: ir.Model, plan: Plan) -> Iterator[Operated]:
    """`model` is the loaded source. It is changed only if the source that is given back differs."""
    options, before = plan.options, read_interface(model)
    is_cut = bool(options.start_at) or not all(matching(n, before.outputs) for n in options.outputs)
    is_edited = is_cut or options.input_shapes or options.renames or options.io_types
    with ExitStack() as stack:
        done = None
        if is_edited or (options.fix_dims and branches.has_choices(model)):
            with Runner(options) as runner:
                experimenter = Experimenter(runner, options, home_of(source))
                if is_edited or branches.breaks_when_fixed(model, options.fix_dims, experimenter):
                    done = _operate(source, model, plan, experimenter, stack, is_cut=is_cut)
        yield done or Operated(source, plan)


def _operate(
    source: Source,
    model: ir.Model,
    plan: Plan,
    experimenter: Experimenter,
    stack: ExitStack,
    *,
    is_cut: bool,
) -> Operated:
    options, graph, before = plan.options, model.graph, read_interface(model)
    starts = cutting.inner_tensors("--start-at", options.start_at, graph)
    outputs = cutting.wanted_outputs(options.outputs, graph)
    if both := next((value for value in starts if value in outputs), None):
        raise InputError(f"--start-at: '{both.name}' is an output too; --outputs can leave it out")
    if options.freeze_initializers:
        freeze_initializers(graph)  # They may hold the batch.
    given = given_feeds(model, options, experimenter.home)
    shapes = sizing.checked_shapes(options.input_shapes, [*graph.inputs, *starts])
    sizing.apply_fixed_dims(shapes, options.fix_dims, graph)
    of_starts = {value.name: shapes.pop(value.name) for value in starts if value.name in shapes}
    start_names = [value.name for value in starts]

    cutting.end_at([*outputs, *starts], graph, drop_inputs=is_cut)
    experimenter = replace(
        experimenter, given=given or _given_for_the_result(model, shapes, options, experimenter)
    )
    resized = sizing.set_shapes(model, shapes, plan, experimenter)
    model, hints, notes = resized.model, resized.hints, resized.notes
    graph = model.graph
    expected = None
    if options.expect and given and any(isinstance(each.new, int) for each in resized.batches):
        with runnable(source) as path:  # The outputs are those of batches of the old size.
            expected = held_to_expected(path, options, experimenter.home)
        options = replace(options, expect=())
    options = _with_inputs_for(resized, given, options)
    is_rewired = starts or options.renames or options.io_types or (is_cut and options.expect)
    is_run = options.verify or options.min_speedup is not None
    whole = stack.enter_context(stage_model(model, None)).path if is_rewired and is_run else None
    if starts:
        made = {value.name: value for value in graph.outputs}
        cutting.start_at([made[name] for name in start_names], graph)
        resized = sizing.set_shapes(model, of_starts, plan, experimenter)
        model, hints, notes = resized.model, hints | resized.hints, notes + resized.notes
        graph = model.graph
    cutting.require_ranks(graph, before)
    ports.change_types(options.io_types, graph)
    ports.rename(options.renames, graph)
    edited = stack.enter_context(stage_model(model, None)).path
    if options.verify:
        _require_loading(edited, source, experimenter.runner)
    experimenter.runner.close()

    rest = replace(options, start_at=(), input_shapes={}, renames={}, io_types={}, fix_dims={})
    rest = replace(rest, outputs=(), dims={**hints, **options.dims})
    if starts:
        notes.append(f"It takes {ports.described(read_interface(model).inputs)}.")
    found = confirm_edits(whole, edited, rest, options.renames, before, home=experimenter.home)
    is_resized = bool(options.input_shapes or options.fix_dims)
    plan = replace(plan, options=found.options, is_resized=is_resized)
    return Operated(edited, plan, (*notes, *found.notes), found.expected or expected)


def _given_for_the_result(
    model: ir.Model,
    shapes: Mapping[str | None, Sizes],
    options: Options,
    experimenter: Experimenter,
) -> list[Feed]:
    """Inputs that have the new shapes, names and types, with the old names and types."""
    if not (options.inputs or options.expect):
        return []
    result, own = model.clone(), read_interface(model).inputs
    declare(
        result, sizing.with_fixed_dims({n or "": s for n, s in shapes.items()}, options.fix_dims)
    )
    with suppress(InputError):  # They may name a tensor that only the cut makes an input.
        ports.change_types(options.io_types, result.graph)
        ports.rename(options.renames, result.graph)
    old_names = {new: old for old, new in options.renames.items()}
    feeds = [
        {old_names.get(name, name): value for name, value in feed.items()}
        for feed in given_feeds(result, options, experimenter.home)
    ]
    return [
        {n: v.astype(own[n].dtype) if isinstance(v, np.ndarray) else v for n, v in feed.items()}
        for feed in feeds
    ]


def _with_inputs_for(resized: sizing.Resized, given: list[Feed], options: Options) -> Options:
    """Those of the input model lose what a cut removed, and fill a larger batch."""
    interface = read_interface(resized.model)
    feeds: list[Feed] = [interface.select(feed) for feed in given]
    is_changed = any(len(own) < len(feed) for own, feed in zip(feeds, given, strict=True))
    for batch in resized.batches:
        if isinstance(batch.new, int):
            feeds, is_changed = batch.filled(feeds), bool(feeds)
    return replace(options, inputs=feeds) if is_changed else options


def _require_loading(edited: Path, source: Source, runner: Runner) -> None:
    """The parity check excuses what a default session does to the edited model too."""
    if failure := Session(runner, edited, optimize=True).load():
        with runnable(source) as path:
            if Session(runner, path, optimize=True).load() is None:
                raise InputError(
                    "onnxruntime loads the input, but not with these edits to its inputs and "
                    f"outputs: {in_words(failure)}"
                )
