"""Each definition in `onnxfuse.ops`, against the schemas of onnx and onnxruntime."""

import ast
from collections import defaultdict
from functools import cache
from pathlib import Path

import onnx
import onnx_ir as ir
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import onnxfuse
from onnxfuse import rules
from onnxfuse.engine.rule import ANY_OP
from onnxfuse.graph.nodes import PRIVATE, kind_of, split_kind
from onnxfuse.ops import FUNCTIONS, OPS, unhandled_part
from onnxfuse.ops.definition import KNOWN_OPSETS
from onnxfuse.targets import LOWERINGS

# Private ops and our functions have neither a schema nor a kernel.
WITH_SCHEMA = sorted(op for op in OPS if split_kind(op)[0] != PRIVATE and op not in FUNCTIONS)

# What rules leave alone. Anything else in a schema must be handled, so a new part fails here.
DECLINED = {
    "Attention": "nonpad_kv_seqlen qk_matmul_output",
    "BatchNormalization": "mean var saved_mean saved_var running_mean running_var",
    "Gemm": "version-29",
    "GroupNormalization": "version-18",
    "HammingWindow": "alpha beta",
    "LayerNormalization": "Mean InvStdDev",
    "MaxPool": "Indices",
    "SimplifiedLayerNormalization": "inv_std_var",
    "ms.Attention": "past_sequence_length",
    "ms.GroupQueryAttention": """head_sink k_scale v_scale q_norm_weight k_norm_weight
        query_seqlens output_qk""",
    "ms.MultiHeadAttention": "past_sequence_length cache_indirection qk",
    "ms.QAttention": "present",
    "ms.QEmbedLayerNormalization": "mask_index_out",
}
# A released opset never changes, but the newest may still gain versions. These were read.
READ_AT_NEWEST = {"GatherND", "Gemm", "HammingWindow", "ScatterElements", "ScatterND"}


@cache
def all_schemas():
    """onnxruntime adds its contrib ops, and a few that it keeps in the standard domain."""
    found = defaultdict(dict)
    for schema in (*get_all_operator_schema(), *onnx.defs.get_all_schemas_with_history()):
        found[kind_of(schema.domain, schema.name)][schema.since_version] = schema
    return dict(found)


def schemas(op):
    return [schema for _, schema in sorted(all_schemas().get(op, {}).items())]


def named(op):
    return OPS[op].attributes | set(OPS[op].values)


def node_of(op, inputs=(), attributes=(), read=None):
    """A node with the inputs at these places, and with one output that is read."""
    values = [ir.Value() if i in inputs else None for i in range(max(inputs, default=-1) + 1)]
    node = ir.Node(*split_kind(op), values, attributes, num_outputs=(read or 0) + 1)
    ir.node("Identity", node.outputs[-1:])
    return node


def declined_parts(op, schema):
    opset = max(schema.since_version, KNOWN_OPSETS[0])
    if unhandled_part(node_of(op), opset):
        return {f"version-{schema.since_version}"}
    nodes = [(x.name, node_of(op, [i])) for i, x in enumerate(schema.inputs)]
    nodes += [(x.name, node_of(op, read=i)) for i, x in enumerate(schema.outputs)]
    found = {name for name, node in nodes if unhandled_part(node, opset)}
    return found | (set(schema.attributes) - named(op))


def in_force(op):
    """The versions that a model of a known opset can hold."""
    old = [each for each in schemas(op) if each.since_version <= KNOWN_OPSETS[0]]
    return old[-1:] + schemas(op)[len(old) :]


def test_every_defined_op_exists():
    assert "Conv" in WITH_SCHEMA
    assert [op for op in WITH_SCHEMA if not schemas(op)] == []


def test_every_attribute_that_a_definition_names_is_in_a_schema():
    # Ops that are defined together share one list, so each name need belong to only one of them.
    def known(op):
        together = (other for other in WITH_SCHEMA if OPS[other] is OPS[op])
        return {name for each in together for schema in schemas(each) for name in schema.attributes}

    assert {op: extra for op in WITH_SCHEMA if (extra := named(op) - known(op))} == {}


def test_every_part_of_every_version_is_handled_or_declined():
    found = {op: set().union(*(declined_parts(op, s) for s in in_force(op))) for op in WITH_SCHEMA}
    expected = {op: set(parts.split()) for op, parts in DECLINED.items()}
    assert {op: parts for op, parts in found.items() if parts} == expected


def test_no_defined_op_has_a_version_that_nobody_read():
    newest = {op: schemas(op)[-1].since_version for op in WITH_SCHEMA}
    assert {op for op in newest if split_kind(op)[0] and newest[op] != 1} == set()
    assert max(newest.values()) <= KNOWN_OPSETS[-1]
    assert {op for op in newest if newest[op] == KNOWN_OPSETS[-1]} <= READ_AT_NEWEST


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("Attention", {"left_window_size": 0}),
        ("Attention", {"right_window_size": 0}),
        ("Attention", {"softcap": 30.0}),
        ("Attention", {"softmax_precision": 7}),
        ("BatchNormalization", {"training_mode": 1}),
        ("Gelu", {"approximate": "sigmoid"}),
        ("LayerNormalization", {"stash_type": 7}),
        ("Relu", {"leak": 0.1}),
        ("ms.FusedConv", {"activation": "Elu"}),
        ("ms.FusedGemm", {"activation": "ScaledTanh"}),
        ("ms.GroupQueryAttention", {"local_window_size": 0}),
    ],
)
def test_an_unknown_attribute_or_value_is_declined(op, attributes):
    node = node_of(op, [0], ir.convenience.convert_attributes(attributes))
    assert next(iter(attributes)) in unhandled_part(node)


def test_an_unknown_op_version_or_input_is_declined():
    assert "no definition" in unhandled_part(node_of("ms.Inverse", [0]))
    assert "opset 30" in unhandled_part(node_of("Relu", [0]), 30)
    assert "input 1" in unhandled_part(node_of("Relu", [0, 1]))
    assert "input 1" in unhandled_part(node_of("ms.Gelu", [0, 1]))


def test_every_root_of_a_rule_is_defined():
    stages = (rules.SIMPLIFY, *rules.RECOGNISE, *rules.SCHEDULE, rules.FINAL, LOWERINGS)
    assert {op for stage in stages for rule in stage for op in rule.roots} - {*OPS} == {ANY_OP}


def test_every_op_that_a_pattern_names_is_defined():
    package, found = Path(onnxfuse.__file__).parent, set()
    for path in (
        p for name in ("rules", "engine", "targets") for p in package.glob(f"{name}/**/*.py")
    ):
        for call in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(call, ast.Call) and ast.unparse(call.func) in ("result_of", "made_by"):
                texts = (each.value for each in call.args if isinstance(each, ast.Constant))
                found.update(op for text in texts for op in text.split())
    assert "Softmax" in found
    assert found - {*OPS} == set()


def test_a_mask_is_the_input_that_the_schema_calls_one():
    masked = [op for op in WITH_SCHEMA if OPS[op].mask is not None]
    names = {schema.inputs[OPS[op].mask].name for op in masked for schema in schemas(op)}
    assert names == {"attn_mask", "attention_bias"}
