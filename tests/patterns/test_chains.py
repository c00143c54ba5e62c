import onnx
import pytest

from onnxfuse import FusionPattern, GateError, InputError, optimize
from tests.patterns.models import NORM, example, model, ops, scaled_tanh

SQUASH = FusionPattern("squash", ["Mul", "Tanh", "Sub"], "Squash")


def fuse(proto, *patterns, **options):
    return optimize(proto, patterns=patterns or [SQUASH], **options)


def reasons(report):
    return [decline.reason for decline in report.declines]


def test_a_chain_becomes_one_node_whose_body_is_the_region():
    fused, report = fuse(scaled_tanh())
    (node,), (function,) = fused.graph.node, fused.functions
    assert (node.domain, node.op_type) == ("onnxfuse", "Squash")
    assert (node.input, node.output) == (["gain", "x", "shift"], ["y"])
    assert [each.op_type for each in function.node] == ["Mul", "Tanh", "Sub"]
    assert report.fusions == report.wrappers == {"squash": 1}
    assert report.parity.status == "passed"
    assert report.rewrite_checks.checked == report.rewrite_checks.total
    onnx.checker.check_model(fused, full_check=True)


def test_a_value_that_is_read_twice_is_one_input():
    proto = model("g (float[n] x) => (float[n] y) { t = Tanh(x)  y = Mul(x, t) }")
    fused, _ = fuse(proto, FusionPattern("gate", ["Tanh", "Mul"], "com.example::Gate"))
    assert [(n.domain, n.input) for n in fused.graph.node] == [("com.example", ["x"])]


def test_differing_attributes_become_overloads():
    fused, report = fuse(
        model("""g (float[n] x) => (float[n] y) {
            a = LeakyRelu<alpha=0.1>(x)  b = Sin(a)
            c = LeakyRelu<alpha=0.5>(b)  d = Sin(c)
            e = LeakyRelu<alpha=0.1>(d)  y = Sin(e) }"""),
        FusionPattern("wave", ["LeakyRelu", "Sin"], "Wave"),
    )
    assert [node.overload for node in fused.graph.node] == ["", "v2", ""]
    assert len(fused.functions) == 2
    assert report.wrappers == {"wave": 3}


def test_the_last_op_may_have_several_outputs():
    proto = model("""g (float[n,4] x) => (float[n,2] a, float[n,2] b) {
        t = Tanh(x)  a, b = Split<axis=1>(t) }""")
    fused, _ = fuse(proto, FusionPattern("halves", ["Tanh", "Split"], "Halves"))
    assert [node.output for node in fused.graph.node] == [["a", "b"]]


def test_a_contrib_op_can_be_in_a_chain():
    proto = model(
        "g (float[n] x) => (float[n] y) { t = com.microsoft.Gelu(x)  y = Neg(t) }",
        domains=["com.microsoft"],
    )
    pattern = FusionPattern("minus", ["com.microsoft::Gelu", "Neg"], "Minus")
    assert ops(fuse(proto, pattern).model) == ["Minus"]


def test_the_other_operand_is_tried_when_the_first_is_needed_elsewhere():
    proto = model("""g (float[n] p, float[n] q) => (float[n] y, float[n] a) {
        a = Tanh(p)  b = Tanh(q)  y = Add(a, b) }""")
    fused, report = fuse(proto, FusionPattern("sum", ["Tanh", "Add"], "TanhAdd"))
    assert fused.graph.node[-1].input == ["q", "a"]
    assert not report.declines


def test_a_chain_is_found_in_a_branch_and_behind_an_identity():
    proto = model("""g (float[n] x, bool c) => (float[n] y) {
        y = If(c) <
            then_branch = a () => (float[n] u) { s = Sin(x)  i = Identity(s)  u = Cos(i) },
            else_branch = b () => (float[n] v) { v = Neg(x) }> }""")
    assert fuse(proto, FusionPattern("w", ["Sin", "Cos"], "W")).report.fusions == {"w": 1}


def test_a_chain_of_constants_is_folded_instead():
    proto = model("""g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> {
        s = Sin(w)  c = Cos(s)  y = Mul(x, c) }""")
    assert ops(fuse(proto, FusionPattern("w", ["Sin", "Cos"], "W")).model) == ["Mul"]


@pytest.mark.parametrize(
    ("proto", "options", "reason"),
    [
        (scaled_tanh(", float[n,4] z", "z = Neg(scaled)"), {}, "'scaled' has another consumer"),
        (scaled_tanh(", float[n,4] squashed"), {}, "'squashed' is a graph output"),
        (scaled_tanh(), {"disable": ["squash"]}, "switched off"),
        (scaled_tanh(), {"target": "ort"}, "--target ort has no functions"),
        (scaled_tanh(), {"target": "onnx"}, "--target onnx has no functions"),
    ],
)
def test_declines(proto, options, reason):
    fused, report = fuse(proto, verify=False, **options)
    assert ops(fused) == ops(proto) and not fused.functions
    assert [reason in each for each in reasons(report)] == [True]
    assert not report.fusions and not report.wrappers


