"""A pass must rest on inputs that reach the models, and on outputs that say something."""

import json
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import onnxfuse
from onnxfuse import verify
from tests.support.networks import parse, save

PAIRS = Path(__file__).with_name("pairs")
NAMES = sorted(path.name.split(".")[0] for path in PAIRS.glob("*.wrong.onnxtxt"))
RNG = np.random.default_rng(0)


def read(name):
    return onnx.parser.parse_model((PAIRS / f"{name}.onnxtxt").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", NAMES)
def test_a_wrong_twin_fails_from_either_side(name):
    right, wrong = read(name), read(f"{name}.wrong")
    assert verify(right, wrong).status == "failed"
    assert verify(wrong, right).status != "passed"


@pytest.mark.parametrize("name", NAMES)
def test_a_model_passes_against_itself_and_uses_none_of_its_tolerance(name):
    parity = verify(read(name), read(name))
    assert parity.status == "passed", parity.message
    assert max(output.tolerance_used for output in parity.outputs) == 0


FLOATS, WHOLE = "(float[B,8] x) => (float[B,8] y)", "(int64[B,8] x) => (int64[B,8] y)"
LONG = "(float[B,T] x) => (float[B,U] y)"


@pytest.mark.parametrize(
    ("signature", "body", "right", "wrong"),
    [
        (FLOATS, "y = Min(x, c)", 300.0, 301.0),
        (FLOATS, "y = Max(x, c)", -2e4, -3e4),
        (FLOATS, "a = Abs(x) s = Add(a, c) y = Div(x, s)", 1e-9, 1e-6),
        (FLOATS, "g = Greater(x, c) n = Neg(x) y = Where(g, n, x)", 50.0, 60.0),
        (WHOLE, "y = Max(x, c)", -5, -1000),
        (WHOLE, "y = Min(x, c)", 30_000, 40_000),
        (LONG, "y = Slice(x, zero, c, one)", [512], [513]),
        (LONG, "y = Slice(x, zero, c, one)", [2048], [10**9]),
    ],
)
def test_inputs_reach_past_a_constant(signature, body, right, wrong):
    models = [parse(f"{signature} {{ {body} }}", c=c, zero=[0], one=[1]) for c in (right, wrong)]
    assert verify(*models).status == verify(*reversed(models)).status == "failed"


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("y = Round(x)", "a = Add(x, half) y = Floor(a)"),
        ("y = Sign(x)", "a = Abs(x) y = Div(x, a)"),
        ("y = Softplus(x)", "e = Exp(x) s = Add(e, unit) y = Log(s)"),
    ],
)
def test_inputs_reach_zero_halves_and_overflow(right, wrong):
    models = (parse(f"{FLOATS} {{ {body} }}", half=0.5, unit=1.0) for body in (right, wrong))
    assert verify(*models).status == "failed"


@pytest.mark.parametrize(
    ("rows", "body"),
    [
        (300_000, "y = Gather(table, x)"),
        (
            2000,
            """s = Shape <start = 1> (x) p = Slice(table, zero, s, zero) u = Unsqueeze(x, two)
            f = Cast <to = 1> (u) g = Gather(large, zero) h = Mul(f, g) y = Add(h, p)""",
        ),
    ],
    ids=["tokens", "positions"],
)
def test_the_one_row_in_which_two_tables_differ_is_read(rows, body):
    table = RNG.normal(size=(rows, 8))
    damaged = np.where(np.arange(rows)[:, None] == 1234, 0, table)
    text = f"(int64[B,T] x) => (float[B,T,8] y) {{ {body} }}"
    others = {"zero": [0], "two": [2], "large": np.ones((300_001, 8))}
    assert (
        verify(*(parse(text, table=each, **others) for each in (table, damaged))).status == "failed"
    )


def windowed(size):
    return parse(
        """(float[B,T,8] x) => (float[B,T,8] y) {
            k = Transpose <perm = [0, 2, 1]> (x)
            products = MatMul(x, k)
            scores = Mul(products, small)
            shape = Shape(x)
            length = Gather(shape, one)
            places = Range(zero, length, one)
            rows = Unsqueeze(places, last)
            distance = Sub(rows, places)
            near = Less(distance, size)
            masked = Where(near, scores, hidden)
            weights = Softmax(masked)
            y = MatMul(weights, x)
        }""",
        zero=0,
        one=1,
        last=[1],
        small=0.1,
        hidden=-1e9,
        size=size,
    )


