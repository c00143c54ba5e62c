"""Says where a finished model runs. It reads the model, and trusts nothing that made it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from onnxfuse.engine.workspace import Workspace
from onnxfuse.errors import InputError
from onnxfuse.files import load_model
from onnxfuse.ops.inference import infer_model
from onnxfuse.pipeline.candidate import Source
from onnxfuse.runtimes.deployment import Deployment
from onnxfuse.runtimes.limits import greatest_need
from onnxfuse.runtimes.profile import Need, Profile
from onnxfuse.runtimes.target import Target
from onnxfuse.targets.inline import inline_functions


def needs_of(model: ir.Model, profiles: Iterable[Profile]) -> dict[Profile, Need]:
    inlined = model.clone()
    inline_functions(inlined)
    facts = Workspace(inlined, Target()).facts
    infer_model(inlined.graph, facts)
    return {each: greatest_need(each, model, inlined, facts) for each in profiles}


def require_met(needs: dict[Profile, Need], binding: Sequence[Profile]) -> None:
    for profile in binding:
        if (need := needs[profile]).since > profile.release:
            node = f" (node '{need.node}')" if need.node else ""
            raise InputError(f"{profile} does not run {need.what}{node}, and it has no other form")


def lost_runtimes(source: Source, model: ir.Model, deployment: Deployment) -> Iterator[str]:
    """Standard ops are no promise that a runtime which read the input reads the output."""
    profiles = deployment.every_runtime()
    before, after = (needs_of(each, profiles) for each in (load_model(source).model, model))
    lost = [each for each in profiles if before[each].since <= each.release < after[each].since]
    # A release that is lost on the CPU is lost on every provider.
    whole = {each.runtime for each in lost if each.on_cpu}
    if lost := [each for each in lost if each.on_cpu or each.runtime not in whole]:
        yield (
            f"Unlike the input, it does not run on {', '.join(map(str, lost))}, for "
            f"{after[lost[0]].what}. --runtime NAME or --provider NAME keeps to what one has."
        )
