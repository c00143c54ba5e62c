"""Each definition in `onnxfuse.ops`, against the schemas and onnxruntime's own kernels."""

from collections import defaultdict
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from onnxfuse.engine import driver
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph.nodes import PRIVATE, split_kind
from onnxfuse.ops import FUNCTIONS, OPS
from onnxfuse.ops.definition import KNOWN_OPSETS
from onnxfuse.ops.inference import infer_model
from onnxfuse.runtimes.target import Target
from onnxfuse.targets import expand
from tests.support import runtime
from tests.support.graphs import Graph

# Private ops and our functions have neither a schema nor a kernel.
WITH_SCHEMA = sorted(op for op in OPS if split_kind(op)[0] != PRIVATE and op not in FUNCTIONS)


@cache
def all_schemas():
    """onnxruntime adds its contrib ops, and a few that it keeps in the standard domain."""
    found = defaultdict(list)
    for schema in (*onnx.defs.get_all_schemas_with_history(), *get_all_operator_schema()):
        found[schema.domain, schema.name].append(schema)
    return dict(found)


def schemas(op):
    return all_schemas().get(split_kind(op), [])


def named(op):
    return OPS[op].attributes | set(OPS[op].inert)


def test_every_defined_op_exists():
    assert "Conv" in WITH_SCHEMA
    assert [op for op in WITH_SCHEMA if not schemas(op)] == []


def test_every_attribute_that_a_definition_names_is_in_a_schema():
    # Ops that are defined together share one list, so each name need belong to only one of them.
    def known(op):
        together = (other for other in WITH_SCHEMA if OPS[other] is OPS[op])
        return {name for each in together for schema in schemas(each) for name in schema.attributes}

    assert {op: extra for op in WITH_SCHEMA if (extra := named(op) - known(op))} == {}


def test_no_rule_is_kept_from_a_standard_op_by_an_attribute_of_a_known_opset():
    def unlisted(op):
        at_opsets = (each for each in KNOWN_OPSETS if onnx.defs.has(op, each))
        attributes = (onnx.defs.get_schema(op, each).attributes for each in at_opsets)
        return set().union(*attributes) - named(op)

    assert {op: missing for op in WITH_SCHEMA if (missing := unlisted(op))} == {}


def test_a_mask_is_the_input_that_the_schema_calls_one():
    masked = [op for op in WITH_SCHEMA if OPS[op].mask is not None]
    names = {schema.inputs[OPS[op].mask].name for op in masked for schema in schemas(op)}
    assert names == {"attn_mask", "attention_bias"}


def hidden(g, width=8):
    return g.input(2, 3, width)


def heads(g, count=2, length=3):
    return g.input(2, count, length, 4)


def rows(g, count):
    return [g.weight(8) for _ in range(count)]


def ids(g, limit, dtype=np.int64):
    return g.input(2, 3, dtype=dtype, fill=lambda rng, shape: rng.integers(0, limit, shape))


def tables(g):
    return g.weight(5, 2), g.weight(5, 2)


