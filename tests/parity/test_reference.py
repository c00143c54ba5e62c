import math

import numpy as np
import pytest

from onnxfuse.errors import UnverifiableError
from onnxfuse.metrics.budget import Budget
from onnxfuse.options import InterfaceOptions, RunOptions
from onnxfuse.parity.baseline import Baseline, Padding
from onnxfuse.parity.budgeting import WithinBudget
from onnxfuse.parity.entry import verify
from onnxfuse.parity.reference import Reference
from tests.support import networks
from tests.support.networks import change_weight, parse, rewrite, save

RNG = np.random.default_rng(0)


def two_outputs(signature="(float[N,4] x) => (float[N,4] y, float[N,4] z)", y="Tanh(x)"):
    return parse(f"{signature} {{ y = {y} z = Abs(x) }}", nudge=1.001)


@pytest.mark.parametrize(
    ("signature", "difference"),
    [
        ("(float[1,4] x) => (float[N,4] y, float[N,4] z)", "x was float32[N, 4], and is float32[1"),
        ("(double[N,4] x) => (double[N,4] y, double[N,4] z)", "and is float64[N, 4]"),
        ("(float[N,4] x) => (float[N,4] y)", "the candidate lacks output z"),
        ("(float[N,4] x) => (float[N,4] z, float[N,4] y)", "the outputs are in another order"),
        ("(float[N,4] x, int64 k) => (float[N,4] y, float[N,4] z)", "the candidate adds input k"),
        ("(float[N,4] x) => (float[1,4] y, float[N,4] z)", "is declared as float32[1, 4]"),
    ],
)
def test_interface_differences_come_first(signature, difference, reference_of, tmp_path):
    parity = reference_of(two_outputs).check(save(two_outputs(signature), tmp_path))
    assert parity.status == "failed"
    assert difference in parity.interface[0]
    assert parity.interface[0] in parity.message


def test_kept_outputs_and_fixed_dimensions(tmp_path):
    candidate = save(two_outputs("(float[3,4] x) => (float[3,4] z)"), tmp_path, "candidate")
    path = save(two_outputs(), tmp_path)
    edits = InterfaceOptions(outputs=["z"], fix_dims={"N": 3})
    with Reference(path, RunOptions(), edits=edits) as reference:
        parity = reference.check(candidate)
    assert (parity.status, [output.name for output in parity.outputs]) == ("passed", ["z"])


@pytest.mark.parametrize(("frozen", "status"), [(True, "passed"), (False, "failed")])
def test_freezing_initializers_must_be_asked_for(frozen, status, tmp_path):
    original = parse("(float[N] x, float g = {2.0}) => (float[N] y) { y = Mul(x, g) }")
    candidate = save(parse("(float[N] x) => (float[N] y) { y = Add(x, x) }"), tmp_path, "new")
    edits = InterfaceOptions(freeze_initializers=frozen)
    with Reference(save(original, tmp_path), RunOptions(), edits=edits) as reference:
        assert reference.check(candidate).status == status


def test_tolerances_for_each_output():
    nudged = two_outputs(y="Mul(x, nudge)")
    original = two_outputs(y="Identity(x)")
    parity = verify(original, nudged)
    assert [output.passed for output in parity.outputs] == [False, True]
    assert parity.outputs[0].rel_l2_error == pytest.approx(1e-3, rel=0.01)
    assert verify(original, nudged, rtol={"y": 2e-3, "*": 0}, atol=0).status == "passed"
    assert verify(original, nudged, rtol={"z": 2e-3}).status == "failed"
    assert verify(original, nudged, atol=parity.outputs[0].smallest_atol * 1.01).status == "passed"


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_the_default_tolerance_follows_the_scale(scale, tmp_path):
    def scaled(factor):
        return parse("(float[N,9] x) => (float[N,9] y) { y = Mul(x, c) }", c=scale * factor)

    with Reference(save(scaled(1), tmp_path), RunOptions()) as reference:
        assert reference.check(save(scaled(1 + 1e-6), tmp_path, "near")).status == "passed"
        assert reference.check(save(scaled(1 + 1e-3), tmp_path, "far")).status == "failed"


def test_masked_scores_do_not_loosen_the_tolerance():
    text = "(float[N,4] x) => (float[N,4] y) { y = Add(x, b) }"
    original = parse(text, b=[0.0, 0, -1e9, -1e9])
    assert verify(original, parse(text, b=[0.01, 0, -1e9, -1e9])).status == "failed"


def test_a_model_that_computes_in_float16_gets_its_tolerance():
    text = "(float[N,8] x) => (float[N,8] y) { h = Cast<to=10>(x) w = Cast<to=1>(h) y = Mul(w, c) }"
    assert verify(parse(text, c=1.0), parse(text, c=1.001)).status == "passed"
    assert verify(parse(text, c=1.0), parse(text, c=1.02)).status == "failed"


