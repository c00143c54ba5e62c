"""Describes a model without running it: its interface, its cost, and what would fuse."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from onnxfuse.files import load_model, model_stats, read_folder
from onnxfuse.inspection.cost import cost_of
from onnxfuse.inspection.tensors import describe, largest_weights
from onnxfuse.options import Options, StrPath
from onnxfuse.parity.folder_flags import flags_by_model
from onnxfuse.pipeline.phases import make_plan, rewrite
from onnxfuse.pipeline.portability import needs_of
from onnxfuse.report.inspection import Inspection
from onnxfuse.runtimes.limits import runs_on


def inspect(
    source: StrPath | onnx.ModelProto,
    *,
    dims: Mapping[str, int] | None = None,
    target: str | None = None,
    runtimes: Sequence[str] = (),
    patterns: Sequence[Any] = (),
    provider: str = Options.provider,
) -> Inspection:
    """A dynamic dimension that `dims` does not give is taken as 1."""
    plan = make_plan(
        Options(target=target, runtimes=runtimes, patterns=patterns, provider=provider)
    )
    loaded = load_model(source)
    graph, stats = loaded.model.graph, model_stats(loaded.model, loaded.size)
    # Costing and rewriting each change the model that they are given.
    weight_bytes = sum(stats.weight_bytes.values())
    cost = cost_of(load_model(source).model, dims or {}, weight_bytes, plan.extensions)
    inputs = [describe(value) for value in graph.inputs if value.const_value is None]
    outputs = [describe(value) for value in graph.outputs]
    opsets, weights = dict(graph.opset_imports), largest_weights(loaded.model)
    needs = needs_of(loaded.model, plan.deployment.every_runtime())
    journal = rewrite(loaded.model, plan, strict=False)[0].journal
    return Inspection(
        model=loaded.label,
        inputs=inputs,
        outputs=outputs,
        opsets=opsets,
        stats=stats,
        largest_weights=weights,
        cost=cost,
        fusions=dict(+journal.fusions),
        declines=journal.declines,
        runs_on=runs_on(needs),
    )


def inspect_folder(
    source: StrPath, *, dims: Mapping[str, int], **settings: Any
) -> dict[str, Inspection]:
    paths = {name.as_posix(): Path(source, name) for name in read_folder(Path(source)).models}
    flags = flags_by_model(paths.values(), Options(dims=dims))
    return {name: inspect(path, dims=flags[path].dims, **settings) for name, path in paths.items()}
