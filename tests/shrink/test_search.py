import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxfuse
from onnxfuse.errors import ParityError
from onnxfuse.options import Options
from onnxfuse.parity.reference import Reference
from onnxfuse.shrink import Narrower
from tests.shrink.models import (
    branching,
    error,
    normal,
    one_sensitive_weight,
    parse,
    run,
    target_for,
    to_ir,
    to_proto,
    two_layers,
)


@contextmanager
def searched(proto, folder, **keywords):
    options = Options(**keywords)
    onnx.save(proto, folder / "original.onnx")
    with Reference(folder / "original.onnx", options) as reference:
        narrowed = Narrower(to_ir(proto), options, reference, target_for(to_ir(proto))).narrowed()
        onnx.save(to_proto(narrowed.model), folder / "final.onnx")
        yield narrowed, narrowed.check(folder / "final.onnx")


@pytest.mark.parametrize(
    ("precision", "budget", "kept"),
    [
        ("fp16", 0.002, {"plus": "float32", "minus": "float32"}),
        ("int8", 0.1, {"plus": "float16", "minus": "float16"}),
        ("int8-dynamic", 0.06, {"plus": "float16", "minus": "float16"}),
        ("mixed-fp16", 0.005, {"first": "float32", "second": "float32", "gap": "float32"}),
    ],
)
def test_just_the_sensitive_items_stay_wider(precision, budget, kept, tmp_path):
    proto, steps, x = one_sensitive_weight(), [], normal(50, 64, seed=7)
    settings = {"precision": precision, "max_error": budget, "progress": steps.append}
    with searched(proto, tmp_path, **settings) as (narrowed, parity):
        assert narrowed.record.kept_wide == kept
        assert parity.status == "passed"
        assert 0 < narrowed.record.error <= budget
        assert error(run(proto, x=x), run(narrowed.model, x=x)) <= budget
    assert any(step.startswith("Measuring each") for step in steps)


def test_the_search_reaches_into_subgraphs(tmp_path):
    with searched(branching(), tmp_path, precision="int8", max_error=0.002) as (narrowed, parity):
        assert narrowed.record.kept_wide == {"w": "float16", "inner": "float16"}
        assert parity.status == "passed"


def test_an_impossible_budget_gives_the_nearest_result(tmp_path):
    nearest = r"nearest result, with 1 of 2 weights narrow, misses --max-error 1e-06 in y, with"
    with (
        pytest.raises(ParityError, match=nearest),
        searched(two_layers(), tmp_path, precision="int8", max_error=1e-6),
    ):
        pass


def test_the_check_judges_the_file_that_it_is_given(tmp_path):
    with searched(two_layers(), tmp_path, precision="fp16") as (narrowed, parity):
        assert parity.status == "passed"
        wrong = two_layers()
        wrong.graph.initializer[2].raw_data = normal(128, 64, seed=3, scale=0.11).tobytes()
        onnx.save(wrong, tmp_path / "wrong.onnx")
        assert narrowed.check(tmp_path / "wrong.onnx").status == "failed"
        assert narrowed.record.error == pytest.approx(0.1, rel=0.01)


def routed():
    """Positive inputs go through one weight, and negative ones through a sensitive pair."""
    big = normal(64, 64, seed=1)
    return parse(
        """g (float[N, 64] x) => (float[N, 64] y) {
            up = Relu(x)  down = Sub(x, up)  a = MatMul(down, plus)  b = MatMul(down, minus)
            d = Sub(a, b)  e = MatMul(up, easy)  y = Add(d, e) }""",
        plus=big + normal(64, 64, seed=2, scale=0.001),
        minus=big,
        easy=normal(64, 64, seed=3),
    )


def feeds(*signs):
    return [{"x": sign * np.abs(normal(4, 64, seed=seed))} for seed, sign in enumerate(signs)]


def test_a_single_example_is_judged_beside_invented_inputs(tmp_path):
    one = {"x": feeds(1)[0]["x"][:1]}
    with searched(routed(), tmp_path, precision="fp16", inputs=one) as (narrowed, parity):
        assert parity.status == "passed"
        assert len(parity.cases) > 1
        assert any("invented inputs count too" in note for note in narrowed.notes)


def test_a_failing_input_joins_the_search_while_another_stays_out(tmp_path):
    inputs = feeds(*[1] * 8, -1)
    with searched(routed(), tmp_path, precision="fp16", inputs=inputs) as (narrowed, parity):
        assert parity.status == "passed"
        assert set(narrowed.record.kept_wide) == {"plus", "minus"}
        assert "8 of the 36 examples were held out, to judge by." in parity.notes


def test_weights_that_decide_a_shape_stay_wide_in_a_model_with_noise(tmp_path):
    proto = parse(
        """g (float[8, 64] x) => (float[M, 64] y) <float many = {30}, int64[1] columns = {64}> {
            d = MatMul(x, durations)  a = Abs(d)  m = Mul(a, many)  c = Ceil(m)
            total = ReduceSum<keepdims = 0>(c)  few = Mod<fmod = 1>(total, many)
            more = Add(few, many)  n = Cast<to = 7>(more)  zero = Constant<value_ints = [0]>()
            rows = Unsqueeze(n, zero)  shape = Concat<axis = 0>(rows, columns)
            base = ConstantOfShape(shape)  noise = RandomNormalLike(base)
            y = MatMul(noise, voice) }""",
        durations=normal(64, 64, seed=1),
        voice=normal(64, 64, seed=2),
    )
    with searched(proto, tmp_path, precision="int8") as (narrowed, parity):
        assert narrowed.record.kept_wide == {"durations": "float32"}
        assert parity.status == "passed"


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_one_node_may_read_two_large_weights(precision, tmp_path):
    big = normal(64, 1024, seed=1)
    proto = parse(
        """g (float[N, 64] x) => (float[N, 1024] y) {
            a = Gemm(x, plus, bias)  b = MatMul(x, minus)  y = Sub(a, b) }""",
        plus=big + normal(64, 1024, seed=2, scale=0.001),
        minus=big,
        bias=normal(1024, seed=3, scale=0.001),
    )
    with searched(proto, tmp_path, precision=precision, max_error=0.002) as (narrowed, parity):
        assert narrowed.record.kept_wide == {"plus": "float32", "minus": "float32"}
        assert parity.status == "passed"


def test_the_report_of_a_search_with_a_miss_is_plain_data():
    path = Path(__file__).parents[2] / "models" / "tiny_bert.onnx"
    report = onnxfuse.optimize(path, precision="int8", max_error=0.003).report
    steps = json.loads(json.dumps(report.to_dict()))["shrink"]["steps"]
    assert {each["passed"] for each in steps} == {False, True}
