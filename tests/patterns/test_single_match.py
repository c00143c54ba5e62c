import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxfuse import FusionPattern, InputError, optimize
from tests.patterns.models import example, model, ops, run, scaled_tanh, tokens

BUILT_IN = (FusionPattern.layernorm(), FusionPattern.attention(), FusionPattern.gelu())
SQUASH = FusionPattern("squash", ["Mul", "Tanh", "Sub"], "Squash")
HEADS = FusionPattern("heads", ["Reshape", "Transpose"], "Heads")


def fuse_all(pattern, graph):
    count = 0
    while match := pattern.find_match(graph):
        pattern.apply_fusion(graph, match)
        count += 1
    return count


def assert_same_results(fused, original):
    onnx.checker.check_model(fused)
    np.testing.assert_allclose(run(fused, tokens())[0], run(original, tokens())[0], atol=1e-4)


def test_names_and_kinds():
    names = ["layernorm", "attention", "gelu"]
    assert [each.name for each in BUILT_IN] == [each.kind for each in BUILT_IN] == names
    assert SQUASH.kind == "chain"


def test_built_in_rules_fuse_one_match_at_a_time():
    bert = example("bert")
    assert [fuse_all(pattern, bert) for pattern in BUILT_IN] == [5, 2, 2]
    assert [ops(bert).count(p.replacement.partition("::")[2]) for p in BUILT_IN] == [5, 2, 2]
    assert sorted(each.name for each in bert.functions) == ["FusedAttention", "LayerNormalization"]
    assert_same_results(bert, example("bert"))


def test_an_ir_model_is_changed_in_place_and_only_at_the_match():
    bert, pattern = ir.from_proto(example("bert")), FusionPattern.layernorm()
    pattern.apply_fusion(bert, pattern.find_match(bert))
    fused = ir.to_proto(bert)
    counts = [ops(fused).count(op) for op in ("LayerNormalization", "Sqrt", "Erf", "Softmax")]
    assert counts == [1, 4, 2, 2]
    assert_same_results(fused, example("bert"))


def test_shapes_and_the_opset_carry_through_earlier_fusions():
    bert = example("bert")
    assert fuse_all(HEADS, bert) == 6
    assert fuse_all(FusionPattern.attention(), bert) == 2
    assert fuse_all(FusionPattern.layernorm(), bert) == 5
    assert {each.version for each in bert.opset_import if not each.domain} == {17}
    assert_same_results(bert, example("bert"))


@pytest.mark.parametrize("wrap", [lambda proto: proto, ir.from_proto])
@pytest.mark.parametrize("bare", [False, True])
def test_finding_changes_nothing(wrap, bare):
    def serialized():
        return (ir.to_proto(bert) if isinstance(bert, ir.Model) else bert).SerializeToString()

    bert = wrap(example("bert"))
    before = serialized()
    match = FusionPattern.gelu().find_match(bert.graph if bare else bert)
    by_name = {node.name or node.output[0]: node.op_type for node in example("bert").graph.node}
    assert sorted(by_name[name] for name in match.nodes) == ["Add", "Div", "Erf", "Mul", "Mul"]
    assert serialized() == before


def test_a_declined_region_is_no_match():
    assert SQUASH.find_match(scaled_tanh()).nodes == ("scaled", "squashed", "y")
    assert SQUASH.find_match(scaled_tanh(", float[n,4] squashed")) is None
    assert FusionPattern.attention().find_match(scaled_tanh()) is None


def test_a_match_that_only_simplifying_uncovers():
    proto = model("g (float[n] x) => (float[n] y) { s = Sin(x)  i = Identity(s)  y = Cos(i) }")
    assert fuse_all(FusionPattern("wave", ["Sin", "Cos"], "Wave"), proto) == 1
    assert ops(proto) == ["Wave"]


def test_misuse_is_refused_and_changes_nothing():
    proto = scaled_tanh()
    match = SQUASH.find_match(proto)
    with pytest.raises(InputError, match="needs the model and not its graph"):
        SQUASH.apply_fusion(proto.graph, match)
    with pytest.raises(InputError, match="not a match of the pattern 'heads'"):
        HEADS.apply_fusion(proto, match)
    with pytest.raises(InputError, match="not str"):
        SQUASH.find_match("model.onnx")
    assert proto == scaled_tanh()
    SQUASH.apply_fusion(proto, match)
    with pytest.raises(InputError, match="not in this model"):
        SQUASH.apply_fusion(proto, match)


def test_passing_built_in_rules_to_optimize_changes_nothing():
    plain = optimize(example("bert"), verify=False).model
    assert optimize(example("bert"), patterns=BUILT_IN * 2, verify=False).model == plain
