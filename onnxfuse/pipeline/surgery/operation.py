"""The edits in order. Every flag names a tensor as the input model does."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfuse.errors import InputError
from onnxfuse.files import stage_model
from onnxfuse.pipeline.candidate import Source
from onnxfuse.pipeline.phases import Plan
from onnxfuse.pipeline.surgery import cutting, ports, sizing
from onnxfuse.verify import confirm_surgery, home_of, matching, read_interface


@dataclass(frozen=True)
class Operated:
    """What is left to do: to optimize this source by this plan."""

    source: Source
    plan: Plan
    notes: tuple[str, ...] = ()


@contextmanager
def operated(source: Source, model: ir.Model, plan: Plan) -> Iterator[Operated]:
    """`model` is the loaded source. It is changed only if the source that is given back differs."""
    options, graph, before = plan.options, model.graph, read_interface(model)
    is_cut = bool(options.start_at) or not all(matching(n, before.outputs) for n in options.outputs)
    if not (is_cut or options.input_shapes or options.renames or options.io_types):
        yield Operated(source, plan)
        return
    starts = cutting.inner_tensors("--start-at", options.start_at, graph)
    outputs = cutting.wanted_outputs(options.outputs, graph)
    if both := next((value for value in starts if value in outputs), None):
        raise InputError(f"--start-at: '{both.name}' is an output too; --outputs can leave it out")
    shapes = sizing.checked_shapes(options.input_shapes, [*graph.inputs, *starts])
    shapes = sizing.with_fixed_dims(shapes, options.fix_dims, graph)
    of_starts = {value.name: shapes.pop(value.name) for value in starts if value.name in shapes}

    cutting.end_at([*outputs, *starts], graph, drop_inputs=is_cut)
    hints = sizing.set_shapes(model, shapes, plan, home_of(source))
    is_rewired = starts or options.renames or options.io_types
    is_run = options.verify or options.min_speedup is not None
    with ExitStack() as stack:
        whole = (
            stack.enter_context(stage_model(model, None)).path if is_rewired and is_run else None
        )
        if starts:
            cutting.start_at(starts, graph)
            hints |= sizing.set_shapes(model, of_starts, plan, home_of(source))
        cutting.require_ranks(graph, before)
        ports.change_types(options.io_types, graph)
        ports.rename(options.renames, graph)
        edited = stack.enter_context(stage_model(model, None)).path

        rest = replace(options, start_at=(), input_shapes={}, renames={}, io_types={}, fix_dims={})
        after = read_interface(model)
        rest = replace(rest, outputs=(), dims={**hints, **options.dims})
        notes = [f"It takes {ports.described(after.inputs)}."] if starts else []
        rest, remarks = confirm_surgery(
            whole, edited, rest, options.renames, before, home=home_of(source)
        )
        is_resized = bool(options.input_shapes or options.fix_dims)
        yield Operated(
            edited, replace(plan, options=rest, is_resized=is_resized), (*notes, *remarks)
        )
