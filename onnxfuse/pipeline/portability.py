"""Says where a finished model runs. It reads the model, and trusts nothing that made it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from onnxfuse.engine.workspace import Workspace
from onnxfuse.errors import InputError
from onnxfuse.files import load_model
from onnxfuse.ops.inference import infer_model
from onnxfuse.options import Options
from onnxfuse.pipeline.phases import Source
from onnxfuse.report.optimization import Report
from onnxfuse.run.deployments import installed_runtimes
from onnxfuse.run.runner import runtime_names
from onnxfuse.runtimes.deployment import ONNXRUNTIME, Deployment
from onnxfuse.runtimes.limits import greatest_need
from onnxfuse.runtimes.profile import Need, Profile
from onnxfuse.runtimes.releases import NEVER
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


def untimed_runtimes(options: Options, report: Report) -> Iterator[str]:
    """A named runtime that is not installed may have quite another speed."""
    is_timed = options.tune or options.min_speedup is not None
    is_timed |= bool(report.shrink and report.shrink.speedup is not None)
    timed = {ONNXRUNTIME, *installed_runtimes(options)}
    others = [name for name in dict.fromkeys(runtime_names(options)) if name not in timed]
    if is_timed and others and not options.runtime_pythons:
        yield f"Nothing was timed in {', '.join(others)}, where the speed may be quite another."


def lost_runtimes(source: Source, model: ir.Model, deployment: Deployment) -> Iterator[str]:
    """Standard ops are no promise that a runtime which read the input reads the output."""
    profiles = deployment.every_runtime()
    before, after = (needs_of(each, profiles) for each in (load_model(source).model, model))
    lost = [each for each in profiles if before[each].since <= each.release < after[each].since]
    # A provider is worth naming only if no later release brings it back.
    if lost := [each for each in lost if each.on_cpu or after[each].since == NEVER]:
        yield (
            f"Unlike the input, it does not run on {', '.join(map(str, lost))}, for "
            f"{after[lost[0]].what}. --runtime NAME or --provider NAME keeps to what one has."
        )
