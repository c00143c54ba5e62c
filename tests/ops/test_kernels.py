"""Each expansion and shape function, against onnxruntime's own kernel for the op."""

import numpy as np
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from onnxfuse.engine import driver
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph.nodes import kind
from onnxfuse.ops import OPS, unhandled_part
from onnxfuse.ops.inference import infer_model
from onnxfuse.runtimes.target import Target
from onnxfuse.targets import expand
from tests.ops.draws import DRAWS, WITHOUT_CPU_KERNELS, Draw, runnable
from tests.ops.test_definitions import WITH_SCHEMA, named, node_of, schemas
from tests.support import runtime


def opened(model):
    workspace = Workspace(ir.from_proto(model), Target(ceiling=25))
    infer_model(workspace.graph, workspace.facts)
    return workspace


def expanded(workspace, op):
    """The model in standard ops, or None if the expansion declined."""
    driver.run(workspace, [expand.expanding(op), expand.private])
    if any(kind(node) == op for node in workspace.graph):
        assert workspace.journal.declines
        return None
    assert {node.domain for node in workspace.graph} == {""}
    return ir.to_proto(workspace.model)


def check_facts(workspace, g):
    assert workspace.facts.rank(workspace.graph.outputs[0]) is not None
    assert workspace.facts.dtype(workspace.graph.outputs[0]) is not None
    for value in workspace.graph.outputs:
        fact, array = workspace.facts[value], g.expected[0][value.name]
        assert fact.dtype is None or fact.dtype.numpy() == array.dtype, g.nodes
        for dim, size in (
            zip(fact.shape, array.shape, strict=True) if fact.shape is not None else ()
        ):
            assert (dim if isinstance(dim, int) else g.size_of.get(str(dim), size)) == size, g.nodes


def accepted_parts(op):
    """All that the definition lets through: attributes, their listed values, inputs, outputs."""
    schema = schemas(op)[-1]
    inputs = (i for i in range(len(schema.inputs)) if not unhandled_part(node_of(op, [i])))
    outputs = (i for i in range(len(schema.outputs)) if not unhandled_part(node_of(op, read=i)))
    listed = ((name, value) for name, values in OPS[op].values.items() for value in values)
    return {*named(op), *listed, *(("input", i) for i in inputs), *(("output", i) for i in outputs)}


def parts_of(node):
    return {
        *node.attributes,
        *((name, found.value) for name, found in node.attributes.items()),
        *(("input", i) for i, value in enumerate(node.inputs) if value is not None),
        *(("output", i) for i in range(len(node.outputs))),
    }


def test_every_contrib_op_and_every_expansion_has_draws():
    assert {op for op in WITH_SCHEMA if OPS[op].expansion or "." in op} <= {
        *DRAWS,
        *WITHOUT_CPU_KERNELS,
    }


@pytest.mark.parametrize("op", [op for op in DRAWS if OPS[op].expansion])
def test_an_expansion_gives_the_numbers_of_the_kernel_or_declines(op):
    untested = accepted_parts(op)
    for g in runnable(op, min(10 * len(untested), 150)):
        workspace = opened(g.untyped())
        check_facts(workspace, g)
        parts = parts_of(workspace.graph[0])
        if (model := expanded(workspace, op)) is not None:
            actual = runtime.run(model, g.feeds([g.size_of]))
            assert runtime.first_difference(g.expected, actual, None, g.dtype.name) is None, g.nodes
            untested -= parts
    assert untested == set()


@pytest.mark.parametrize("op", [op for op in DRAWS if not OPS[op].expansion])
def test_the_inferred_type_and_shape_are_those_of_the_kernel(op):
    draws = list(runnable(op, 16))
    assert draws
    for g in draws:
        check_facts(opened(g.untyped()), g)


@pytest.mark.parametrize("columns", [1, 2, "P"])
def test_a_short_mask_hides_the_remaining_keys(columns):
    """onnxruntime refuses such a mask, so onnx's reference says what it means."""
    g = Draw("ms.Gelu", 0)
    g.nodes, g.inputs, g.dtype = [], {}, np.dtype(np.float32)
    g.results = [g.Attention(*(g.input(1, 2, "S", 4) for _ in range(3)), g.input("S", columns))]
    model, feeds = g.untyped(), g.feeds([{"S": 3, "P": 2}])
    (expected,) = ReferenceEvaluator(model).run(None, feeds[0])
    (actual,) = runtime.run(expanded(opened(model), "Attention"), feeds)[0].values()
    np.testing.assert_allclose(actual, expected, atol=1e-5)
