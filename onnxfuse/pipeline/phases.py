"""The rewrites in order: simplify, recognise, skip unread work, lower."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxfuse import rules, shrink
from onnxfuse.engine import driver
from onnxfuse.engine.regions import Recorder
from onnxfuse.engine.workspace import Workspace
from onnxfuse.errors import InputError
from onnxfuse.graph.nodes import PRIVATE, kind, kind_of, label, walk
from onnxfuse.metrics.budget import flag_of
from onnxfuse.ops import FUNCTIONS
from onnxfuse.ops.definition import KNOWN_OPSETS
from onnxfuse.options import PROVIDERS, BudgetOptions, Options, RewriteOptions, StrPath
from onnxfuse.parity.baseline import Padding
from onnxfuse.patterns import Extensions, load_extensions
from onnxfuse.rules.joined_norms import mark_joined_norms
from onnxfuse.rules.simplify import transposes
from onnxfuse.rules.simplify.grids import fold_grids
from onnxfuse.rules.skip import row_attention
from onnxfuse.rules.skip.padding import NAME as PADDING
from onnxfuse.rules.skip.padding import remove_padding
from onnxfuse.rules.skip.results import remove_unread_results
from onnxfuse.rules.skip.rows import remove_unread_rows
from onnxfuse.run.deployments import deployments, require_provider
from onnxfuse.run.providers import installed_version, known_provider
from onnxfuse.runtimes.deployment import ONNXRUNTIME, Deployment
from onnxfuse.targets import LOWERINGS, expand, functions, inline, opset

Source = StrPath | onnx.ModelProto

_FUSED_OPS = frozenset(op for each in expand.OPENING for op in each.roots)
_FOR_GPU = "mixed-fp16"


@dataclass(frozen=True)
class Plan:
    """All that decides how a model is rewritten."""

    options: Options
    deployment: Deployment
    extensions: Extensions = field(default_factory=Extensions)
    alternatives: frozenset[str] = frozenset()
    budget: int | None = None
    # The rule and the node of each rewrite that failed a check.
    left_out: frozenset[tuple[str, str]] = frozenset()
    # What the edits to the interface do. The rewrites go further after these.
    sets_sizes: bool = False
    drops_outputs: bool = False
    # The folder in which the user keeps the model.
    home: Path | None = None
    # For `last_token`: the outputs to cut, each with the axis of its positions.
    position_axes: Mapping[str, int] = field(default_factory=dict)

    @property
    def rule_names(self) -> list[str]:
        """The names that `--disable` and `--require` take."""
        return [each.name for each in rules.catalog()] + [r.name for r in self.extensions.rules]


def make_plan(options: Options, home: Path | None = None) -> Plan:
    """Check the options that need no model, and read the user's patterns."""
    if options.is_lossy:
        shrink.check_request(options)
    elif limits := BudgetOptions.given_in(options):
        raise InputError(f"{flag_of(limits[0])} is the budget of --precision or --prune; give one")
    extensions = load_extensions(options.patterns)
    known = Plan(options, Deployment(), extensions).rule_names
    for name in (*options.disable, *options.require):
        if name not in known:
            guesses = "".join(
                f"did you mean {guess}? " for guess in get_close_matches(name, known, 1)
            )
            raise InputError(f"there is no rule '{name}'; {guesses}`onnxfuse rules` lists them")
    runtimes = [*options.runtimes, *_deployed_releases(options)]
    deployment = Deployment.of(runtimes, options.target, options.provider, options.opset)
    checker = installed_version() if options.verify else None
    return Plan(
        options,
        replace(deployment, checker=checker),
        extensions,
        sets_sizes=bool(options.fix_dims or options.input_shapes),
        drops_outputs=bool(options.outputs),
        home=home,
    )


def exact_flags(options: Options) -> Options:
    """For a model of a folder that stays exact."""
    return replace(options, precision=None, prune=False, keep_float=(), **vars(BudgetOptions()))