@pytest.mark.parametrize(("right", "wrong"), [(64, 128), (1024, 1023)])
def test_a_wrong_attention_window_is_caught(right, wrong):
    assert verify(windowed(right), windowed(wrong)).status == "failed"
    assert verify(windowed(right), windowed(right)).coverage.longest_length > right


BRANCH = """m = ReduceMax <keepdims = 0> (v) far = Greater(m, c)
    w = If(far) <then_branch = t () => (float[B,8] r) { r = %s(v) },
                 else_branch = e () => (float[B,8] s) { s = Tanh(v) }>"""


def in_a_loop(op):
    return parse(
        f"""{FLOATS} {{ y = Loop(once, "", x) <body = b (int64 i, bool go, float[B,8] v)
            => (bool on, float[B,8] w) {{ on = Identity(go) {BRANCH % op} }}> }}""",
        once=1,
        c=40.0,
    )


def in_a_function(op):
    return parse(
        f"""{FLOATS} {{ y = local.Choose(x, limit) }}
        <domain: "local", opset_import: ["" : 17]> Choose (v, c) => (w) {{ {BRANCH % op} }}""",
        imports=', "local" : 1',
        limit=40.0,
    )


@pytest.mark.parametrize("build", [in_a_loop, in_a_function])
def test_inner_branches_are_taken_and_counted(build):
    assert verify(build("Sin"), build("Cos")).status == "failed"
    coverage = verify(build("Sin"), build("Sin")).coverage
    assert (coverage.branches_taken, coverage.branches) == (2, 2)


@pytest.mark.parametrize(
    ("body", "lack"),
    [
        ("y = Sub(x, x)", "the same for every input"),
        ("z = Sub(x, x) y = Div(z, z)", "all NaN"),
        ("y = Slice(x, zero, zero)", "empty"),
    ],
)
def test_an_output_without_information_is_no_pass(body, lack):
    model = parse(f"(float[B,8] x) => (float[C,8] y) {{ {body} }}", zero=[0])
    parity = verify(model, model)
    assert parity.status == "unchecked"
    assert lack in parity.message
    assert "--inputs" in parity.message


def test_the_users_own_input_is_no_evidence_if_it_shows_nothing():
    model = parse(f"{FLOATS} {{ y = Relu(x) }}")
    assert verify(model, model, inputs={"x": -np.ones((2, 8), np.float32)}).status == "unchecked"


def test_a_configuration_gives_the_sizes_that_the_graph_leaves_open(tmp_path):
    model = parse(
        """(float[B,2,P,kv_cache_dim] past, float[B,2,T,W] x) => (float[B,2,U,W] y)
        { y = Concat <axis = 2> (past, x) }"""
    )
    path = save(model, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"head_dim": 24}))
    parity = verify(path, path, dims={"W": 24})
    assert parity.status == "passed"
    assert "kv_cache_dim=24" in parity.cases[0]


def test_a_result_nearer_to_float64_than_the_original_has_not_failed():
    signature = "(float[B,64] x) => (float[B,64] y)"
    rough = parse(f"{signature} {{ s = Add(x, far) y = Sub(s, far) }}", far=4096.0)
    parity = verify(rough, parse(f"{signature} {{ y = Identity(x) }}"))
    assert parity.status == "passed", parity.message
    assert any("float64" in note for note in parity.notes)
    assert verify(rough, parse(f"{signature} {{ y = Mul(x, c) }}", c=1.01)).status == "failed"


BOXES, SCORES = RNG.normal(size=(8, 4)), RNG.normal(size=(8, 80)) / 8


def quantized_head(gain):
    """Boxes in pixels beside scores, as a YOLO returns them."""
    return parse(
        """(float[B,50,8] x) => (float[B,50,84] y) {
            q, step, middle = DynamicQuantizeLinear(x)
            h = DequantizeLinear(q, step, middle)
            b = MatMul(h, wb)
            unit = Sigmoid(b)
            boxes = Mul(unit, pixels)
            s = MatMul(h, ws)
            low = Add(s, prior)
            p = Sigmoid(low)
            scores = Mul(p, gain)
            y = Concat <axis = 2> (boxes, scores)
        }""",
        wb=BOXES,
        ws=SCORES,
        pixels=640.0,
        prior=-4.0,
        gain=gain,
    )


