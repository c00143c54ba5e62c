"""Inputs come near the offsets and thresholds of a model, and reach its guards against NaN."""

import numpy as np
import pytest

import onnxfuse
from onnxfuse import verify
from tests.support.networks import parse

RNG = np.random.default_rng(0)
W = RNG.normal(size=(3, 2))
ROWS = "(float[B,3] x) => (float[B,2] y)"
ML = ', "ai.onnx.ml" : 3'
OFFSETS, SPREADS = np.array([52_000.0, 0.002, 870.0]), np.array([40.0, 1e-5, 0.5])
# The second term moves the output for any input, so that nothing calls for a search.
HEAD = "t = Tanh(z) p = MatMul(t, w) a = MatMul(x, w) n = Tanh(a) y = Add(p, n)"


def listed(numbers):
    return f"[{', '.join(f'{float(n):.9f}' for n in numbers)}]"


def scaler(offsets, spreads, source="x"):
    return (
        f"ai.onnx.ml.Scaler <offset = {listed(offsets)}, scale = {listed(1 / spreads)}> ({source})"
    )


SCALINGS = {
    "Scaler": lambda o, s: f"z = {scaler(o, s)}",
    "picked columns": lambda o, s: (
        f"e = ai.onnx.ml.ArrayFeatureExtractor(x, order) z = {scaler(o[::-1], s[::-1], 'e')}"
    ),
    "Sub and Div": lambda *_: "c = Sub(x, o) z = Div(c, s)",
    "Mul and Add": lambda *_: "c = Mul(x, gain) z = Add(c, bias)",
    "BatchNormalization": lambda *_: (
        "z = BatchNormalization <epsilon = 0.0> (x, ones, zeros, o, variance)"
    ),
}


def scaled(kind, o=OFFSETS, s=SPREADS):
    weights = {"o": o, "s": s, "gain": 1 / s, "bias": -o / s, "variance": s * s, "order": [2, 1, 0]}
    text = f"{ROWS} {{ {SCALINGS[kind](o, s)} {HEAD} }}"
    return parse(text, imports=ML, w=W, ones=np.ones(3), zeros=np.zeros(3), **weights)


@pytest.mark.parametrize("kind", SCALINGS)
def test_a_wrong_offset_or_scale_is_caught(kind):
    assert verify(scaled(kind), scaled(kind, o=OFFSETS + np.array([0, 0, 0.1]))).status == "failed"
    assert verify(scaled(kind), scaled(kind, s=SPREADS * [1, 1.1, 1])).status == "failed"
    report = onnxfuse.optimize(scaled(kind)).report
    assert (report.parity.status, report.left_out) == ("passed", [])


def test_a_scaler_on_inputs_that_are_joined():
    def joined(offsets):
        signature = "(float[B,1] first, int64[B,2] rest) => (float[B,2] y)"
        body = "f = Cast <to = 1> (rest) x = Concat <axis = 1> (first, f)"
        text = f"{signature} {{ {body} z = {scaler(offsets, np.full(3, 9.0))} {HEAD} }}"
        return parse(text, imports=ML, w=W)

    assert verify(joined([700, 5000, 900]), joined([700, 5001, 900])).status == "failed"


def tree(level, before="Identity(x)", mode="BRANCH_LEQ"):
    """The last split is reached only within narrow bands of the other two columns."""
    splits = [(0, 900.0), (0, 899.0), (1, -40.0), (1, -40.5), (2, level)]
    modes = ["BRANCH_LEQ", "BRANCH_GT", "BRANCH_LEQ", "BRANCH_GT", mode] + ["LEAF"] * 6
    return f"""e = {before} y = ai.onnx.ml.TreeEnsembleRegressor <
        n_targets = 2, nodes_treeids = {[0] * 11}, nodes_nodeids = {list(range(11))},
        nodes_featureids = {[column for column, _ in splits] + [0] * 6},
        nodes_values = {[value for _, value in splits] + [0.0] * 6},
        nodes_modes = {str(modes).replace("'", '"')},
        nodes_truenodeids = {[1, 2, 3, 4, 10] + [0] * 6},
        nodes_falsenodeids = {[5, 6, 7, 8, 9] + [0] * 6},
        target_treeids = {[0] * 6}, target_nodeids = {list(range(5, 11))}, target_ids = {[0] * 6},
        target_weights = {[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]}> (e)"""