def worst_error(reference, path, cases=None):
    parity = reference.check(path, budget=Budget({"max_error": 1}), cases=cases, locate=False)
    return max(output.rel_l2_error for output in parity.outputs)


def test_error_budget(reference_of, tmp_path):
    reference = reference_of(networks.encoder)
    narrow = change_weight(networks.encoder(), "l0_up_w", lambda w: w.astype(np.float16))
    path = save(narrow, tmp_path)
    error = worst_error(reference, path)
    assert 1e-5 < error < 1e-2
    assert reference.check(path, budget=Budget({"max_error": error * 1.01})).status == "passed"
    assert (
        "relative L2"
        in reference.check(path, budget=Budget({"max_error": error * 0.99}), locate=False).message
    )
    held_out = reference.original.held_out
    assert 0 < worst_error(reference, path, held_out) != error
    assert (
        reference.check(path, budget=Budget({"max_error": 0.01}), cases=held_out)
        .cases[0]
        .startswith("held-out")
    )
    broken = change_weight(networks.encoder(), "epsilon", lambda _: -1e9)
    assert worst_error(reference, save(broken, tmp_path)) == math.inf


def test_padding_is_zero_and_real_positions_are_compared(tmp_path):
    def zeroing():
        text = """whole = Add(l1_scaled, l1_b) k = Cast<to=1>(b) column = Unsqueeze(k, third)
            l1 = Mul(whole, column)"""
        return rewrite(networks.encoder(), "l1", text, third=[2])

    path = save(networks.encoder(), tmp_path)
    wrong = change_weight(zeroing(), "l1_b", lambda b: b * 1.1)
    with Reference(
        path, RunOptions(), padding=Padding("b", 0, 1, False, ["a"], ["l1"])
    ) as reference:
        assert reference.check(save(zeroing(), tmp_path, "right")).status == "passed"
        assert reference.check(save(wrong, tmp_path, "wrong")).status == "failed"
        assert "is not zero at padded positions" in reference.check(path).message


NOISY = """(float[N,4] x) => (float[N,4] y) { %s
    a = RandomNormalLike(x) b = RandomNormalLike(x) d = Sub(a, b) y = Add(d, x) }"""


def test_random_ops_draw_alike(tmp_path):
    moved = parse(NOISY % "u = Neg(x) v = Neg(u)")
    renamed = parse((NOISY % "").replace("a =", "first =").replace("(a,", "(first,"))
    merged = parse((NOISY % "").replace("b = RandomNormalLike(x)", "b = Identity(a)"))
    with Reference(save(parse(NOISY % ""), tmp_path), RunOptions()) as reference:
        assert reference.check(save(moved, tmp_path, "moved")).status == "passed"
        assert reference.check(save(renamed, tmp_path, "renamed")).status == "passed"
        later = reference.cases[2:]
        assert reference.check(tmp_path / "moved.onnx", cases=later).status == "passed"
        assert reference.check(save(merged, tmp_path, "merged")).divergence.node == "b"


def quantized(first_gain=1.0):
    """Each layer rounds its input to 8 bits, which turns a tiny change into whole steps."""
    rng, weights, lines = np.random.default_rng(0), {"gain": first_gain}, ["h0 = Add(x, gain)"]
    for n in range(6):
        weights[f"w{n}"] = rng.standard_normal((128, 128)) / 8
        lines.append(f"""
            q{n}, s{n}, z{n} = DynamicQuantizeLinear(h{n}) d{n} = DequantizeLinear(q{n}, s{n}, z{n})
            m{n} = MatMul(d{n}, w{n}) h{n + 1} = Tanh(m{n})""")
    return parse(f"(float[N,T,128] x) => (float[N,T,128] h6) {{ {' '.join(lines)} }}", **weights)


def test_amplified_rounding_is_measured_and_allowed_for(reference_of, tmp_path):
    reference = reference_of(quantized)
    rounded = save(change_weight(quantized(), "w0", lambda w: w * (1 + 1e-5)), tmp_path)
    parity = reference.check(rounded)
    assert parity.status == "passed"
    assert parity.outputs[0].max_abs_error > 1e-3
    assert "amplifies rounding" in parity.notes[0]
    assert verify(quantized(), rounded, atol=1e-4).status == "failed"
    assert reference.check(save(quantized(1.2), tmp_path)).status == "failed"