def test_a_random_op_is_declined():
    proto = model("g (float[n] x) => (float[n] y) { r = RandomUniformLike(x)  y = Neg(r) }")
    pattern = FusionPattern("noise", ["RandomUniformLike", "Neg"], "Noise")
    assert reasons(fuse(proto, pattern, verify=False).report) == ["RandomUniformLike 'r' is random"]


def test_a_replacement_never_redefines_an_op_of_the_model():
    proto = model(
        "g (float[n] x) => (float[n] y) { a = Sin(x)  b = Cos(a)  y = my.W(b) }", domains=["my"]
    )
    fused, report = fuse(proto, FusionPattern("w", ["Sin", "Cos"], "my::W"), verify=False)
    assert not fused.functions
    assert "already has another op" in reasons(report)[0]


def test_a_chain_that_is_not_there_is_not_recorded_but_can_be_required():
    proto = model("g (float[n] x) => (float[n] y) { t = Tanh(x)  y = Sub(x, t) }")
    with pytest.raises(GateError, match="--require squash") as caught:
        fuse(proto, require={"squash": 1}, verify=False)
    assert not caught.value.report.declines


def old_squeeze():
    return model(
        f"g (float[n,1,8] x) => (float[n,8] y) {{ a = Tanh(x)  t = Squeeze<axes=[1]>(a) {NORM} }}",
        opset=11,
    )


def test_a_body_follows_a_raised_opset():
    fused, report = fuse(old_squeeze(), FusionPattern("flat", ["Tanh", "Squeeze"], "Flat"))
    assert report.fusions == {"flat": 1, "layernorm": 1}
    assert report.after.opset == 17
    onnx.checker.check_model(fused, full_check=True)


def test_a_body_whose_meaning_depends_on_rank_holds_the_opset():
    proto = model(
        f"""g (float[n,8] x, float[n,3,8] z) => (float[n,8] y, float[n,3,8] p) {{
            a = Tanh(x)  t = Softmax<axis=1>(a)  b = Tanh(z)  p = Softmax<axis=1>(b) {NORM} }}""",
        opset=11,
    )
    report = fuse(proto, FusionPattern("soft", ["Tanh", "Softmax"], "Soft")).report
    assert report.fusions["soft"] == 2
    assert report.after.opset < 13


@pytest.mark.parametrize(
    ("make", "chain"),
    [
        (scaled_tanh, ["Mul", "Tanh", "Sub"]),
        (old_squeeze, ["Tanh", "Squeeze"]),
        (lambda: example("bert"), ["Reshape", "Transpose"]),
        (lambda: example("bert"), ["MatMul", "Add"]),
        (lambda: example("classifier"), ["Gemm", "Tanh"]),
        (lambda: example("convnet"), ["Conv", "BatchNormalization", "Relu"]),
    ],
)
def test_a_second_run_gives_the_same_bytes(make, chain):
    pattern = FusionPattern("mine", chain, "Mine")
    once, report = fuse(make(), pattern, verify=False)
    assert report.fusions["mine"]
    twice, _ = fuse(once, pattern, verify=False)
    assert twice.SerializeToString() == once.SerializeToString()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("gelu", ["Erf"], "X"), "name of a built-in rule"),
        (("a=b", ["Erf"], "X"), "must be letters"),
        (("a", [], "X"), "'ops' is empty"),
        (("a", "Erf", "X"), "must be a list of strings"),
        (("a", ["Matmul"], "X"), "no op type 'Matmul'; did you mean 'MatMul'"),
        (("a", ["FastGelu"], "X"), "did you mean 'com.microsoft::FastGelu'"),
        (("a", ["com.microsoft::Gleu"], "X"), "no op type"),
        (("a", ["Constant", "Add"], "X"), "leave out Constant"),
        (("a", ["Erf"], "ai.onnx::X"), "fixed meanings"),
        (("a", ["Erf"], "com.microsoft::X"), "fixed meanings"),
        (("a", ["Erf"], "onnxfuse.private::X"), "reserved"),
        (("a", ["Erf"], "my.X"), "domain::Op"),
        (("a", ["my::X"], "my::X"), "one of its ops"),
    ],
)
def test_a_wrong_declaration_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        FusionPattern(*arguments)


@pytest.mark.parametrize(
    ("patterns", "message"),
    [([SQUASH, SQUASH], "two patterns"), (SQUASH, "takes a list"), ([3], "not a FusionPattern")],
)
def test_a_wrong_list_of_patterns_is_refused(patterns, message):
    with pytest.raises(InputError, match=message):
        optimize(scaled_tanh(), patterns=patterns)