IMPUTER = "z = ai.onnx.ml.Imputer <imputed_value_floats = [%s], replaced_value_float = %s> (x) "
PRODUCT = "y = MatMul(z, w)"
SCALED = scaler(OFFSETS, np.full(3, 0.5))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (IMPUTER % (0.5, "nan") + PRODUCT, IMPUTER % (0.6, "nan") + PRODUCT),
        (IMPUTER % (0.5, -999.0) + PRODUCT, IMPUTER % (0.6, -999.0) + PRODUCT),
        (IMPUTER % (0.5, "nan") + PRODUCT, "y = MatMul(x, w)"),
        tuple(f"z = ai.onnx.ml.Binarizer <threshold = {n}> (x) {HEAD}" for n in (640.0, 640.5)),
        (tree(7.25), tree(7.26)),
        (tree(7.25), tree(7.25, mode="BRANCH_LT")),
        (tree(7.25, SCALED), tree(7.5, SCALED)),
    ],
    ids=[
        "fill for NaN",
        "fill for -999",
        "no imputer",
        "Binarizer",
        "split",
        "mode",
        "scaled split",
    ],
)
def test_inputs_hit_the_numbers_that_classical_models_treat_apart(right, wrong):
    right, wrong = (parse(f"{ROWS} {{ {body} }}", imports=ML, w=W) for body in (right, wrong))
    assert verify(right, wrong).status == "failed"
    assert verify(right, right).status == "passed"


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("k = IsNaN(x) c = Where(k, zero, x) y = MatMul(c, w)", "y = MatMul(x, w)"),
        ("k = Equal(x, x) c = Where(k, x, zero) y = MatMul(c, w)", "y = MatMul(x, w)"),
        ("k = IsInf(x) c = Where(k, zero, x) y = MatMul(c, w)", "y = MatMul(x, w)"),
        ("p = MatMul(x, w) k = IsNaN(p) y = Where(k, zero, p)", "y = MatMul(x, w)"),
        tuple(f"p = MatMul(x, w) k = IsNaN(p) y = Where(k, {n}, p)" for n in ("zero", "unit")),
    ],
    ids=["IsNaN", "Equal", "IsInf", "at the end", "another fill"],
)
def test_a_dropped_or_changed_guard_is_caught(right, wrong):
    right, wrong = (parse(f"{ROWS} {{ {b} }}", w=W, zero=0.0, unit=1.0) for b in (right, wrong))
    assert verify(right, wrong).status == verify(wrong, right).status == "failed"
    assert onnxfuse.optimize(right).report.parity.status == "passed"


def test_a_dropped_guard_of_a_row_that_is_masked_in_full():
    def attention(guard):
        return parse(
            f"""(float[B,T,4] x, bool[B,T] mask) => (float[B,T,4] y) {{
                k = Transpose <perm = [0, 2, 1]> (x) s = MatMul(x, k) m = Unsqueeze(mask, middle)
                hidden = Where(m, s, lowest) p = Softmax(hidden) {guard} y = MatMul(safe, x)
            }}""",
            middle=[1],
            lowest=-np.inf,
            zero=0.0,
        )

    guarded = attention("bad = IsNaN(p) safe = Where(bad, zero, p)")
    assert "masked in full" in verify(guarded, attention("safe = Identity(p)")).message


@pytest.mark.parametrize(
    ("outputs", "rest"),
    [
        ("float[B,3] y", "y = Identity(n)"),
        ("float[B,3] y, float[B,3] z", "y = Identity(n) z = Tanh(x)"),
        ("int64[B,1] y", "y = ArgMax <axis = 1> (n)"),
    ],
    ids=["alone", "beside a sound output", "behind a choice"],
)
def test_nothing_but_nan_is_no_pass_for_either_command(outputs, rest):
    body = "far = Mul(x, endless) n = Sub(far, far)"
    broken = parse(f"(float[B,3] x) => ({outputs}) {{ {body} {rest} }}", endless=np.inf)
    inputs = [{"x": RNG.standard_normal((4, 3), np.float32)} for _ in range(2)]
    parity = verify(broken, broken, inputs=inputs)
    assert parity.status == "unchecked"
    assert "NaN" in " ".join([parity.message, *parity.notes])
    with pytest.raises(onnxfuse.UnverifiableError) as refusal:
        onnxfuse.optimize(broken, inputs=inputs)
    assert refusal.value.report.parity.status == "unchecked"


@pytest.mark.parametrize("op", ["IsNaN", "IsInf"])
def test_a_model_that_only_looks_for_nan_is_fed_some(op):
    model = parse(f"(float[B,3] x) => (bool[B,3] y) {{ n = Neg(x) m = Neg(n) y = {op}(m) }}")
    assert onnxfuse.optimize(model).report.parity.status == "passed"


def test_some_nan_is_named():
    logarithm = parse("(float[B,3] x) => (float[B,3] y) { y = Log(x) }")
    parity = verify(logarithm, logarithm, inputs={"x": [[1.0, 2, -1], [3, -2, -3]]})
    assert parity.status == "passed"
    assert any("NaN in 50% of y" in note for note in parity.notes)
