import math

import numpy as np
import pytest

from onnxfuse.errors import InputError, ParityError
from onnxfuse.files import to_bytes
from onnxfuse.options import Options
from onnxfuse.shrink import Narrower
from tests.shrink.models import (
    CPU,
    branching,
    error,
    normal,
    ops_at_load,
    parse,
    run,
    stored_types,
    target_for,
    to_ir,
    to_proto,
    two_layers,
    unmeasured,
)

PRODUCT = "g (float[N, 64] x) => (float[N, M] y) { y = MatMul(x, w) }"
X = normal(5, 64, seed=9)


@pytest.mark.parametrize(
    ("precision", "size", "limit"), [("fp16", 0.52, 5e-4), ("int8", 0.31, 1e-2)]
)
def test_weights_are_narrow_in_the_file_and_wide_once_loaded(precision, size, limit, tmp_path):
    proto = two_layers()
    result = to_proto(unmeasured(proto, precision).model)
    assert result.ByteSize() < size * proto.ByteSize()
    assert 0 < error(run(proto, x=X), run(result, x=X)) < limit
    assert ops_at_load(result, tmp_path) == ops_at_load(proto, tmp_path)


@pytest.mark.parametrize("precision", ["fp16", "int8", "int8-dynamic", "mixed-fp16"])
def test_subgraphs_are_narrowed_and_the_argument_is_left_alone(precision):
    model = to_ir(branching())
    before = to_bytes(model)
    narrowed = Narrower(model, Options(precision=precision), None, target_for(model)).narrowed()
    assert to_bytes(model) == before
    result = to_proto(narrowed.model)
    assert result.ByteSize() < 0.55 * len(before)
    for c in map(np.array, (True, False)):
        assert 0 < error(run(model, x=X, c=c), run(result, x=X, c=c)) < 0.03
    assert math.isnan(narrowed.record.error)
    assert any("Neither error nor speed was measured" in note for note in narrowed.notes)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("scale", [1e-9, 1e-4, 1e4])
def test_the_error_does_not_depend_on_the_weights_scale(precision, scale):
    proto = parse(PRODUCT, w=normal(64, 64, scale=scale))
    limit = {"fp16": 5e-4, "int8": 1e-2}[precision]
    assert error(run(proto, x=X), run(unmeasured(proto, precision).model, x=X)) < limit


@pytest.mark.parametrize("columns", [17, 48, 131, 200])
def test_int8_takes_any_width_and_uneven_columns(columns):
    w = normal(64, columns)
    w[:, 3] *= 1000
    w[:, 4] = w[7] = 0
    proto = parse(PRODUCT, w=w)
    (wanted,), (found,) = run(proto, x=X), run(unmeasured(proto, "int8").model, x=X)
    assert error([wanted[:, 5:]], [found[:, 5:]]) < 0.01
    assert not found[:, 4].any()


@pytest.mark.parametrize("extreme", [1e6, -np.inf, np.nan])
def test_a_weight_outside_the_range_stays_and_is_listed(extreme):
    proto = two_layers()
    w = normal(64, 128)
    w[3, 3] = extreme
    proto.graph.initializer[0].raw_data = w.tobytes()
    narrowed = unmeasured(proto, "fp16")
    assert narrowed.record.kept_wide == {"w1": "float32: outside float16's range"}
    assert stored_types(to_proto(narrowed.model)) == {"float32": 1, "float16": 1}


def test_int8_keeps_added_weights_in_float16_and_a_tied_table_single():
    proto = parse(
        """g (int64[32] ids) => (float[32, 100] y) {
            e = Gather(table, ids)  h = Add(e, positions)
            t = Transpose(table)  y = MatMul(h, t) }""",
        table=normal(100, 64),
        positions=normal(32, 64),
    )
    result, ids = to_proto(unmeasured(proto, "int8").model), np.arange(32)
    assert stored_types(result) == {"int8": 1, "float16": 1}
    assert error(run(proto, ids=ids), run(result, ids=ids)) < 0.01


def test_int8_narrows_a_float16_model():
    proto = parse(PRODUCT.replace("float", "float16"), w=normal(64, 64).astype(np.float16))
    result, x = to_proto(unmeasured(proto, "int8").model), X.astype(np.float16)
    assert stored_types(result) == {"int8": 1}
    assert error(run(proto, x=x), run(result, x=x)) < 0.01


@pytest.mark.parametrize("precision", ["fp16", "int8", "int8-dynamic"])
def test_overridable_and_quantized_weights_leave_nothing_to_save(precision):
    proto = parse(
        """g (float[N, 64] x, float[64, 64] free) => (float[N, 64] y) {
            h = MatMul(x, free)  q = QuantizeLinear(w, s)  d = DequantizeLinear(q, s)
            y = MatMul(h, d) }""",
        free=normal(64, 64),
        w=normal(64, 64, seed=1),
        s=np.array(0.1, np.float32),
    )
    with pytest.raises(ParityError, match="can save nothing"):
        unmeasured(proto, precision)


@pytest.mark.parametrize(
    ("options", "provider", "opset", "message"),
    [
        ({"precision": "int3"}, CPU, 17, "must be one of"),
        ({"precision": "fp16", "max_error": 0}, CPU, 17, "above 0"),
        ({"precision": "int8-dynamic"}, "CUDAExecutionProvider", 17, "is for the CPU"),
        ({"precision": "int8-dynamic"}, CPU, 10, "needs opset 11, and --opset holds it at 10"),
    ],
)
def test_wrong_combinations(options, provider, opset, message):
    model = to_ir(parse(PRODUCT, opset=opset, w=normal(64, 64)))
    with pytest.raises(InputError, match=message):
        Narrower(
            model, Options(**options), None, target_for(model, provider, opset=opset)
        ).narrowed()


@pytest.mark.parametrize("faint", [1e-20, 1e-24, 1e-27, 1e-40])
def test_a_column_that_training_let_die_stays_finite(faint):
    w = normal(64, 64)
    w[:, 3] *= faint
    proto = parse(PRODUCT, w=w)
    result = to_proto(unmeasured(proto, "int8").model)
    assert 0 < error(run(proto, x=X), run(result, x=X)) < 1e-2