@pytest.mark.parametrize("options", [{}, {"max_error": 0.05}])
def test_zeroed_scores_cannot_hide_beside_boxes(options):
    parity = verify(quantized_head(1.0), quantized_head(0.0), **options)
    assert parity.status == "failed"
    assert "indices 4 to 83 of axis 2" in parity.message


def detector(shift=0.0, prior=-12.0, tail="y = Identity(rows)"):
    """With the default prior it finds nothing in noise."""
    return parse(
        f"""(float[1,40,8] x) => (float[K,5] y) {{
            b = MatMul(x, wb)
            unit = Sigmoid(b)
            scaled = Mul(unit, pixels)
            boxes = Add(scaled, shift)
            bounded = Tanh(x)
            s = MatMul(bounded, ws)
            low = Add(s, prior)
            p = Sigmoid(low)
            scores = Transpose <perm = [0, 2, 1]> (p)
            kept = NonMaxSuppression(boxes, scores, most, overlap, half)
            which = Gather <axis = 1> (kept, two)
            table = Concat <axis = 2> (boxes, p)
            flat = Squeeze(table, zero)
            rows = Gather(flat, which)
            {tail}
        }}""",
        wb=BOXES,
        ws=SCORES[:, :1] * 8,
        pixels=640.0,
        shift=shift,
        prior=prior,
        most=[100],
        overlap=[0.9],
        half=[0.5],
        two=2,
        zero=[0],
        back=[-1],
        start=[-(10**9)],
    )


def test_a_detector_that_finds_nothing_is_compared_before_its_choices():
    assert verify(detector(), detector(shift=5.0)).status == "failed"
    assert verify(detector(), detector(prior=-13.0)).status == "failed"
    _, report = onnxfuse.optimize(detector())
    assert report.parity.status == "passed"
    assert any("before the last thresholds" in note for note in report.parity.notes)


def test_boxes_that_are_scaled_after_a_threshold_are_caught():
    def filtered(factor):
        return parse(
            """(float[4000,8] x) => (float[K,4] y) {
                b = MatMul(x, wb)
                bounded = Tanh(x)
                s = MatMul(bounded, ws)
                found = Greater(s, never)
                rows = Compress <axis = 0> (b, found)
                y = Mul(rows, factor)
            }""",
            wb=BOXES,
            ws=SCORES[:, 0],
            never=50.0,
            factor=factor,
        )

    assert verify(filtered(640.0), filtered(641.0)).status == "failed"


def test_detections_may_come_in_any_order():
    reverse = "y = Slice(rows, back, start, zero, back)"
    parity = verify(detector(prior=0.0), detector(prior=0.0, tail=reverse))
    assert parity.status == "passed", parity.message
    assert parity.outputs[0].matched == 1
    assert verify(detector(prior=0.0), detector(5.0, 0.0, reverse)).status == "failed"


def test_a_budget_counts_the_detections_that_are_matched():
    parity = verify(detector(prior=0.0), detector(prior=-0.2), min_top1=0.99)
    assert parity.status == "failed"
    assert 0 < parity.outputs[0].matched < 0.99
    assert verify(detector(prior=0.0), detector(0.1, 0.0), min_top1=0.99).status == "passed"


@pytest.mark.parametrize(
    ("factor", "kinds", "status"),
    [(0.99, {}, "passed"), (0.7, {}, "failed"), (0.7, {"y": "thresholds:0.3"}, "passed")],
)
def test_confidences_count_unless_the_threshold_is_known(factor, kinds, status):
    weaker = detector(prior=0.0, tail="y = Mul(rows, factors)")
    weaker.graph.initializer.append(
        onnx.numpy_helper.from_array(np.float32([1, 1, 1, 1, factor]), "factors")
    )
    assert verify(detector(prior=0.0), weaker, min_top1=0.95, output_kinds=kinds).status == status


def test_a_choice_between_scores_that_are_equal_up_to_rounding_is_a_tie():
    def chooser(second):
        return parse(
            f"""(float[B,500,1] x) => (int64[B,500,1] y) {{
                a = Mul(x, third)
                {second}
                both = Concat <axis = 2> (a, b)
                y = ArgMax <axis = 2> (both)
            }}""",
            third=1 / 3,
            three=3.0,
            near=0.3334,
            five=5.0,
            fifteen=15.0,
        )

    divided = chooser("b = Div(x, three)")
    parity = verify(divided, chooser("m = Mul(x, five) b = Div(m, fifteen)"))
    assert parity.status == "passed", parity.message
    assert verify(divided, chooser("b = Mul(x, near)")).status == "failed"
