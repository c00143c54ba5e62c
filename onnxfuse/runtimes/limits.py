"""Finds what keeps a model from the older releases of a runtime."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxfuse.graph.facts import Facts
from onnxfuse.graph.nodes import label, root_graphs, walk
from onnxfuse.graph.schemas import first_opset
from onnxfuse.report.optimization import RunsOn
from onnxfuse.runtimes.features import Feature
from onnxfuse.runtimes.profile import Profile
from onnxfuse.runtimes.releases import NEVER, spell_release
from onnxfuse.runtimes.runtime import Need, Runtime


def greatest_need(profile: Profile, stored: ir.Model, inlined: ir.Model, facts: Facts) -> Need:
    """`inlined` is the stored model with its functions inlined, and `facts` are about that."""
    runtime = profile.runtime
    needs = [
        replace(need, node=label(node))
        for node in walk(inlined.graph)
        if node.op_identifier() not in inlined.functions
        for need in runtime.needs(node, facts, profile.provider, facts.opset)
        if need.since > runtime.oldest
    ]
    opset = _opset_need(runtime, inlined, facts.opset)
    ir_version = Need(
        runtime.first_to_read("ir_versions", stored.ir_version), f"IR version {stored.ir_version}"
    )
    # Where the opset is the cause, it comes first: every node is too new then, and none to blame.
    return max(
        (*_function_needs(runtime, stored), opset, *needs, ir_version), key=lambda n: n.since
    )


def _opset_need(runtime: Runtime, model: ir.Model, opset: int) -> Need:
    since = runtime.first_to_read("opsets", opset)
    for node in walk(model.graph):
        first = None if node.domain else first_opset(node.op_type, 1)
        if first and runtime.first_to_read("opsets", first) == since:
            return Need(since, f"{node.op_type} of opset {first}", label(node))
    return Need(since, f"opset {opset}")


def _function_needs(runtime: Runtime, model: ir.Model) -> Iterator[Need]:
    names = [(each.domain, each.name) for each in model.functions.values()]
    graphs = root_graphs(model) if names else ()
    calls = {node.op_identifier(): node for graph in graphs for node in reversed(list(walk(graph)))}
    for identifier in model.functions:
        if (call := calls.get(identifier)) is None:
            continue
        overloaded = call.overload and names.count(identifier[:2]) > 1
        for feature in (
            (Feature.FUNCTIONS, Feature.OVERLOADS) if overloaded else (Feature.FUNCTIONS,)
        ):
            yield Need(
                runtime.first_with(feature), f"{call.op_type} as {feature.value}", label(call)
            )


def runs_on(needs: Mapping[Profile, Need], checked: Sequence[str] = ()) -> list[RunsOn]:
    """One record for each runtime. `checked` lists where parity passed, with the versions."""
    oldest: dict[Runtime, Profile] = {}
    for profile in sorted(needs, key=lambda each: each.release):
        oldest.setdefault(profile.runtime, profile)
    return [_record(each, needs[each], checked) for each in needs if oldest[each.runtime] is each]


def _record(profile: Profile, need: Need, checked: Sequence[str]) -> RunsOn:
    runtime = profile.runtime
    floor = min(profile.release, runtime.default)
    since, limited = max(need.since, floor), need.since > floor
    versions = (
        each.removeprefix(f"{runtime.name} ")
        for each in checked
        if each.startswith(f"{runtime.name} ")
    )
    return RunsOn(
        runtime.name,
        None if since == NEVER else spell_release(since),
        need.what if limited else None,
        need.node if limited else None,
        runtime.was_run,
        list(dict.fromkeys(versions)),
    )
