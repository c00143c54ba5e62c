"""Each runtime gets the integer forms that are fast there, and the count of layers is true."""

import pytest

import onnxfuse
from onnxfuse.errors import InputError
from onnxfuse.shrink.integer import mode
from tests.shrink.models import error, ops, run, stored_types
from tests.shrink.test_layer_forms import matrix, recurrent
from tests.support.graphs import Graph

SIZES = [{"B": 2, "S": 40}] * 4


@pytest.fixture(autouse=True)
def integers_win(speeds):
    """The clock would choose otherwise, on models this small."""
    speeds(1.0, 2.0)


def optimized(build, precision, *, given=True, **options):
    g = Graph()
    model = g.model(build(g), sizes=SIZES)
    *inputs, unseen = g.feeds(SIZES)
    options |= {"inputs": inputs} if given else {}
    result, report = onnxfuse.optimize(model, precision=precision, max_error=0.3, **options)
    return result, " ".join(report.notes), error(run(model, **unseen), run(result, **unseen))


def many_rows(g):
    return g.Relu((g.input("B", "S", 48) * [30.0, *[1] * 47]) @ matrix(g)) @ matrix(g)


def one_row(g):
    return g.Tanh(g.input(1, 128) @ matrix(g, 128, 128))


@pytest.mark.parametrize("runtimes", ["openvino", "tensorrt", ["onnxruntime", "openvino"]])
def test_auto_calibrates_where_only_that_is_fast(runtimes):
    result, notes, missed = optimized(many_rows, "auto", runtimes=runtimes)
    assert "2 int8 calibrated" in notes and "slower" not in notes and missed < 0.05
    assert ops(result).keys().isdisjoint({"MatMulInteger", "DynamicQuantizeLinear", "ReduceMax"})


def test_auto_fixes_no_range_from_invented_inputs():
    result, notes, _ = optimized(many_rows, "auto", given=False, runtimes="openvino")
    assert set(stored_types(result)) == {"float32"} and "real --inputs" in notes


@pytest.mark.parametrize(
    ("build", "stored"), [(many_rows, "int8"), (one_row, "float32"), (recurrent, "float32")]
)
def test_auto_leaves_few_rows_in_float_for_the_web(build, stored):
    result, _, _ = optimized(build, "auto", runtimes="onnxruntime-web:1.31")
    assert set(stored_types(result)) == {stored} and not ops(result)["MatMulNBits"]


@pytest.mark.parametrize(
    ("precision", "runtime", "warned"),
    [
        ("int4", "onnxruntime-web", "in blocks"),
        ("int8-dynamic", "openvino", "found at run time"),
        ("int4", "onnxruntime", None),
        ("int8-static", "openvino", None),
    ],
)
def test_a_mode_that_is_slow_there_is_written_and_says_so(precision, runtime, warned):
    result, notes, _ = optimized(many_rows, precision, runtimes=runtime)
    assert "float32" not in stored_types(result)
    assert warned in notes if warned else "slower than in float32" not in notes


def test_auto_is_still_refused_for_a_gpu():
    with pytest.raises(InputError, match="is for the CPU provider"):
        optimized(many_rows, "auto", provider="cuda")


def test_a_layer_that_the_runtime_unpacks_is_not_counted(monkeypatch):
    def residual(g):
        x = g.input("S", 48)
        return g.Tanh(x @ matrix(g) + x) @ matrix(g)

    assert "2 of 2 layers" in optimized(residual, "int8-static")[1]
    monkeypatch.setattr(mode, "keep_apart", lambda *_: None)
    notes = optimized(residual, "int8-static")[1]
    assert "1 of 2 layers" in notes and "no integer kernel for c1," in notes
