"""Runs each distinct rewritten region against its replacement, alone and at a tight tolerance."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.regions import Recorder, Region
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph.facts import FLOATS, Array, Facts
from onnxfuse.ops import DeclinedError
from onnxfuse.pipeline.replay import Feed, Sizes, TooLargeError, as_model, invent_feed
from onnxfuse.report.optimization import Decline, RewriteChecks, RewriteFault
from onnxfuse.run.failure import Failure
from onnxfuse.run.runner import Runner
from onnxfuse.run.session import Session
from onnxfuse.run.values import compare

# The error allowed, as a share of the largest result. The two GELUs differ by 1e-4 of it.
_TOLERANCE = {
    ir.DataType.DOUBLE: 1e-11,
    ir.DataType.FLOAT: 1e-5,
    ir.DataType.FLOAT16: 8e-3,
    ir.DataType.BFLOAT16: 6e-2,
}
# Unless a frame's length is a power of two, onnxruntime's kernel may be this far off.
_KERNEL_ERROR = {"STFT": 5e-4}
# How many times the region's own response to rounding is allowed on top.
_NOISE_MARGIN = 30
_MAX_WEIGHT_BYTES = 64 << 20
# Sizes that differ find more faults, but a region may need two dimensions to agree, or a long axis.
_SIZES = ((2, 3, 5, 4), (3,), (8,), (1,), (2, 64), (64,), (2, 512), (512,))
_FEEDS = 3


class _UncheckedError(Exception):
    """The region cannot be run alone. The message says why."""


def check_regions(recorder: Recorder, workspace: Workspace, runner: Runner) -> RewriteChecks:
    checks = RewriteChecks(distinct=len(recorder.regions))
    for region in recorder.regions.values():
        checks.total += len(region.nodes)
        try:
            fault = _check(region, workspace, runner)
        except (_UncheckedError, DeclinedError) as reason:
            checks.unchecked.append(Decline(region.rule, region.nodes[0], str(reason)))
            continue
        checks.checked += len(region.nodes)
        if fault is not None:
            checks.faults.append(RewriteFault(region.rule, region.nodes[0], fault))
    return checks


def _precondition(region: Region, facts: Facts) -> None:
    if region.incomparable:
        raise _UncheckedError(region.incomparable)
    steps = (*region.before.steps, *region.after.steps)
    if any(each.type is ir.AttributeType.GRAPH for step in steps for each in step.attributes):
        raise _UncheckedError("it holds a subgraph")
    for fact, _ in region.inputs.values():
        if fact.dtype is None or fact.shape is None:
            raise _UncheckedError("the type or the rank of one of its inputs is not known")
    plain = (*FLOATS, ir.DataType.BOOL)
    types = [*map(facts.dtype, region.inputs), *(each.dtype for each in region.constants.values())]
    if not all(
        each and (each in plain or (each.is_integer() and each.bitwidth >= 8)) for each in types
    ):
        raise _UncheckedError("it reads strings or packed numbers")
    if sum(tensor.nbytes for tensor in region.constants.values()) > _MAX_WEIGHT_BYTES:
        raise _UncheckedError("its weights are too large to run it a second time")


def _check(region: Region, workspace: Workspace, runner: Runner) -> str | None:
    facts, rng = workspace.facts, np.random.default_rng(0)
    _precondition(region, facts)
    refusal = "no small input fits it"
    for choices in _SIZES:
        sizes = Sizes(choices)
        try:
            feeds = [invent_feed(region, facts, sizes, rng)]
        except TooLargeError:
            refusal = "its fixed sizes are too large to run it a second time"
            continue
        except ValueError:
            continue
        if sum(array.size for array in feeds[0].values()) < 256:
            feeds += [invent_feed(region, facts, sizes, rng) for _ in range(_FEEDS - 1)]
        before = as_model(region, region.before, feeds[0], workspace)
        expected = list(map(Session(runner, before).run, feeds))
        if failure := next((each for each in expected if isinstance(each, Failure)), None):
            refusal = f"onnxruntime cannot run it alone: {failure.message}"
            continue
        after = as_model(region, region.after, feeds[0], workspace)
        actual = list(map(Session(runner, after).run, feeds))
        for feed, want, got in zip(feeds, expected, actual, strict=True):
            assert not isinstance(want, Failure)
            if isinstance(got, Failure):
                return _conclusive(region, f"its replacement fails: {got.message}")
            if _difference(region, facts, want, got, {}):
                problem = _difference(region, facts, want, got, _noise(before, feed, want, runner))
                if problem:
                    return _conclusive(region, problem)
        return None
    raise _UncheckedError(refusal)


def _conclusive(region: Region, problem: str) -> str:
    if not region.self_contained:
        raise _UncheckedError("it rests on how distant values relate")
    return problem


def _largest(array: Array) -> float:
    wide = np.abs(array.astype(np.float64))
    return float(np.max(wide, where=np.isfinite(wide), initial=0))


def _difference(
    region: Region, facts: Facts, want: Feed, got: Feed, noise: dict[str, float]
) -> str | None:
    values = [*region.inputs, *(value for step in region.before.steps for value in step.outputs)]
    tolerance = max((_TOLERANCE.get(facts.dtype(each), 0) for each in values), default=0)  # type: ignore[arg-type]
    tolerance += max((_KERNEL_ERROR.get(step.op, 0) for step in region.before.steps), default=0)
    for name, expected in want.items():
        exact = expected.dtype.kind in "iub"
        atol = 0 if exact else tolerance * _largest(expected) + _NOISE_MARGIN * noise.get(name, 0)
        found = compare(expected, got[name], rtol=0 if exact else tolerance, atol=atol)
        if not found.passed:
            return (
                found.problem
                or f"its result differs by {found.max_abs_error:.2g}, where {atol:.2g} is allowed"
            )
    return None


def _noise(model: bytes, feed: Feed, want: Feed, runner: Runner) -> dict[str, float]:
    """How far the original region moves when each input moves by one step of its type."""
    rng = np.random.default_rng(1)

    def nudged(array: Array) -> Array:
        if array.dtype.kind != "f":
            return array
        moved = np.nextafter(array, np.zeros_like(array))
        return np.where((rng.random(array.shape) < 0.5) & (np.abs(array) < 1e4), moved, array)

    feeds = [{name: nudged(array) for name, array in feed.items()} for _ in range(4)]
    results = [
        each for each in map(Session(runner, model).run, feeds) if not isinstance(each, Failure)
    ]
    with np.errstate(all="ignore"):
        return {
            name: max(
                (
                    _largest(each[name].astype(np.float64) - want[name])
                    for each in results
                    if each[name].shape == want[name].shape
                ),
                default=0,
            )
            for name in want
        }
