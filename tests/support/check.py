"""The one check that every rule test goes through."""

from collections import Counter

from tests.support.judge import Original
from tests.support.runtime import nodes_in

_PREFIXES = {"": "", "com.microsoft": "ms.", "test.opaque": "opaque."}


def op_counts(model):
    """Standard ops go by their name, the others as `ms.Gelu` or `onnxfuse.ExpSubScale`."""
    nodes = (node for node in nodes_in(model.graph) if node.op_type != "Constant")
    return Counter(_PREFIXES.get(n.domain, f"{n.domain}.") + n.op_type for n in nodes)


def check(graph, outputs, rule, ops=None, /, *, declined=None, sizes=None, **options):
    """Optimize the graph, and check its interface, validity, results and a second run.

    With `ops`, `rule` must apply, and the result must hold each of those ops that many times.
    Without, `rule` must not apply. A `rule` of None leaves open which rules do.
    `declined` is a part of the reason that the report must give. Returns the model and the report.
    """
    model = graph.model(*(outputs if isinstance(outputs, list) else [outputs]), sizes=sizes)
    original = Original(model, graph.feeds(sizes), graph.dtype.name)
    if options.get("freeze_initializers"):
        frozen = {tensor.name for tensor in model.graph.initializer}
        feeds = [{k: v for k, v in feed.items() if k not in frozen} for feed in original.feeds]
        original = Original(model, feeds, graph.dtype.name)
    result, report = original.optimize(**options)

    counts, applied = op_counts(result), report.fusions | report.simplifications
    reasons = [each.reason for each in report.declines if rule in (each.rule, None)]
    story = f"ops {dict(counts)}, applied {applied}, declined {reasons}"
    if rule is not None:
        assert (rule in applied) == (ops is not None), story
    assert {op: counts[op] for op in ops or {}} == (ops or {}), story
    if declined is not None:
        assert any(declined in reason for reason in reasons), story
    return result, report