def _deployed_releases(options: Options) -> list[str]:
    """The runtime of each --runtime-python. It refuses a missing provider where that matters."""
    purpose = None
    if known_provider(options.provider) not in PROVIDERS:
        purpose = f"onnxfuse has profiles only of {', '.join(PROVIDERS)}, and "
    elif options.tune or options.min_speedup is not None:
        purpose = f"{'--tune' if options.tune else '--min-speedup'} must time the provider, and "
    if not (purpose or options.runtime_pythons):
        return []
    with deployments(options) as runners:
        if purpose:
            require_provider(runners, purpose)
        return [f"{each.runtime}:{each.version}" for each in runners if each.is_foreign]


def recognised(model: ir.Model, plan: Plan, recorder: Recorder | None = None) -> Workspace:
    """The model in private ops, with all its tokens still in place."""
    options = plan.options
    workspace = _open(model, plan, recorder)

    if not _is_known(model):
        workspace.journal.notes.append(
            f"No rule ran: onnxfuse knows opsets {KNOWN_OPSETS[0]} to {KNOWN_OPSETS[-1]}."
        )
        return workspace

    options.progress("Simplifying")
    # A user's chain may be written for the model as it is, or for what simplifying uncovers.
    driver.run(workspace, plan.extensions.rules)
    driver.run(workspace, rules.FIRST_SIMPLIFY)
    if workspace.journal.simplifications["constant-if"]:
        # What follows an If was inferred for both its branches.
        workspace.forget()
        driver.run(workspace, rules.FIRST_SIMPLIFY)
    _fold_grids(workspace, plan)
    opset.hold(workspace)

    options.progress("Recognising")
    *patterns, _folds = rules.RECOGNISE
    for stage in (plan.extensions.rules, *patterns):
        driver.run(workspace, stage, rules.FIRST_SIMPLIFY)
    driver.run(workspace, [transposes.undone_transpose], rules.SIMPLIFY)
    _recognise(workspace, plan)

    options.progress("Removing unread work")
    # A rewritten Reshape may tell more of its sizes, or less. A second run would see it so.
    while remove_unread_results(workspace) or remove_unread_rows(workspace) or workspace.refresh():
        driver.run(workspace, rules.SIMPLIFY)
        _recognise(workspace, plan)
    return workspace


def rewrite(
    model: ir.Model, plan: Plan, recorder: Recorder | None = None, *, strict: bool = True
) -> tuple[Workspace, Padding | None]:
    """Rewrite the model in place, up to the point where only its finishing is left.

    Without `strict` it stops before the steps that refuse a model which does not fit the target.
    """
    options, workspace = plan.options, recognised(model, plan, recorder)
    if not _is_known(model):
        return workspace, None
    padding = _remove_padding(workspace, options)
    if workspace.journal.fusions[PADDING]:
        workspace.refresh()
    _attend_by_row(workspace, plan)

    options.progress("Lowering")
    for stage in rules.SCHEDULE:
        driver.run(workspace, stage, rules.SIMPLIFY)
    if driver.run(workspace, LOWERINGS, rules.SIMPLIFY):
        # A second run would see the kernels' own shapes, so this one does.
        workspace.refresh()
    if not strict:
        return workspace, padding
    opset.fit(workspace)
    _fold_grids(workspace, plan)
    driver.run(workspace, (*rules.SIMPLIFY, *rules.FINAL))
    if plan.drops_outputs:
        _remove_dead(workspace, plan)
    _require_fit(workspace)
    return workspace, padding


def simplified(model: ir.Model, plan: Plan) -> Workspace:
    """Only the first phase, for the facts that it shows."""
    workspace = _open(model, Plan(Options(), Deployment(), plan.extensions), None)
    if _is_known(model):
        driver.run(workspace, rules.SIMPLIFY)
    workspace.refresh()
    return workspace


def _fold_grids(workspace: Workspace, plan: Plan) -> None:
    while fold_grids(workspace, asked=plan.sets_sizes):
        workspace.forget()
        driver.run(workspace, rules.FIRST_SIMPLIFY)


def _is_known(model: ir.Model) -> bool:
    return model.opset_imports.get("", KNOWN_OPSETS[0]) in KNOWN_OPSETS


