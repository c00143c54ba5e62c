"""The user's inputs, as each model on the way from the input to the result takes them."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxfuse.errors import InputError
from onnxfuse.graph.interface import read_interface
from onnxfuse.options import Options
from onnxfuse.parity.edits.experiments import Experimenter, given_feeds
from onnxfuse.pipeline.surgery import ports, sizing
from onnxfuse.pipeline.surgery.following import Sizes, declare
from onnxfuse.run.values import Feed


def given_for_the_result(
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


def with_inputs_for(resized: sizing.Resized, given: list[Feed], options: Options) -> Options:
    """Those of the input model lose what a cut removed, and fill a larger batch."""
    interface = read_interface(resized.model)
    feeds: list[Feed] = [interface.select(feed) for feed in given]
    is_changed = any(len(own) < len(feed) for own, feed in zip(feeds, given, strict=True))
    for batch in resized.batches:
        if isinstance(batch.new, int):
            feeds, is_changed = batch.filled(feeds), bool(feeds)
    return replace(options, inputs=feeds) if is_changed else options
