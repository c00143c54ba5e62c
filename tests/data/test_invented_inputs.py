import numpy as np
import pytest

import onnxfuse
from onnxfuse.options import RunOptions
from onnxfuse.parity.entry import verify
from onnxfuse.parity.reference import Reference
from tests.support import networks
from tests.support.networks import invented_cases, parse

RNG = np.random.default_rng(0)


def shapes(cases, name):
    return [case.feed[name].shape for case in cases]


def test_ids_and_masks_are_recognised_without_names(reference_of):
    cases = reference_of(networks.encoder).cases
    ids = np.concatenate([case.feed["a"].ravel() for case in cases])
    assert (ids.min(), ids.max()) == (0, networks.VOCABULARY - 1)
    assert np.histogram(ids, 10)[0].all()
    rows = ["".join(map(str, row)) for case in cases for row in case.feed["b"]]
    assert {(row[0], row[-1]) for row in rows} >= {("1", "1"), ("1", "0"), ("0", "1")}
    assert any("0" in row.strip("0") for row in rows)
    assert all("1" in row for row in rows)
    assert (1, 1) in shapes(cases, "a")
    assert any(batch not in (1, length) for batch, length in shapes(cases, "a"))


@pytest.mark.parametrize(
    "dims",
    [
        {},
        {"batch": "?", "new": "?", "old": "?", "both": "?"},
        {"new": "seq", "old": "seq", "both": "seq"},
        {"both": '"old + 1"'},
    ],
)
def test_cache_mask_and_positions_agree(dims, tmp_path):
    cases = invented_cases(networks.decoder(**dims), tmp_path)
    cases = [case for case in cases if "unequal axes" not in case.label]
    steps = [(case.feed["old_keys"].shape[2], case.feed["a"].shape[1]) for case in cases]
    assert len(cases) == 5
    assert any(past == 0 and new > 1 for past, new in steps)
    assert any(past > 0 and new == 1 for past, new in steps)
    assert [shape[1] for shape in shapes(cases, "b")] == [past + new for past, new in steps]
    assert cases[0].feed["position_ids"][0, 0] == steps[0][0]


def test_images_get_their_channels_and_sizes_from_the_weights(reference_of):
    found = shapes(reference_of(networks.convnet).cases, "image")
    assert len(found) == 5
    assert {shape[1] for shape in found} == {3}
    assert any(height != width for _, _, height, width in found)


def test_a_table_of_positions_fixes_the_image_size(tmp_path):
    model = parse(
        """(float[N,3,H,W] x) => (float[N,?,4] y) {
            p = Conv<strides=[7,7]>(x, w) f = Reshape(p, flat)
            t = Transpose<perm=[0,2,1]>(f) y = Add(t, table) }""",
        w=RNG.random((4, 3, 7, 7)),
        flat=[0, 4, -1],
        table=RNG.random((1, 25, 4)),
    )
    assert {shape[2:] for shape in shapes(invented_cases(model, tmp_path), "x")} == {(35, 35)}


def test_audio_grows_until_it_is_accepted(tmp_path):
    model = parse("(float[N,1,T] x) => (float[N,1,?] y) { y = Conv(x, w) }", w=np.ones((1, 1, 400)))
    assert len(invented_cases(model, tmp_path)) == 5


def test_recurrent_state_and_lengths(reference_of):
    cases = reference_of(networks.recurrent).cases
    assert len(cases) == 5
    assert all(case.feed["n"].max() == len(case.feed["x"]) for case in cases)
    assert any(len(set(case.feed["n"])) > 1 for case in cases)


@pytest.mark.parametrize("declare", ["minus one", "question mark", "nothing", "no shape"])
def test_loosely_declared_dimensions(declare, tmp_path):
    model = parse("(float[A,B] x, float[A,B] z) => (float[?,?] y) { y = Sub(x, z) }")
    for value in model.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
            if declare == "minus one":
                dim.dim_value = -1
            elif declare == "question mark":
                dim.dim_param = "?"
        if declare == "no shape":
            value.type.tensor_type.ClearField("shape")
    assert {(2, 11), (1, 1)} <= set(shapes(invented_cases(model, tmp_path), "x"))


