"""A threshold or a choice hides no fault, and a tie excuses nothing but itself."""

import numpy as np
import pytest

import onnxfuse
from onnxfuse import verify
from tests.support.networks import parse

RNG = np.random.default_rng(0)
X = RNG.standard_normal((30, 5), np.float32)
WEIGHTS = {
    "w": RNG.normal(size=(5, 7)),
    "v": RNG.choice([-1.0, 1.0], (40, 1)),
    "u": RNG.normal(size=(40, 40)),
    **{"seven": 7.0, "seventh": 1 / 7, "zero": 0.0, "unit": 1.0, "tiny": 1e-8, "half": 0.5},
    **{"most": 0.8, "low": -30.0, "lower": -34.0},
}


def model(signature, body, **weights):
    used = {name: value for name, value in WEIGHTS.items() if name in body}
    return parse(f"{signature} {{ {body} }}", **used | weights)


def statuses(right, wrong, **options):
    return verify(right, wrong, **options).status, verify(wrong, right, **options).status


FLAGS = "(float[B,5] x) => (bool[B,7] y)"
DIVIDED, MULTIPLIED = (
    "p = MatMul(x, w) " + q for q in ("q = Div(p, seven)", "q = Mul(p, seventh)")
)


@pytest.mark.parametrize(
    "ending",
    [
        "r = Relu(q) y = GreaterOrEqual(r, zero)",
        "r = Relu(q) n = Less(r, zero) y = Not(n)",
        "r = Relu(q) s = Add(r, tiny) y = Greater(s, zero)",
        "r = Relu(q) t = Neg(tiny) y = Greater(r, t)",
    ],
)
def test_scores_that_rest_on_a_threshold_are_no_ties(ending):
    right = model(FLAGS, f"{DIVIDED} r = Relu(q) y = Greater(r, zero)")
    wrong = model(FLAGS, f"{MULTIPLIED} {ending}")
    assert statuses(right, wrong) == ("failed", "failed")
    assert verify(right, wrong, inputs={"x": X}).status == "failed"


def test_a_real_tie_passes_and_excuses_no_other_element():
    x = RNG.uniform(1, 2, (1, 3000)).astype(np.float32)
    divided, multiplied = x / np.float32(7), x * np.float32(1 / 7)
    level = float(divided[divided < multiplied][0])
    signature = "(float[1,3000] x) => (bool[1,3000] y)"
    right = model(signature, "q = Div(x, seven) y = Greater(q, level)", level=level)
    body = "q = Mul(x, seventh) k = Greater(q, level) y = Xor(k, flips)"
    tied, wrong = (model(signature, body, level=level, flips=np.arange(3000) < n) for n in (0, 1))
    parity = verify(right, tied, inputs={"x": x})
    assert parity.status == "passed", parity.message
    assert any("equal up to rounding" in note for note in parity.notes)
    assert verify(right, wrong, inputs={"x": x}).status == "failed"


def test_the_side_that_a_threshold_itself_falls_on_counts_only_where_it_shows():
    assert statuses(
        *(model(FLAGS, f"{DIVIDED} y = {op}(q, half)") for op in ("Greater", "GreaterOrEqual"))
    ) == ("failed", "failed")
    rectified = (
        model("(float[B,5] x) => (float[B,5] y)", f"k = {op}(x, zero) y = Where(k, x, zero)")
        for op in ("Greater", "GreaterOrEqual")
    )
    assert statuses(*rectified) == ("passed", "passed")


def test_which_of_equal_scores_is_taken():
    signature = "(float[B,5] x) => (int64[B,1] y)"
    text = "p = MatMul(x, w) r = Add(p, unit) y = ArgMax <axis = 1, select_last_index = %d> (r)"
    x = {"x": X}
    assert (
        verify(model(signature, text % 0), model(signature, text % 1), inputs=x).status == "failed"
    )


def filtered(
    score="q = Add(p, low) s = Sigmoid(q)", test="Greater(s, half)", fill="zero", end=None
):
    """Noise never raises the score to its threshold."""
    return model(
        "(float[B,40] x) => (float[B,40] y)",
        f"""h = Tanh(x) p = MatMul(h, v) {score} k = {test} g = Where(k, {fill}, h)
        y = {end or "Identity(g)"}""",
    )


@pytest.mark.parametrize("end", [None, "MatMul(g, u)"], ids=["last", "before a product"])
@pytest.mark.parametrize(
    "change",
    [
        {"test": "Greater(s, most)"},
        {"test": "GreaterOrEqual(s, half)"},
        {"score": "q = Add(p, lower) s = Sigmoid(q)"},
        {"fill": "unit"},
    ],
    ids=str,
)
def test_a_threshold_that_noise_never_reaches_is_opened(change, end):
    assert verify(filtered(end=end), filtered(end=end, **change)).status == "failed"