def _open(model: ir.Model, plan: Plan, recorder: Recorder | None) -> Workspace:
    """A workspace on the model, with its functions inlined and its fused ops taken apart."""
    options = plan.options
    target = plan.deployment.target_for(model.opset_imports.get("", 0))
    target = replace(target, alternatives=plan.alternatives)
    taken = functions.take_out(model)
    while True:
        inline.inline_functions(model)
        if any(kind_of(each.domain, each.name) in FUNCTIONS for each in model.functions.values()):
            target = replace(target, functions=False)  # The name has another meaning here.
        workspace = Workspace(model, target, options.disable)
        workspace.recorder, workspace.budget = recorder, plan.budget
        workspace.left_out = plan.left_out
        workspace.facts.custom_ops = dict(plan.extensions.shape_functions)
        nodes = list(walk(model.graph))
        mark_joined_norms(workspace)
        _remove_dead(workspace, plan)
        if _is_known(model) and any(kind(node) in _FUSED_OPS for node in nodes):
            driver.run(workspace, expand.OPENING)
            # Simplifying may uncover the shapes that the remaining ones need.
            if workspace.journal.declines:
                driver.run(workspace, (*expand.OPENING, *rules.FIRST_SIMPLIFY))
            workspace.forget()
        # A call whose shapes are not known cannot be taken by its name, so its body is used.
        left = {node.op_identifier() for node in nodes if workspace.is_alive(node)}
        needed = [function for function in taken if function.identifier() in left]
        if not needed:
            return workspace
        model.functions.update({function.identifier(): function for function in needed})
        taken = []


def _remove_dead(workspace: Workspace, plan: Plan) -> None:
    nodes = list(walk(workspace.graph))
    workspace.remove_dead(nodes, even_opaque=set(nodes) if plan.drops_outputs else ())
    workspace.tidy(reorder=False)
    remove_unread_results(workspace, even_opaque=plan.drops_outputs)


def _recognise(workspace: Workspace, plan: Plan) -> None:
    for stage in (plan.extensions.rules, *rules.RECOGNISE):
        driver.run(workspace, stage, rules.SIMPLIFY)


def _remove_padding(workspace: Workspace, options: RewriteOptions) -> Padding | None:
    if not (workspace.target.is_tuned_for_cpu or options.skip_padding):
        return None
    return remove_padding(workspace, skip=options.skip_padding)


def _attend_by_row(workspace: Workspace, plan: Plan) -> None:
    """A Loop would be slow on a GPU, so the user must have ruled that out."""
    options, target = plan.options, workspace.target
    runtimes = {each.runtime.name for each in target.profiles}
    if not target.is_tuned_for_cpu or runtimes != {ONNXRUNTIME} or options.precision == _FOR_GPU:
        return
    precision = shrink.check_request(options) if options.precision else None
    is_integer = precision is not None and precision.is_for_speed
    is_named = plan.deployment.named or options.runtime_pythons
    if is_integer or is_named or row_attention.NAME in plan.alternatives:
        if row_attention.attend_by_row(workspace):
            workspace.refresh()
            driver.run(workspace, rules.SIMPLIFY)
    elif row_attention.could_attend_by_row(workspace):
        workspace.journal.suggestions.append(row_attention.OFFER)


def _require_fit(workspace: Workspace) -> None:
    target = workspace.target
    for node in walk(workspace.graph) if target.binding or target.standard_only else ():
        if (
            node.domain == PRIVATE
            or kind(node) in FUNCTIONS
            or node.op_identifier() in workspace.model.functions
        ):
            continue
        if misfit := target.misfit(node, workspace.facts):
            name = f"{node.domain}::{node.op_type}".lstrip(":")
            if kind(node) not in _FUSED_OPS and not node.domain:
                raise InputError(f"{name} '{label(node)}' has no other form, and {misfit}")
            reasons = (
                each.reason for each in workspace.journal.declines if each.node == label(node)
            )
            cause = next(reasons, "onnxfuse knows no standard form of it")
            raise InputError(f"cannot decompose {name} '{label(node)}': {cause}; {misfit}")