def test_differently_named_dimensions_that_must_be_equal(tmp_path):
    model = parse("(float[A,B] x, float[C,D] z) => (float[?,?] y) { y = Sub(x, z) }")
    assert (2, 11) in shapes(invented_cases(model, tmp_path), "z")


def test_a_dimension_that_is_a_formula(tmp_path):
    model = parse('(float[1,n] x, float[1,"2*n + 1"] z) => (float[1,?] y) { y = Identity(z) }')
    cases = invented_cases(model, tmp_path)
    assert shapes(cases, "z") == [(1, 2 * n + 1) for _, n in shapes(cases, "x")]


def test_a_model_for_one_sample_at_a_time(tmp_path):
    model = parse("(float[N,T] x) => (float[T] y) { y = Squeeze(x, zero) }", zero=[0])
    assert {batch for batch, _ in shapes(invented_cases(model, tmp_path), "x")} == {1}


def test_a_scalar_that_accepts_only_certain_values(tmp_path):
    model = parse(
        """(float[N,4] x, int64 k) => (float[N,4] y) {
            high = Equal(k, wide) low = Equal(k, narrow) known = Or(high, low)
            index = Where(known, fine, broken) gain = Gather(x, index) y = Mul(x, gain) }""",
        wide=44100,
        narrow=22050,
        fine=0,
        broken=999,
    )
    assert {int(case.feed["k"]) for case in invented_cases(model, tmp_path)} == {44100, 22050}


def test_inputs_that_give_nan_are_replaced(tmp_path):
    model = parse("(float[N,8] x) => (float[N,8] y) { t = Tanh(x) y = Log(t) }")
    assert all((case.feed["x"] > 0).all() for case in invented_cases(model, tmp_path))


NESTED_IFS = """(float[N,T] x, bool flag) => (float[N,T] y) {
    dims = Shape(x) length = Gather(dims, one) long = Greater(length, limit)
    y = If(flag) <
      then_branch = outer () => (float[N,T] r) {
        r = If(long) <then_branch = a () => (float[N,T] p) { p = Neg(x) },
                      else_branch = b () => (float[N,T] q) { q = Abs(x) }> },
      else_branch = other () => (float[N,T] s) { s = Tanh(x) }> }"""


def test_nested_branches_are_all_reached(tmp_path):
    cases = invented_cases(parse(NESTED_IFS, one=1, limit=100), tmp_path)
    seen = {(bool(case.feed["flag"]), case.feed["x"].shape[1] > 100) for case in cases}
    assert seen >= {(True, True), (True, False), (False, False)}


def test_a_branch_out_of_reach_is_named():
    model = parse(NESTED_IFS, one=1, limit=10**9)
    assert verify(model, model).notes == ["No input reached the then branch of r."]


def test_defaults_are_both_left_alone_and_overridden(tmp_path):
    text = "(float[N] x, float gain = {1.0}) => (float[N] y) { y = %s }"
    original = parse(text % "Mul(x, gain)")
    assert {"gain" in case.feed for case in invented_cases(original, tmp_path)} == {True, False}
    parity = verify(original, parse(text % "Identity(x)"))
    assert "defaults overridden" in parity.failing_case


def test_weights_listed_as_inputs_before_ir_4_are_not_inputs():
    old = parse("(float[N] x, float[1] w) => (float[N] y) { y = Mul(x, w) }", 8, "", 3, w=[2.0])
    new = parse("(float[N] x) => (float[N] y) { y = Mul(x, w) }", w=[2.0])
    assert verify(old, new).status == "passed"


