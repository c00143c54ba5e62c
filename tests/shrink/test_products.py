"""How products become integers."""

import numpy as np
import pytest
from onnx import numpy_helper

import onnxfuse
from onnxfuse.errors import InputError
from onnxfuse.shrink.integer.rounding import Correlation, column_steps, rounded_by_column
from tests.shrink.models import error, normal, ops, ops_at_load, parse, run, to_proto, unmeasured

PRODUCT = "g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }"


def examples(*shape, factors=1, count=4):
    return [{"x": normal(*shape, seed=10 + seed) * factors} for seed in range(count)]


def narrowed(proto, precision, inputs, max_error=1, **options):
    found = onnxfuse.optimize(
        proto, precision=precision, max_error=max_error, inputs=inputs, **options
    )
    assert found.report.parity.status == "passed"
    return found.model


def large_arrays(proto):
    arrays = map(numpy_helper.to_array, proto.graph.initializer)
    return [array for array in arrays if array.size >= 2048]


@pytest.mark.parametrize("precision", ["int8-dynamic", "int4"])
def test_a_row_does_not_depend_on_its_batch(precision):
    result, x = unmeasured(parse(PRODUCT, w=normal(64, 64)), precision).model, normal(6, 64)
    beside_loud_rows = np.concatenate([x[:3], 1000 * x[3:]])
    np.testing.assert_array_equal(run(result, x=x)[0][:3], run(result, x=beside_loud_rows)[0][:3])


@pytest.mark.parametrize("precision", ["int8-dynamic", "int4"])
@pytest.mark.parametrize("scale", [0, 1e-12, 1e12])
def test_rows_of_any_size_are_as_exact(precision, scale):
    proto, x = parse(PRODUCT, w=normal(64, 64)), normal(6, 64, seed=1, scale=scale)
    wanted, found = run(proto, x=x)[0], run(unmeasured(proto, precision).model, x=x)[0]
    assert np.abs(found - wanted).max() <= 0.15 * np.abs(wanted).max()


@pytest.mark.parametrize("precision", ["int8-dynamic", "int8-static", "int4"])
def test_an_empty_batch_still_runs(precision):
    result = narrowed(parse(PRODUCT, w=normal(64, 64)), precision, examples(32, 64))
    assert run(result, x=normal(0, 64))[0].shape == (0, 64)


@pytest.mark.parametrize("seed", range(3))
def test_no_pair_of_rows_can_saturate_without_vnni(seed):
    weights = np.abs(normal(65, 32, seed=seed)) * np.sign(normal(1, 32, seed=seed))
    rows = normal(256, 1, seed=seed) + normal(256, 65, seed=seed + 1, scale=0.1)
    integers = rounded_by_column(weights, column_steps(weights), Correlation(rows)).astype(int)
    assert 255 * np.abs(integers[:-1:2] + integers[1::2]).max() <= np.iinfo(np.int16).max


def test_rounding_errors_cancel_where_inputs_are_correlated():
    mix, weights = normal(8, 64, seed=1), normal(64, 32, seed=2)
    seen, unseen = (normal(512, 8, seed=s) @ mix + normal(512, 64, seed=s + 9) / 4 for s in (3, 4))
    steps = column_steps(weights)
    plain, informed = (
        np.linalg.norm(unseen @ (rounded_by_column(weights, steps, known) * steps - weights))
        for known in (None, Correlation(seen))
    )
    assert informed < 0.6 * plain


def test_products_on_one_input_share_its_quantization():
    text = """g (float[N, 64] x) => (float[N, 64] p, float[N, 64] q) {
        p = MatMul(x, u)  q = MatMul(x, v) }"""
    proto = parse(text, u=normal(64, 64, seed=1), v=normal(64, 64, seed=2))
    found = ops(to_proto(unmeasured(proto, "int8-dynamic").model))
    assert (found["ReduceMax"], found["MatMulIntegerToFloat"]) == (1, 2)


