"""The summary's `Try` lines: flags that would pay on this model, the exact ones first."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxfuse.engine.journal import Journal
from onnxfuse.engine.workspace import Workspace
from onnxfuse.errors import InputError
from onnxfuse.graph.facts import tensor_of
from onnxfuse.graph.interface import matching
from onnxfuse.graph.nodes import kind, made_by, operand, subgraphs, walk
from onnxfuse.ops import OPS
from onnxfuse.ops.definition import Trait
from onnxfuse.options import InterfaceOptions
from onnxfuse.parity.last_token import scores_by_position
from onnxfuse.pipeline.loaders import readers
from onnxfuse.pipeline.phases import Plan, Source, rewrite
from onnxfuse.pipeline.surgery import reopened, restrict
from onnxfuse.signature.cache import has_cache

# With fewer weights than this, a product's time is mostly its overhead.
_WEIGHTS_WORTH_INTEGERS = 1 << 20
_GAINS = {
    "attention": "lets {count} more attention blocks fuse",
    "padding": "skips the work on padded tokens",
    "unread-rows": "skips the work on positions that are not read",
}


class Adviser:
    """It sees the model before the rewrites do. A promise of more fusions is tried out first."""

    def __init__(self, source: Source, plan: Plan, model: ir.Model) -> None:
        self._source, self._plan = source, plan
        self._has_defaults = any(value.const_value is not None for value in model.graph.inputs)
        self._logits = {v.name for v in scores_by_position(model)} if has_cache(model) else set()

    def advice(self, workspace: Workspace) -> Iterator[str]:
        options, journal = self._plan.options, workspace.journal
        yield from self._fewer_outputs(workspace)
        if any(v.name in self._logits for v in workspace.graph.outputs) and not options.last_token:
            yield "--last-token makes a prompt faster, and gives all that generating reads."
        yield from journal.suggestions
        frozen = InterfaceOptions(freeze_initializers=True)
        if self._has_defaults and (gained := self._gained(journal, frozen)):
            yield (
                "Some weights are listed as inputs, so a caller could override them. "
                "--freeze-initializers would treat them as constants, and allow "
                f"{', '.join(gained)}."
            )
        is_heavy = _float_weights(workspace.graph) >= _WEIGHTS_WORTH_INTEGERS
        if is_heavy and workspace.target.is_tuned_for_cpu and not options.precision:
            inputs = "" if options.inputs else " --inputs EXAMPLES"
            yield f"--precision auto{inputs} runs the products on integers, within an error budget."

    def _fewer_outputs(self, workspace: Workspace) -> Iterator[str]:
        outputs, facts = list(workspace.graph.outputs), workspace.facts
        shapes = {value: facts.shape(value) or () for value in outputs}
        by_token = [value for value, shape in shapes.items() if len(shape) == 3 and shape[1] != 1]
        is_pooled = any(len(shapes[v]) in (2, 3) for v in outputs if v not in by_token)
        is_map = {v.name or "": _holds_weights(v) for v in outputs}
        spare = {v.name for v in outputs if is_pooled and v in by_token}
        droppable = {name: each for name, each in is_map.items() if each or name in spare}
        if len(droppable) == len(outputs) or not _has_attention(workspace.journal):
            return
        read = readers(self._plan.home, droppable)
        unread = [name for name in droppable if name not in read]
        safe = self._gains_without(unread, workspace)
        if safe:
            yield f"{_outputs_flag(unread, workspace)} is exact, and {safe}."
        if read and (gains := self._gains_without([*droppable], workspace)) not in ("", safe):
            names = _as_globs([*read], [name for name in is_map if name not in read])
            yield (
                f"{_outputs_flag([*droppable], workspace)} {gains}, but drops {', '.join(names)}, "
                f"which this folder's loader reads ({'; '.join(dict.fromkeys(read.values()))})."
            )

    def _gains_without(self, dropped: Sequence[str], workspace: Workspace) -> str:
        kept = _kept(dropped, workspace)
        gained = self._gained(workspace.journal, InterfaceOptions(outputs=kept)) if dropped else {}
        return " and ".join(
            text.format(count=gained[k]) for k, text in _GAINS.items() if k in gained
        )

    def _gained(self, journal: Journal, edits: InterfaceOptions) -> dict[str, int]:
        plan = replace(self._plan, options=replace(self._plan.options, progress=lambda _step: None))
        plan = replace(plan, drops_outputs=plan.drops_outputs or bool(edits.outputs))
        try:
            restrict((model := reopened(self._source, plan)).graph, edits)
            tried = rewrite(model, plan)
        except InputError:
            return {}
        return dict(tried[0].journal.fusions - journal.fusions)


def _kept(dropped: Sequence[str], workspace: Workspace) -> list[str]:
    return [value.name or "" for value in workspace.graph.outputs if value.name not in dropped]


def _outputs_flag(dropped: Sequence[str], workspace: Workspace) -> str:
    return f"--outputs {shlex.quote(','.join(_as_globs(_kept(dropped, workspace), dropped)))}"


def _has_attention(journal: Journal) -> bool:
    return journal.fusions["attention"] > 0 or any(d.rule == "attention" for d in journal.declines)


def _holds_weights(output: ir.Value) -> bool:
    """Whether it is what a Softmax gave for each head."""
    pending = [output]
    for value in pending:
        if node := made_by(value, "Reshape", "Cast", "Identity"):
            pending += filter(None, node.inputs[:1])
        elif (node := value.producer()) and kind(node) == "If":
            pending += (body.outputs[value.index() or 0] for body in subgraphs(node))
    return len(output.shape or ()) != 2 and any(made_by(value, "Softmax") for value in pending)


def _as_globs(names: Sequence[str], others: Sequence[str]) -> list[str]:
    globs = {name: re.sub(r"\d.*", "*", name) for name in names}
    fits = {g: len(matching(g, names)) > 1 and not matching(g, others) for g in globs.values()}
    return list(dict.fromkeys(glob if fits[glob] else name for name, glob in globs.items()))


def _float_weights(graph: ir.Graph) -> int:
    products = (n for n in walk(graph) if kind(n) in OPS and Trait.PRODUCT in OPS[kind(n)].traits)
    tensors = (tensor_of(operand(node, 1)) for node in products)
    return sum(each.size for each in tensors if each and each.dtype == ir.DataType.FLOAT)
