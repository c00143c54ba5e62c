"""The edits in order. Every flag names a tensor as the input model does.

The check compares the result with a file. That is the user's own, as long as the edits only take
something away. After any other edit it is a saved copy, which is first confirmed against the whole.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from onnxfuse.errors import InputError
from onnxfuse.files import load_model, runnable, stage_model
from onnxfuse.graph.interface import Interface, read_interface
from onnxfuse.options import InterfaceOptions
from onnxfuse.parity.edits.confirmation import confirm_edits, held_to_expected
from onnxfuse.parity.edits.experiments import Experimenter, given_feeds
from onnxfuse.parity.last_token import position_axes
from onnxfuse.pipeline.phases import Plan, Source
from onnxfuse.pipeline.surgery import branches, cutting, feeds, ports, sizing
from onnxfuse.pipeline.surgery.following import in_words
from onnxfuse.pipeline.surgery.last_position import keep_last_positions
from onnxfuse.pipeline.surgery.restricting import Restricted, restrict
from onnxfuse.report.parity import Parity
from onnxfuse.run.failure import Failure
from onnxfuse.run.runner import Runner
from onnxfuse.run.session import Session
from onnxfuse.run.values import Feed


@dataclass(frozen=True)
class Operated:
    """What is left to do: to optimize `model`, which is what `reopened(source, plan)` gives."""

    model: ir.Model
    source: Source
    plan: Plan
    notes: tuple[str, ...] = ()
    # How the input compares with `expect`, where the result's types or batch do not fit it.
    expected: Parity | None = None


@contextmanager
def operated(source: Source, model: ir.Model, plan: Plan) -> Iterator[Operated]:
    """`model` is the loaded source, and is changed."""
    options, before = plan.options, read_interface(model)
    left, done = restrict(model.graph, options), Operated(model, source, plan)
    adds = left.is_cut or left.shapes or options.renames or options.io_types
    with ExitStack() as stack:
        if adds or (options.fix_dims and branches.has_choices(model)):
            with Runner(options) as runner:
                if adds or _new_load_failure(model, source, runner):
                    done = _on_a_copy(done, left, before, runner, stack)
        yield _at_last_position(done) if options.last_token else done


def reopened(source: Source, plan: Plan) -> ir.Model:
    """The edited model once more. The plan of a saved copy holds none of the edits that it has."""
    model = load_model(source).model
    restrict(model.graph, plan.options)
    keep_last_positions(model, plan.position_axes)
    return model


def _on_a_copy(
    start: Operated, left: Restricted, before: Interface, runner: Runner, stack: ExitStack
) -> Operated:
    """Sets shapes, starts, types and names."""
    source, plan, options = start.source, start.plan, start.plan.options
    shapes = {name: sizes for name, sizes in left.shapes.items() if name not in left.starts}
    experimenter, given = Experimenter(runner, options, plan.home), _given(source, plan)
    usable = given or feeds.given_for_the_result(start.model, shapes, options, experimenter)
    experimenter = replace(experimenter, given=usable)
    resized = sizing.set_shapes(start.model, shapes, plan, experimenter)
    model, hints, notes = resized.model, resized.hints, resized.notes
    expected = None
    if options.expect and given and any(isinstance(each.new, int) for each in resized.batches):
        with runnable(source) as path:  # The outputs are those of batches of the old size.
            expected = held_to_expected(path, options, plan.home)
        options = replace(options, expect=())
    options = feeds.with_inputs_for(resized, given, options)
    is_rewired = bool(left.starts or options.renames or options.io_types)
    is_rewired |= left.is_cut and bool(options.expect)
    is_run = options.verify or options.min_speedup is not None
    whole = stack.enter_context(stage_model(model, None)).path if is_rewired and is_run else None
    if left.starts:
        made = {value.name: value for value in model.graph.outputs}
        cutting.start_at([made[name] for name in left.starts], model.graph)
        shapes = {name: sizes for name, sizes in left.shapes.items() if name in left.starts}
        resized = sizing.set_shapes(model, shapes, plan, experimenter)
        model, hints, notes = resized.model, hints | resized.hints, notes + resized.notes
    cutting.require_ranks(model.graph, before)
    ports.change_types(options.io_types, model.graph)
    ports.rename(options.renames, model.graph)
    edited = stack.enter_context(stage_model(model, None)).path
    # The parity check excuses what a default session does to the edited model too.
    if options.verify and (failure := _new_load_failure(edited, source, runner)):
        raise InputError(
            "onnxruntime loads the input, but not with these edits to its inputs and "
            f"outputs: {in_words(failure)}"
        )
    runner.close()

    if left.starts:
        notes.append(f"It takes {ports.described(read_interface(model).inputs)}.")
    rest = replace(options, **vars(InterfaceOptions()), dims={**hints, **options.dims})
    found = confirm_edits(whole, edited, rest, options.renames, before, home=plan.home)
    plan, notes = replace(plan, options=found.options), notes + found.notes
    return Operated(reopened(edited, plan), edited, plan, tuple(notes), found.expected or expected)


def _given(source: Source, plan: Plan) -> list[Feed]:
    """The user's inputs, if they fit the model before its sizes were fixed and it was cut."""
    if not (plan.options.inputs or plan.options.expect):
        return []
    model = load_model(source).model
    restrict(model.graph, InterfaceOptions(freeze_initializers=plan.options.freeze_initializers))
    return given_feeds(model, plan.options, plan.home)


def _new_load_failure(edited: Path | ir.Model, source: Source, runner: Runner) -> Failure | None:
    """Why a default session refuses the edited model, if it loads the source."""
    if (failure := Session(runner, edited, optimize=True).load()) is None:
        return None
    with runnable(source) as path:
        return None if Session(runner, path, optimize=True).load() else failure


def _at_last_position(done: Operated) -> Operated:
    plan = done.plan
    with runnable(done.source) as path:
        axes = position_axes(path, plan.options, plan.home, plan.options.outputs)
    notes = (*done.notes, *keep_last_positions(done.model, axes))
    return replace(done, plan=replace(plan, position_axes=axes), notes=notes)