@pytest.mark.parametrize(("outputs", "extra_nodes"), [("", 0), (", float[N, 64] n", 1)])
def test_smoothing_goes_into_a_norm_that_nothing_else_reads(outputs, extra_nodes):
    text = f"""g (float[N, 64] x) => (float[N, 64] y{outputs}) {{
        n = LayerNormalization(x, gain, shift)  y = MatMul(n, w) }}"""
    loud = np.where(np.arange(64) == 5, 100, 1).astype(np.float32)
    proto = parse(text, gain=loud, shift=normal(64) * loud, w=normal(64, 64) / loud[:, None])
    result, x = narrowed(proto, "int8-dynamic", examples(32, 64)), normal(32, 64, seed=99)
    blind = to_proto(unmeasured(proto, "int8-dynamic").model)
    assert result.graph.node and ops(result).total() == ops(blind).total() + extra_nodes
    assert error(run(proto, x=x), run(result, x=x)) < error(run(proto, x=x), run(blind, x=x)) / 4


@pytest.mark.parametrize(("precision", "limit"), [("int8-dynamic", 0.03), ("int4", 0.15)])
@pytest.mark.parametrize("head", ["t = Transpose(table)  y = MatMul(h, t)", "y = MatMul(h, copy)"])
def test_a_tied_table_is_stored_once_and_narrow(precision, limit, head):
    text = f"""g (int64[B, S] ids) => (float[B, S, 256] y) {{
        e = Gather(table, ids)  h = Tanh(e)  {head} }}"""
    table, ids = normal(256, 64, scale=0.3), np.arange(-128, 128).reshape(8, 32)
    proto = parse(text, table=table, **({"copy": table.T.copy()} if "copy" in head else {}))
    result = narrowed(proto, precision, [{"ids": ids[:4]}, {"ids": ids[4:]}])
    assert [array.itemsize for array in large_arrays(result)] == [1]
    assert error(run(proto, ids=ids), run(result, ids=ids)) < limit


def test_int4_stays_narrow_once_it_is_loaded(tmp_path):
    text = """g (int64[B, S] ids) => (float[B, S, 128] y) {
        e = Gather(table, ids)  y = MatMul(e, w) }"""
    proto = parse(text, table=normal(512, 64), w=normal(64, 128, seed=1))
    result = to_proto(unmeasured(proto, "int4").model)
    assert result.ByteSize() < 0.2 * proto.ByteSize()
    assert ops_at_load(result, tmp_path)["MatMulNBits"] == 1
    assert (tmp_path / "loaded.onnx").stat().st_size < 0.2 * proto.ByteSize()


def test_int4_takes_more_bits_where_the_budget_needs_them():
    proto = parse(PRODUCT, w=normal(64, 64))
    sizes = [narrowed(proto, "int4", examples(32, 64), limit).ByteSize() for limit in (0.2, 0.03)]
    assert sizes[0] + 1500 < sizes[1] < 0.5 * proto.ByteSize()


@pytest.mark.parametrize(
    "options", [{"target": "onnx"}, {"runtimes": ["openvino"]}, {"runtimes": ["onnxruntime:1.16"]}]
)
def test_int4_is_refused_where_its_kernel_may_not_be_written(options):
    with pytest.raises(InputError, match="--precision int4"):
        onnxfuse.optimize(parse(PRODUCT, w=normal(64, 64)), precision="int4", **options)


@pytest.mark.parametrize("precision", ["int8-dynamic", "int8-static", "int4"])
def test_the_result_is_the_same_each_time_and_a_second_run_keeps_it(precision):
    proto, inputs = parse(PRODUCT, w=normal(64, 64)), examples(32, 64)
    first, again = (narrowed(proto, precision, inputs) for _ in range(2))
    assert first == again
    assert onnxfuse.optimize(first).model.graph.node == first.graph.node


def spiky(rows, seed):
    """Each row has one loud channel, and it is another each time."""
    x = normal(rows, 256, seed=seed)
    x[np.arange(rows), np.random.default_rng(seed).integers(256, size=rows)] = 60
    return x


