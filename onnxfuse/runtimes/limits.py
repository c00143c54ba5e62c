"""Finds what keeps a model from the older releases of a runtime."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxfuse.graph.facts import Facts
from onnxfuse.graph.nodes import MICROSOFT, kind, label, root_graphs, walk
from onnxfuse.graph.schemas import first_opset
from onnxfuse.report.optimization import OnProvider, RunsOn
from onnxfuse.runtimes.features import Feature
from onnxfuse.runtimes.profile import Need, Profile
from onnxfuse.runtimes.releases import NEVER, spell_release
from onnxfuse.runtimes.runtime import Runtime


def greatest_need(profile: Profile, stored: ir.Model, inlined: ir.Model, facts: Facts) -> Need:
    """`inlined` is the stored model with its functions inlined, and `facts` are about that."""
    runtime, opsets = profile.runtime, inlined.opset_imports
    nodes = [each for each in walk(inlined.graph) if each.op_identifier() not in inlined.functions]
    needs = [
        replace(need, node=label(node))
        for node in nodes
        for need in profile.needs(node, facts, opsets.get(node.domain, 1))
        if need.since > runtime.oldest
    ]
    needs += _branch_needs(profile, inlined, nodes)
    versions = [
        Need(runtime.first_to_import(domain, number), f"{domain} opset {number}")
        if domain
        else _opset_need(runtime, inlined, number)
        for domain, number in sorted(opsets.items())
    ]
    ir_version = Need(
        runtime.first_to_read("ir_versions", stored.ir_version), f"IR version {stored.ir_version}"
    )
    # Where the opset is the cause, it comes first: every node is too new then, and none to blame.
    found = max(
        (*_function_needs(profile, stored), *versions, *needs, ir_version), key=lambda n: n.since
    )
    uncapturable = (node.op_type for node in nodes if kind(node) in profile.provider.uncapturable)
    return replace(found, uncapturable=next(uncapturable, None))


def _branch_needs(profile: Profile, model: ir.Model, nodes: Sequence[ir.Node]) -> Iterator[Need]:
    """The CPU cannot step in for a node inside an If that the provider has taken."""
    for node in nodes if profile.provider.takes_branches_whole else ():
        is_inner = node.graph is not model.graph
        if is_inner and node.domain == MICROSOFT and kind(node) not in profile.provider.ops:
            yield Need(NEVER, f"{node.op_type} inside a subgraph", label(node))


def _opset_need(runtime: Runtime, model: ir.Model, opset: int) -> Need:
    since = runtime.first_to_read("opsets", opset)
    for node in walk(model.graph):
        first = None if node.domain else first_opset(node.op_type, 1)
        if first and runtime.first_to_read("opsets", first) == since:
            return Need(since, f"{node.op_type} of opset {first}", label(node))
    return Need(since, f"opset {opset}")


def _function_needs(profile: Profile, model: ir.Model) -> Iterator[Need]:
    names = [(each.domain, each.name) for each in model.functions.values()]
    graphs = root_graphs(model) if names else ()
    calls = {node.op_identifier(): node for graph in graphs for node in reversed(list(walk(graph)))}
    for identifier in model.functions:
        if (call := calls.get(identifier)) is None:
            continue
        overloaded = call.overload and names.count(identifier[:2]) > 1
        # A provider is offered a call before it is inlined, and may go by the op's name alone.
        judge = profile if first_opset(call.op_type, 1) else profile.runtime
        for feature in (
            (Feature.FUNCTIONS, Feature.OVERLOADS) if overloaded else (Feature.FUNCTIONS,)
        ):
            yield Need(judge.first_with(feature), f"{call.op_type} as {feature.value}", label(call))


def runs_on(needs: Mapping[Profile, Need], checked: Sequence[str] = ()) -> list[RunsOn]:
    """One record for each runtime. `checked` lists where parity passed, as `Parity.runtimes`."""
    oldest: dict[Runtime, dict[str, Profile]] = {each.runtime: {} for each in needs}
    for profile in sorted(needs, key=lambda each: each.release):
        oldest[profile.runtime].setdefault(profile.provider.name, profile)
    records = []
    for runtime, profiles in oldest.items():
        first, *_ = providers = [_record(each, needs[each], checked) for each in profiles.values()]
        found = first.since, first.limit, first.node, first.profile_was_run, first.checked_on
        records.append(RunsOn(runtime.name, *found, providers if runtime.providers else []))
    return records


def _record(profile: Profile, need: Need, checked: Sequence[str]) -> OnProvider:
    runtime, provider = profile.runtime, profile.provider
    floor = min(profile.release, runtime.default)
    since, limited = max(need.since, floor), need.since > floor
    wanted = runtime.name, "" if profile.on_cpu else provider.name
    places = (each.partition(" on ") for each in checked)
    versions = (
        place.partition(" ")[2]
        for place, _, on in places
        if (place.partition(" ")[0], on) == wanted
    )
    return OnProvider(
        provider.name,
        None if since == NEVER else spell_release(since),
        need.what if limited else None,
        need.node if limited else None,
        runtime.was_run and provider.was_run,
        list(dict.fromkeys(versions)),
        need.uncapturable,
    )