# For each op, its inputs and the settings to try them with.
EXAMPLES = {
    "Attention": (
        lambda g: [heads(g, 4), heads(g, 2, 5), heads(g, 2, 5), g.input(3, 5)],
        *({}, {"scale": 0.3}, {"is_causal": 1}),
    ),
    "Gelu": (lambda g: [hidden(g)], {}, {"approximate": "tanh"}),
    "HardSwish": (lambda g: [g.input(40, fill=lambda _, n: np.linspace(-5, 5, *n))], {}),
    "LayerNormalization": (
        lambda g: [hidden(g), g.weight(3, 8), g.weight(3, 8)],
        *({"axis": 1}, {"axis": -2, "epsilon": 0.5}),
    ),
    "RMSNormalization": (lambda g: [hidden(g), *rows(g, 1)], {}, {"axis": 1, "epsilon": 0.5}),
    "RotaryEmbedding": (lambda g: [heads(g), *tables(g), ids(g, 5)], {}, {"interleaved": 1}),
    "SimplifiedLayerNormalization": (lambda g: [hidden(g), *rows(g, 1)], {}, {"epsilon": 0.5}),
    "Swish": (lambda g: [hidden(g)], {}, {"alpha": 0.5}),
    "ms.Attention": (
        lambda g: [hidden(g), g.weight(8, 24), g.weight(24)],
        *({"num_heads": 2}, {"num_heads": 4, "scale": 0.3, "unidirectional": 1}),
    ),
    "ms.BiasGelu": (lambda g: [hidden(g), *rows(g, 1)], {}),
    "ms.EmbedLayerNormalization": (
        lambda g: [
            *(ids(g, 9, np.int32), ids(g, 2, np.int32)),
            *(g.weight(9, 8), g.weight(6, 8), g.weight(2, 8), *rows(g, 2)),
        ],
        *({"outputs": 2}, {"outputs": 3, "epsilon": 0.5}),
    ),
    "ms.FastGelu": (lambda g: [hidden(g), *rows(g, 1)], {}),
    "ms.FusedConv": (
        lambda g: [g.input(2, 2, 4, 4), g.weight(2, 2, 3, 3), g.weight(2)],
        {"activation": "Tanh"},
        {"activation": "HardSigmoid", "activation_params": [0.3, 0.4], "pads": [1, 0, 1, 0]},
    ),
    "ms.FusedGemm": (
        lambda g: [g.input(8, 8), g.weight(8, 8), *rows(g, 1)],
        {"activation": "Relu"},
        {"activation": "Elu", "activation_alpha": 0.3, "transA": 1, "alpha": 2.0, "beta": 0.5},
    ),
    "ms.FusedMatMul": (
        lambda g: [g.input(3, 3, 3), g.input(3, 3, 3)],
        *({}, {"alpha": 0.5, "transA": 1}, {"transB": 1, "transBatchA": 1}),
    ),
    "ms.Gelu": (lambda g: [hidden(g)], {}),
    "ms.GroupQueryAttention": (
        lambda g: [
            *(hidden(g, 64), hidden(g, 32), hidden(g, 32), None, None),
            *(np.int32([2, 2]), np.int32(3)),
        ],
        {"num_heads": 4, "kv_num_heads": 2, "outputs": 3},
        {"num_heads": 2, "kv_num_heads": 1, "outputs": 3, "scale": 0.3},
    ),
    "ms.MultiHeadAttention": (
        lambda g: [hidden(g), hidden(g), hidden(g), g.weight(24), None, g.input(2, 2, 3, 3)],
        *({"num_heads": 2}, {"num_heads": 2, "scale": 0.3, "unidirectional": 1}),
    ),
    "ms.QuickGelu": (lambda g: [hidden(g)], {}, {"alpha": 1.0}),
    "ms.RotaryEmbedding": (lambda g: [heads(g), ids(g, 5), *tables(g)], {}, {"interleaved": 1}),
    "ms.SkipLayerNormalization": (
        lambda g: [hidden(g), hidden(g), *rows(g, 3)],
        *({}, {"epsilon": 0.5}),
    ),
    "ms.SkipSimplifiedLayerNormalization": (
        lambda g: [hidden(g), hidden(g), *rows(g, 2)],
        *({}, {"epsilon": 0.5}),
    ),
}

every_example = pytest.mark.parametrize(
    ("op", "settings"), [(op, each) for op, (_, *tried) in EXAMPLES.items() for each in tried]
)


def example(op, settings):
    g = Graph(opset=24)
    results = g.op(op, *EXAMPLES[op][0](g), **settings)
    model = g.model(*(results if isinstance(results, list) else [results]))
    workspace = Workspace(ir.from_proto(model), Target())
    infer_model(workspace.graph, workspace.facts)
    return workspace, g.feeds(), runtime.run(model, g.feeds())


def test_every_op_with_a_kernel_and_an_expansion_has_an_example():
    assert set(EXAMPLES) == {op for op in WITH_SCHEMA if OPS[op].expansion}


@every_example
def test_an_expansion_gives_the_numbers_of_the_kernel(op, settings):
    workspace, feeds, expected = example(op, settings)
    driver.run(workspace, [expand.expanding(op), expand.private])
    left = {(node.domain, node.op_type) for node in workspace.graph}
    assert split_kind(op) not in left, workspace.journal.declines
    assert {domain for domain, _ in left} == {""}
    actual = runtime.run(ir.to_proto(workspace.model), feeds)
    assert runtime.first_difference(expected, actual) is None


@every_example
def test_the_inferred_shape_is_that_of_the_kernel(op, settings):
    workspace, _, expected = example(op, settings)
    result = workspace.graph.outputs[0]
    array, fact = expected[0][result.name], workspace.facts[result]
    assert (fact.dtype.numpy(), fact.shape) == (array.dtype, array.shape)