@pytest.mark.parametrize("shape", ["N, 256", "B, S, 256", None])
def test_channels_are_mixed_where_the_budget_needs_it(shape):
    text = f"g (float[{shape or 'N, 256'}] x) => (float[] y) {{ y = MatMul(x, w) }}"
    if shape is None:
        text = text.replace("y = MatMul(x, w)", "s = Squeeze(x)  y = MatMul(s, w)")
    proto, leading = parse(text, w=normal(256, 64)), (2, -1) if shape == "B, S, 256" else (-1,)
    inputs = [{"x": spiky(64, seed).reshape(*leading, 256)} for seed in range(5)]
    tight = 0.03 if len(leading) > 1 else 0.04  # The worst single row is further off.
    fast, exact = (narrowed(proto, "int8-dynamic", inputs[1:], limit) for limit in (1, tight))
    assert ops(exact)["MatMulIntegerToFloat"] == 1
    errors = [error(run(proto, **inputs[0]), run(each, **inputs[0])) for each in (fast, exact)]
    assert errors[1] < 0.02 < errors[0]
    assert run(exact, x=inputs[0]["x"][..., :0, :])[0].size == 0


def test_padded_tokens_do_not_shape_the_weights():
    text = """g (float[B, S, 64] x, int64[B, S] attention_mask) => (float[B, S, 64] y)
        <int64[1] last = {2}> { p = MatMul(x, w)  seen = Cast<to = 1>(attention_mask)
        column = Unsqueeze(seen, last)  y = Mul(p, column) }"""
    proto, mask = parse(text, w=normal(64, 64)), np.tile(np.arange(32) < 20, (2, 1))

    def weights(filler):
        inputs = [
            {"x": np.where(mask[..., None], each["x"], filler), "attention_mask": mask.astype(int)}
            for each in examples(2, 32, 64)
        ]
        return large_arrays(narrowed(proto, "int8-dynamic", inputs))

    np.testing.assert_array_equal(weights(np.float32(0)), weights(normal(64, seed=7)))


@pytest.mark.parametrize(
    ("precision", "height", "width"),
    [
        *(("int4", height, 67) for height in (17, 33, 200)),
        ("int4", 7, 301),
        *((each, 37, 67) for each in ("auto", "int8", "int8-dynamic", "int8-static", "fp16")),
    ],
)
def test_a_product_may_have_any_width(precision, height, width):
    text = f"g (float[N, {height}] x) => (float[N, {width}] y) {{ y = MatMul(x, w) }}"
    proto, x = parse(text, w=normal(height, width)), normal(8, height, seed=99)
    result = narrowed(proto, precision, examples(1 if precision == "auto" else 64, height), 0.2)
    assert error(run(proto, x=x), run(result, x=x)) < 0.25
    assert ("MatMulNBits" in ops(result)) == (height > 16) or precision != "int4"


@pytest.mark.parametrize("height", [25, 40])
def test_a_table_of_any_width_is_looked_up_in_four_bits(height):
    text = f"g (int64[B, S] ids) => (float[B, S, {height}] y) {{ y = Gather(table, ids) }}"
    proto, ids = parse(text, table=normal(512, height)), np.arange(512).reshape(8, 64)
    result = to_proto(unmeasured(proto, "int4").model)
    assert result.ByteSize() < 0.3 * proto.ByteSize()
    assert error(run(proto, ids=ids), run(result, ids=ids)) < 0.12


def test_a_matrix_gets_its_scales_without_a_pass_to_divide_it():
    direct, divided = (
        to_proto(unmeasured(parse(text, w=normal(64, 64)), "int8-dynamic").model)
        for text in (PRODUCT, PRODUCT.replace("N, 64", "B, N, 64"))
    )
    assert (ops(direct)["Div"], ops(divided)["Div"]) == (0, 1)
    x = normal(5, 64) * np.float32([[1], [1e-6], [1e30], [0], [1]])
    for rows in (x, x[:1]):
        wanted = run(divided, x=rows[None])[0][0]
        np.testing.assert_allclose(run(direct, x=rows)[0], wanted, rtol=1e-3)
