"""Makes the optimized model from a source, and tells what was done to it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse import shrink
from onnxfuse.engine.journal import Journal
from onnxfuse.engine.regions import Recorder, Region, Side
from onnxfuse.engine.workspace import Workspace
from onnxfuse.errors import InputError
from onnxfuse.files import load_model, model_stats
from onnxfuse.graph.fingerprint import fingerprint
from onnxfuse.ops import DeclinedError
from onnxfuse.parity.baseline import Padding
from onnxfuse.pipeline.advice import Adviser
from onnxfuse.pipeline.phases import Plan, Source, recognised, rewrite
from onnxfuse.pipeline.surgery import declare_output_sizes, reopened
from onnxfuse.report.optimization import Drawing, Example, Report
from onnxfuse.rules import SIMPLIFY
from onnxfuse.rules.simplify.grids import has_fixed_sizes
from onnxfuse.runtimes.target import Target
from onnxfuse.shrink.keeping import keep_float
from onnxfuse.targets.finish import finish

_MAX_BOXES = 24


@dataclass(frozen=True)
class Candidate:
    model: ir.Model
    plan: Plan
    workspace: Workspace
    recorder: Recorder
    padding: Padding | None

    def describe(self, report: Report) -> None:
        journal = self.workspace.journal
        report.target = self.workspace.target.name
        report.fusions = dict(+journal.fusions)
        report.simplifications = dict(+journal.simplifications)
        report.wrappers = {
            rule: count
            for rule, count in journal.wrappers.items()
            if count and rule in report.fusions
        }
        report.saved_bytes = dict(+journal.saved_bytes)
        report.declines = journal.declines
        report.examples = [each for each in _examples(self.recorder) if each.rule in report.fusions]
        report.notes += [*_target_notes(self.plan, self.workspace.target), *journal.notes]
        report.suggestions += journal.suggestions


def _target_notes(plan: Plan, target: Target) -> Iterator[str]:
    if (wanted := plan.options.target) not in (None, target.name):
        yield f"The runtimes have no use for --target {wanted}, so it is {target.name}."
    if target.checker and not any(each.precedes(target.checker) for each in target.deployed):
        yield f"The installed {target.checker} checks the output, so no newer kernel was added."


def make_candidate(source: Source, plan: Plan, model: ir.Model | None = None) -> Candidate:
    """`model` is the edited source where it is loaded already. It is changed in place."""
    options = plan.options
    if options.keep_float and not options.is_lossy:
        raise InputError("--keep-float spares layers from --precision or --prune; give one")
    model = model or reopened(source, plan)
    ops_before = model_stats(model, 0).ops
    adviser = Adviser(source, plan, model) if plan.budget is None else None
    recorder = Recorder(everything=options.verify and plan.budget is None)
    workspace, padding = _finished(model, plan, recorder)

    # Fused ops are taken apart and put together again, which gives the same graph other names.
    if model_stats(model, 0).ops == ops_before:
        original = load_model(source).model
        if fingerprint(original) == fingerprint(model) and original.ir_version <= model.ir_version:
            declines = workspace.journal.declined
            recorder, workspace.journal = Recorder(), Journal(declined=declines)
            gains_shapes = not options.strip and _inner_shapes(model) > _inner_shapes(original)
            model = model if gains_shapes else original
    _mark_kept(source, plan, model, workspace)
    if options.strip:
        workspace.journal.saved_bytes["metadata"] += shrink.strip(model)
    if adviser:
        workspace.journal.suggestions = list(adviser.advice(workspace))
    return Candidate(model, plan, workspace, recorder, padding)


def _finished(
    model: ir.Model, plan: Plan, recorder: Recorder | None = None
) -> tuple[Workspace, Padding | None]:
    workspace, padding = rewrite(model, plan, recorder)
    if plan.sets_sizes:
        declare_output_sizes(workspace)
    fills = not (plan.sets_sizes and has_fixed_sizes(workspace))
    workspace.journal.saved_bytes.update(shrink.compact(workspace, fills=fills))
    finish(workspace, SIMPLIFY)
    return workspace, padding


def _mark_kept(source: Source, plan: Plan, model: ir.Model, workspace: Workspace) -> None:
    if patterns := plan.options.keep_float:
        keep_float(patterns, load_model(source).model, model, workspace.journal.origins)


def rewriter_for(source: Source, exact: Candidate) -> shrink.Rewriter:
    """Makes of a pruned copy what was made of the whole model."""
    plan = exact.plan

    def opened() -> Workspace:
        workspace = recognised(reopened(source, plan), plan)
        _mark_kept(source, plan, workspace.model, workspace)
        return workspace

    def optimized(model: ir.Model) -> ir.Model:
        try:
            workspace, padding = _finished(model, plan)
        except InputError as error:
            raise DeclinedError(str(error)) from error
        if padding != exact.padding:
            raise DeclinedError("--skip-padding would zero other outputs of the pruned model")
        _mark_kept(source, plan, model, workspace)
        return model

    return shrink.Rewriter(opened, optimized)


def _inner_shapes(model: ir.Model) -> int:
    """How many ranks and sizes the model declares."""
    shapes = (value.shape for node in model.graph for value in node.outputs)
    return sum(1 + sum(isinstance(dim, int) for dim in each) for each in shapes if each is not None)


def _examples(recorder: Recorder) -> Iterator[Example]:
    for rule, region in recorder.first_by_rule.items():
        yield Example(
            rule, region.nodes[0], _draw(region.before, region), _draw(region.after, region)
        )


def _draw(side: Side, region: Region) -> Drawing:
    steps = side.steps[-_MAX_BOXES:]
    made = {value: index for index, step in enumerate(steps) for value in step.outputs}
    read = (value for step in steps for value in step.inputs if value is not None)
    outside = [v for v in dict.fromkeys(read) if v not in made and v not in region.constants]
    boxes = {value: index for index, value in enumerate(outside)}
    boxes |= {value: index + len(outside) for value, index in made.items()}
    edges = [
        (boxes[value], index)
        for index, step in enumerate(steps, len(outside))
        for value in dict.fromkeys(step.inputs)
        if value in boxes
    ]
    labels = [value.name or "" for value in outside] + [
        s.op.removeprefix("private.") for s in steps
    ]
    return Drawing(labels, edges, len(outside))