@pytest.mark.parametrize(
    ("signature", "right", "wrong"),
    [
        ("(float x) => (float y)", "y = Tanh(x)", "y = Sin(x)"),
        ("(float[0,3] x) => (float[?,?] y)", "y = Relu(x)", "y = Transpose(x)"),
        ("() => (float y)", "y = Constant<value_float=1.0>()", "y = Constant<value_float=2.0>()"),
        ("(uint8[N,9] x) => (uint8[N,9] y)", "y = Identity(x)", "y = Div(x, x)"),
        (
            "(bfloat16[N,8] x) => (bfloat16[N,8] y)",
            "y = Identity(x)",
            "w = Cast<to=1>(x) a = Abs(w) y = Cast<to=16>(a)",
        ),
        (
            "(seq(float[N]) x) => (seq(float[N]) y)",
            "y = Identity(x)",
            "t = ConcatFromSequence<axis=0>(x) y = SequenceConstruct(t)",
        ),
        (
            "(optional(float[N]) x) => (bool y)",
            "y = OptionalHasElement(x)",
            "y = Constant<value=bool {1}>()",
        ),
        ("(string[N] x) => (string[N] y)", "y = Identity(x)", "y = StringConcat(x, x)"),
    ],
)
def test_every_kind_of_value(signature, right, wrong, tmp_path):
    original = networks.save(parse(f"{signature} {{ {right} }}", 20, ir_version=9), tmp_path)
    faulty = networks.save(
        parse(f"{signature} {{ {wrong} }}", 20, ir_version=9), tmp_path, "faulty"
    )
    with Reference(original, RunOptions()) as reference:
        assert reference.check(original).status == "passed"
        assert reference.check(faulty).status == "failed"


def pipeline(weight):
    return parse(
        f"""(string[N,1] colour) => (string[N] label, seq(map(string, float)) scores) {{
            hot = ai.onnx.ml.OneHotEncoder<cats_strings=["red","green"], zeros=0>(colour)
            flat = Flatten(hot)
            label, p = ai.onnx.ml.LinearClassifier<coefficients=[1.0, 0.0, 0.0, {weight}],
                intercepts=[0.0, 0.0], classlabels_strings=["no","yes"],
                post_transform="SOFTMAX">(flat)
            scores = ai.onnx.ml.ZipMap<classlabels_strings=["no","yes"]>(p) }}""",
        imports=', "ai.onnx.ml" : 1',
    )


def test_a_pipeline_from_strings_to_maps():
    assert verify(pipeline(2.0), pipeline(2.0)).status == "passed"
    outputs = verify(pipeline(2.0), pipeline(2.1)).outputs
    assert {output.name: output.passed for output in outputs} == {"label": True, "scores": False}


def test_a_map_input(tmp_path):
    model = parse(
        """(map(string, float) x) => (float[1,2] y) {
            y = ai.onnx.ml.DictVectorizer<string_vocabulary=["age","height"]>(x) }""",
        imports=', "ai.onnx.ml" : 1',
    )
    assert set(invented_cases(model, tmp_path)[0].feed["x"]) == {"age", "height"}


def test_flags_override(tmp_path):
    options = {"dims": {"seq": 9}, "ranges": {"a": (5, 6)}}
    cases = invented_cases(networks.encoder(), tmp_path, **options)
    assert {shape[1] for shape in shapes(cases, "a")} == {9}
    assert {number for case in cases for number in case.feed["a"].flat} == {5, 6}


def test_seeds_and_held_out_cases(reference_of, tmp_path):
    reference = reference_of(networks.encoder)
    first = reference.cases[0].feed["a"]
    assert np.array_equal(first, invented_cases(networks.encoder(), tmp_path)[0].feed["a"])
    other_seed = invented_cases(networks.encoder(), tmp_path, seed=1)
    for others in (other_seed, reference.original.held_out):
        assert not np.array_equal(first, others[0].feed["a"])


@pytest.mark.parametrize(
    ("declared", "target", "channels"),
    [
        ("N, F", [-1, 3, 224, 224], 3),
        ("F", [1, 3, 200, 300], 3),
        ("N, P, 3", [0, 3, 299, 299], 3),
        ("?, ?", [0, -1, 160, 160], 4),
        ("1, F", [1, 3, 1080, 1920], 3),
    ],
)
def test_the_size_of_a_flat_image_is_solved_from_its_reshape(declared, target, channels):
    text = f"""(float[{declared}] x) => (float[?, 2, ?, ?] y) {{
        r = Reshape(x, target)  y = Conv<strides = [64, 64]>(r, w) }}"""
    weights = np.random.default_rng(0).standard_normal((2, channels, 1, 1))
    model, other = (parse(text, target=np.array(target), w=weights * k) for k in (1, 1.01))
    assert onnxfuse.verify(model, other).status == "failed"