def test_a_bias_under_a_saturated_sigmoid_that_steers_a_branch():
    def branching(bias):
        return model(
            "(float[B,40] x) => (float[B,40] y)",
            f"""h = Tanh(x) p = MatMul(h, v) q = Add(p, {bias}) s = Sigmoid(q)
            best = ReduceMax <keepdims = 0> (s) k = Greater(best, half)
            y = If(k) <then_branch = t () => (float[B,40] a) {{ a = Neg(h) }},
                       else_branch = e () => (float[B,40] b) {{ b = Identity(h) }}>""",
        )

    assert verify(branching("low"), branching("lower")).status == "failed"


def test_a_threshold_in_another_form_that_no_input_crosses_is_no_pass():
    on_logits = filtered("s = Add(p, low)", "Greater(s, unit)")
    assert statuses(filtered(), on_logits) == ("unchecked", "unchecked")


def test_a_bias_before_a_threshold_at_zero():
    right, wrong = (filtered(f"s = Add(p, {b})", "Greater(s, zero)") for b in ("low", "lower"))
    assert verify(right, wrong).status == "failed"


def test_a_threshold_that_only_one_model_has_and_no_input_crosses_is_no_pass():
    plain = model("(float[B,40] x) => (float[B,40] y)", "y = Tanh(x)")
    assert statuses(filtered(), plain) == ("unchecked", "unchecked")
    assert "Greater node" in verify(filtered(), plain).message


@pytest.mark.parametrize(
    ("score", "test"),
    [
        ("s = Add(p, low)", "Less(zero, s)"),
        ("q = Add(p, low) s = Mul(q, seven)", "Greater(s, zero)"),
        ("q = Add(p, low) s = Neg(q)", "Less(s, zero)"),
        ("s = Identity(p) t = Neg(low)", "Greater(s, t)"),
    ],
)
def test_other_spellings_of_a_threshold_pass(score, test):
    parity = verify(filtered("s = Add(p, low)", "Greater(s, zero)"), filtered(score, test))
    assert parity.status == "passed", parity.message


def test_our_own_result_passes_behind_a_threshold():
    assert onnxfuse.optimize(filtered(end="MatMul(g, u)")).report.parity.status == "passed"


@pytest.mark.parametrize("width", [6, 9])
def test_a_threshold_may_move_past_a_transpose(width):
    signature = f"(float[B,6,{width}] x) => (float[B,6,{width}] y)"
    turn = "Transpose <perm = [0, 2, 1]>"
    start, end = "h = Tanh(x) s = Add(h, low)", "y = Where(k, zero, h)"
    turned = model(signature, f"{start} t = {turn} (s) g = Greater(t, half) k = {turn} (g) {end}")
    parity = verify(turned, model(signature, f"{start} k = Greater(s, half) {end}"))
    assert parity.status == "passed", parity.message
    assert (
        verify(turned, model(signature, f"{start} k = Greater(s, most) {end}")).status != "passed"
    )
    report = onnxfuse.optimize(turned).report
    assert (report.parity.status, report.left_out) == ("passed", [])


def suppression(boxes="N", cap=300, overlap=0.5, least=0.25, centred=0):
    operands = "cap, overlap" + ("" if least is None else ", least")
    return model(
        f"(float[1,{boxes},4] b, float[1,1,{boxes}] x) => (int64[K,3] y)",
        f"s = Sigmoid(x) y = NonMaxSuppression <center_point_box = {centred}> (b, s, {operands})",
        cap=[cap],
        overlap=[overlap],
        least=[least or 0.0],
    )


@pytest.mark.parametrize(
    "change",
    [{"cap": 299}, {"overlap": 0.501}, {"least": 0.2501}, {"least": None}, {"centred": 1}],
    ids=str,
)
def test_each_setting_of_a_suppression_is_compared(change):
    boxes, scores = (
        np.float32([[[0, 0, 1, 1], [5, 5, 6, 6], [20, 20, 21, 21]]]),
        np.float32([[[1, 2, 3]]]),
    )
    inputs = [{"b": boxes[:, :n], "x": scores[..., :n]} for n in (2, 3)]
    assert verify(suppression(), suppression(**change), inputs=inputs).status == "failed"


def test_a_cap_counts_only_if_there_can_be_that_many_boxes():
    assert verify(suppression(20), suppression(20, cap=100)).status == "passed"
    parity = verify(suppression(), suppression(cap=200))
    assert parity.status == "failed"
    assert "cap of NonMaxSuppression" in parity.message
    assert verify(suppression(cap=2**62), suppression(cap=2**31)).status == "passed"