def test_a_fault_in_the_runtimes_optimiser_does_not_excuse_the_candidate():
    # Without keepdims the mean is subtracted along the other axis, which onnxruntime's own
    # fusion may overlook.
    text = """(float[4,4] x) => (float[4,4] y) {
        m = ReduceMean<axes=[-1], keepdims=%d>(x) c = Sub(x, m) p = Pow(c, two)
        v = ReduceMean<axes=[-1], keepdims=%d>(p) e = Add(v, eps) s = Sqrt(e) n = Div(c, s)
        t = Mul(n, g) y = Add(t, b) }"""
    weights = {"two": 2.0, "eps": 1e-5, "g": RNG.random(4), "b": RNG.random(4)}
    original = parse(text % (0, 0), **weights)
    assert verify(original, original).status == "passed"
    assert verify(original, parse(text % (1, 1), **weights)).status == "failed"


OPAQUE = "(float[N] x) => (float[N] y) { y = acme.Mystery(x) }"
ENDLESS = """(float[1] x) => (float[1] y) {
    y = Loop(, yes, x) <body = b (int64 i, bool go, float[1] s) => (bool on, float[1] t) {
        on = Identity(go) t = Neg(s) }> }"""
PLAIN = "(float[N] x) => (float[N] y) { y = Neg(x) }"


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (parse(OPAQUE, imports=', "acme" : 1'), ["acme:Mystery", "--custom-op-library"]),
        (parse(PLAIN, opset=999), ["opset 999", "runs up to", "upgrade onnxruntime"]),
        (parse(PLAIN, ir_version=99), ["IR version 99", "onnxruntime 1.", "reads up to"]),
        (parse(ENDLESS, yes=True), ["did not finish within 2 s", "--timeout"]),
        (
            parse("(float[N,2] x) => (float[977] y) { y = Reshape(x, s) }", s=[977]),
            ["ran on none of the inputs", "Reshape", "--inputs", "--dim"],
        ),
    ],
)
def test_unchecked_says_why_and_what_helps(model, words):
    parity = verify(model, model, timeout=2 if "--timeout" in words else 300)
    assert parity.status == "unchecked"
    assert all(word in parity.message for word in [*words, "--no-verify"]), parity.message
    assert "\n" not in parity.message
    assert "onnxruntime_src" not in parity.message


def test_errors_need_an_original_that_runs(tmp_path):
    path = save(parse(OPAQUE, imports=', "acme" : 1'), tmp_path)
    with Reference(path, RunOptions()) as reference, pytest.raises(UnverifiableError):
        reference.measure(path, WithinBudget(Budget({"max_error": 1})))


def test_a_candidate_that_cannot_run_is_a_mismatch(tmp_path):
    (tmp_path / "garbage.onnx").write_bytes(b"\xff" * 9)
    opaque = save(parse(OPAQUE, imports=', "acme" : 1'), tmp_path, "opaque")
    with Reference(save(parse(PLAIN), tmp_path), RunOptions()) as reference:
        assert reference.check(opaque).message.startswith("the candidate does not load")
        assert reference.check(tmp_path / "garbage.onnx").status == "failed"
        assert reference.check(save(parse(PLAIN, 999), tmp_path, "new")).status == "unchecked"


def test_custom_op_library():
    extensions = pytest.importorskip("onnxruntime_extensions")
    text = "(float[N,4] x) => (float[N,4] y) { low, high = ai.onnx.contrib.NegPos(x) y = %s }"
    original, same, other = (
        parse(text % body, imports=', "ai.onnx.contrib" : 1')
        for body in ("Add(low, high)", "Identity(x)", "Sub(low, high)")
    )
    libraries = [extensions.get_library_path()]
    assert verify(original, same).status == "unchecked"
    assert verify(original, same, custom_op_libraries=libraries).status == "passed"
    assert verify(original, other, custom_op_libraries=libraries).divergence.node == "y"


@pytest.mark.parametrize(
    "candidate", ["y = Identity(p)", "y = Mul(p, gain)"], ids=["noise", "wrong"]
)
def test_the_work_grows_no_faster_than_the_inputs(candidate, monkeypatch):
    calls = []
    for method in ("value", "_own_scale"):
        real = getattr(Baseline, method)
        monkeypatch.setattr(Baseline, method, lambda *a, real=real: calls.append(1) or real(*a))
    weights = {"w": RNG.normal(size=(8, 8)), "far": 4096.0, "gain": 1.1}
    models = [
        parse(f"(float[N,8] x) => (float[N,8] y) {{ p = MatMul(x, w) {rest} }}", **weights)
        for rest in ("s = Add(p, far) y = Sub(s, far)", candidate)
    ]

    def work(count):
        calls.clear()
        verify(
            *models, inputs=[{"x": RNG.standard_normal((2, 8), np.float32)} for _ in range(count)]
        )
        return len(calls)

    assert 0 < work(100) < 5 * work(25)
