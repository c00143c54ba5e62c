"""`--input-shape` with a new batch: each row must come out as it does alone."""

import numpy as np
import onnx
import onnx.parser
import pytest

import onnxfuse
from onnxfuse.pipeline.surgery import batching
from tests.support import runtime
from tests.support.blocks import cases
from tests.support.graphs import Graph

RANDOM = np.random.default_rng(0)


def built(build, *shapes, opset=17):
    g = Graph(opset)
    results = build(g, *(g.input(*shape) for shape in shapes))
    return g.model(*results if isinstance(results, tuple) else [results])


def assert_rows_alone(model, result, feed, axis=0, old=1):
    count = next(iter(feed.values())).shape[axis]
    parts = [np.arange(start, start + old) % count for start in range(0, count, old)]
    alone = runtime.run(model, [{n: x.take(p, axis) for n, x in feed.items()} for p in parts])
    (together,) = runtime.run(result, [feed])
    for name, found in together.items():
        want = np.concatenate([each[name] for each in alone], axis).take(range(count), axis)
        np.testing.assert_allclose(found, want, atol=1e-4)


def attention(g, x, rows=1, heads=(1, -1, 2, 4)):
    flat = g.Gemm(g.Reshape(x, [-1, 8]), g.weight(8, 8))
    q = g.transpose(g.Reshape(flat, heads), 0, 2, 1, 3)
    mixed = g.Softmax(q @ g.transpose(q, 0, 1, 3, 2)) @ q
    return g.Reshape(g.transpose(mixed, 0, 2, 1, 3), [rows, 6, 8])


def folded_heads(g, x, rows=1):
    q = g.Reshape(g.transpose(g.Reshape(x, [rows, 6, 2, 4]), 0, 2, 1, 3), [2 * rows, 6, 4])
    bias = np.tile(RANDOM.standard_normal((2, 6, 6)), (rows, 1, 1))
    mixed = g.Softmax(q @ g.transpose(q, 0, 2, 1) + g.const(bias)) @ q
    return g.Reshape(g.transpose(g.Reshape(mixed, [rows, 2, 6, 4]), 0, 2, 1, 3), [rows, 6, 8])


def shared_target(g, x):
    target = g.Constant(value=onnx.numpy_helper.from_array(np.array([1, 48])))
    return g.Reshape(x, target) * g.Reshape(g.weight(6, 8), target) + g.Reshape(g.Sin(x), target)


def class_token(g, x, rows=1):
    token = np.tile(RANDOM.standard_normal((1, 1, 8)), (rows, 1, 1))
    return g.Softmax(g.Concat(g.const(token), x, axis=1), axis=1)


def detector_head(g, x):
    image = g.Reshape(x, [1, 3, 4, 4])
    fine = g.Resize(image, None, None, [1, 3, 8, 8])
    return g.Concat(*(g.Reshape(each, [1, 3, -1]) for each in (fine, image)), axis=2)


def recurrent(g, x):
    weights = g.weight(1, 4, 8), g.weight(1, 4, 4), None, None, g.weight(1, 1, 4)
    _, state = g.RNN(g.transpose(x, 1, 0, 2), *weights, hidden_size=4, outputs=2)
    return g.Reshape(state, [1, 4])


def in_a_scan(g, x):
    body = g.body(lambda state, row: g.Tanh(state + row), *[(np.float32, (1, 8))] * 2)
    body.output[0].type.CopyFrom(body.input[0].type)
    return g.Scan(g.weight(1, 8), g.transpose(x, 1, 0, 2), body=body, num_scan_inputs=1)


def unflattened(g, x):
    """As torch exports the split of packed projections into heads."""
    leading = g.Slice(g.Shape(x), [0], g.Mod([2], [3]))
    heads = g.Reshape(x, g.Concat(leading, [2, 4], axis=0))
    return g.Softmax(g.Reshape(g.transpose(heads, 0, 2, 1, 3), [1, 48]))


def in_a_loop(g, x):
    return g.loop(2, x, [1, 6, 8], lambda s: g.Reshape(g.Softmax(g.Reshape(s, [1, -1])), [1, 6, 8]))


@cases(
    flattened=lambda g, x: g.Gemm(g.Reshape(x, [1, 48]), g.weight(48, 3)),
    free_size=lambda g, x: g.Softmax(g.Reshape(x, [1, -1])),
    copied_size=lambda g, x: g.Reshape(x, [1, 0, -1, 2]),
    flatten=lambda g, x: g.Softmax(g.Flatten(x, axis=0)),
    two_ones=lambda g, x: g.transpose(g.Reshape(g.mean(x, 1), [1, 1, 8]), 0, 2, 1),
    attention=attention,
    folded_heads=folded_heads,
    shared_target=shared_target,
    class_token=class_token,
    detector_head=detector_head,
    recurrent=recurrent,
    whole_slice=lambda g, x: g.Slice(x, [0, 0, 0], [1, 3, 8]),
    looked_up=lambda g, x: g.GatherND(x, [[[0, 4], [0, 1]]]),
    looked_up_flat=lambda g, x: g.Gather(g.Reshape(x, [-1]), [[3, 40]]),
    unflattened=unflattened,
    in_a_loop=in_a_loop,
    in_a_scan=in_a_scan,
    squeezed=lambda g, x: g.Softmax(g.unsqueeze(g.Relu(g.Squeeze(g.mean(x, 1))), 0)),
    partly_computed=lambda g, x: g.reshape(
        x, 1, g.cast(g.Sqrt(g.cast(g.size(x, 2) * 2)), np.int64), -1
    ),
)
def test_constants_that_hold_a_batch_of_one_are_rewritten(case):
    model = built(case, (1, 6, 8))
    result, _ = onnxfuse.optimize(model, input_shapes={"x0": ["batch", 6, 8]})
    assert result.graph.output[0].type.tensor_type.shape.dim[0].dim_param
    assert_rows_alone(model, result, {"x0": RANDOM.standard_normal((5, 6, 8), np.float32)})


@pytest.mark.parametrize(("old", "new"), [(1, 4), (2, -1), (2, 3), (2, 1)])
@cases(
    attention=lambda rows: lambda g, x: attention(g, x, rows, (rows, -1, 2, 4)),
    folded_heads=lambda rows: (
        lambda g, x: folded_heads(g, class_token(g, g.slice(x, 1, 0, 5), rows), rows)
    ),
)
def test_any_batch_becomes_any_other(case, old, new):
    model = built(case(old), (old, 6, 8))
    result, _ = onnxfuse.optimize(model, input_shapes={"x0": [new, 6, 8]})
    x = RANDOM.standard_normal((5 if new < 0 else new, 6, 8), np.float32)
    assert_rows_alone(model, result, {"x0": x}, old=old)


def test_the_batch_may_come_second():
    def build(g, x):
        q = g.transpose(g.Reshape(x, [6, 2, 4]), 1, 0, 2)
        mixed = g.transpose(g.Softmax(q @ g.transpose(q, 0, 2, 1)) @ q, 1, 0, 2)
        return g.Reshape(g.Gemm(g.Reshape(mixed, [6, 8]), g.weight(8, 8)), [6, 1, 8])

    model = built(build, (6, 1, 8))
    result, _ = onnxfuse.optimize(model, input_shapes={"x0": [6, "N", 8]})
    assert_rows_alone(model, result, {"x0": RANDOM.standard_normal((6, 3, 8), np.float32)}, 1)


def test_other_axes_may_be_dynamic_and_several_inputs_share_the_batch():
    def build(g, x, y):
        return g.Softmax(g.Reshape(x, [1, -1, 2, 4]), axis=1) + g.reshape(y, 1, g.size(x, 1), 2, 1)

    model = built(build, (1, "S", 8), (1, "S", 2))
    result, _ = onnxfuse.optimize(model, input_shapes={"x0": [-1, "S", 8], "x1": [-1, "S", 2]})
    shapes = {"x0": (3, 5, 8), "x1": (3, 5, 2)}
    feed = {name: RANDOM.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    assert_rows_alone(model, result, feed)


def test_both_branches_are_rewritten_and_a_constant_output_stays():
    g = Graph()
    x, flag = g.input(1, 6, 8), g.input(dtype=bool)
    y = g.branch(
        flag, *(lambda op=op: g.op(op, g.Reshape(x, [1, -1])) for op in ("Sin", "Softmax"))
    )
    model = g.model(y, g.Identity(g.weight(1, 3)))
    result, _ = onnxfuse.optimize(model, input_shapes={"x0": ["B", 6, 8]})
    x = RANDOM.standard_normal((2, 6, 8), np.float32)
    for flag in map(np.array, (True, False)):
        (whole,), (row,) = (
            runtime.run(m, [{"x0": r, "x1": flag}]) for m, r in ((result, x), (model, x[1:]))
        )
        for found, want in zip(whole.values(), row.values(), strict=True):
            np.testing.assert_allclose(found[-1:], want, atol=1e-6)


def by_loudness(g, x):
    return g.branch(g.Greater(g.ReduceMax(x, keepdims=0), 4.0), lambda: g.Sin(x), lambda: g.Cos(x))


@pytest.mark.parametrize("verify", [True, False])
@cases(
    mean_of_all=lambda g, x: x - g.ReduceMean(x),
    faint=lambda g, x: x + 0.02 * g.mean(x, 0),
    total=lambda g, x: (g.Relu(x), g.ReduceSum(x)),
    first_row=lambda g, x: g.Gather(x, 0),
    squeezed=lambda g, x: g.Softmax(g.squeeze(x, 0), axis=0),
    running_sum=lambda g, x: g.CumSum(x, 0),
    behind_a_label=lambda g, x: g.ArgMax(g.CumSum(x, 0) + g.const(np.arange(8) * 99.0), axis=2),
    in_a_loop=lambda g, x: g.loop(2, x, [1, 6, 8], lambda s: s / g.ReduceMax(s)),
    by_loudness=by_loudness,
)
def test_a_batch_whose_rows_would_mix_is_refused(case, verify):
    with pytest.raises(onnxfuse.InputError, match="cannot follow a new batch"):
        onnxfuse.optimize(built(case, (1, 6, 8)), input_shapes={"x0": [-1, 6, 8]}, verify=verify)


def clamped_below_the_peak(g, x, *axes):
    level = g.Log(x * x + 1e-12)
    return g.Max(level, g.ReduceMax(level, axes=axes or (0, 1, 2)) - 18.4)


@pytest.mark.parametrize("new", ["N", 3])
@cases(
    log_mel=lambda g, x: clamped_below_the_peak(g, g.Abs(x) + 0.01 * g.mean(g.Abs(x), 2)),
    limiter=lambda g, x: x / g.Max(g.ReduceMax(g.Abs(x)), g.const(np.float32(1000))),
)
def test_rows_that_mix_only_when_one_is_far_louder_are_refused(case, new):
    with pytest.raises(onnxfuse.InputError, match="cannot follow a new batch"):
        onnxfuse.optimize(built(case, (1, 6, 8)), input_shapes={"x0": [new, 6, 8]})


def test_a_step_that_the_rows_share_counts_as_rounding():
    def build(g, x):
        levels, step, zero = g.DynamicQuantizeLinear(x, outputs=3)
        weights = g.const(RANDOM.integers(-9, 9, (8, 4)), np.int8)
        return g.cast(g.MatMulInteger(levels, weights, zero), np.float32) * step

    report = onnxfuse.optimize(built(build, (1, 6, 8)), input_shapes={"x0": ["N", 6, 8]}).report
    assert report.parity.status == "passed"


def test_each_row_may_have_a_peak_of_its_own():
    model = built(lambda g, x: clamped_below_the_peak(g, x, 1, 2), (1, 6, 8))
    result, _ = onnxfuse.optimize(model, input_shapes={"x0": ["N", 6, 8]})
    x = RANDOM.standard_normal((2, 6, 8), np.float32) * np.float32([[[1e-4]], [[1e4]]])
    assert_rows_alone(model, result, {"x0": x})


def test_the_check_does_not_rest_on_the_rewrite(monkeypatch):
    monkeypatch.setattr(batching, "rebatch", lambda *_, **__: 0)
    model = built(lambda g, x: attention(g, x, -1), (1, 6, 8))
    with pytest.raises(onnxfuse.InputError, match="against the same rows run alone; Reshape"):
        onnxfuse.optimize(model, input_shapes={"x0": ["batch", 6, 8]})


def test_rows_that_all_give_the_same_show_nothing():
    model = built(lambda g, x: g.Relu(x - 50.0), (1, 4))
    with pytest.raises(onnxfuse.UnverifiableError, match="every row gives the same"):
        onnxfuse.optimize(model, input_shapes={"x0": ["N", 4]})
    rows = {"x0": np.float32([[60, 0, 70, 0], [0, 80, 0, 90]])}
    assert onnxfuse.optimize(model, input_shapes={"x0": ["N", 4]}, inputs=rows).model


@cases(named=(1, "time", {}), named_and_fixed=(1, "T", {"T": 4}), mixed_before=(3, 5, {}))
def test_time_is_no_batch(case):
    old, new, fixed = case
    model = built(lambda g, x: g.CumSum(x, 0), (old, 8))
    result, _ = onnxfuse.optimize(model, input_shapes={"x0": [new, 8]}, fix_dims=fixed)
    x = np.ones((fixed.get(new, 5), 8), np.float32)
    np.testing.assert_array_equal(*runtime.run(result, [{"x0": x}])[0].values(), x.cumsum(0))


@pytest.mark.parametrize("name", ["sequences", "num_seqs", "n_sequences"])
def test_a_count_of_sequences_is_a_batch(name):
    with pytest.raises(onnxfuse.InputError, match="cannot follow a new batch"):
        onnxfuse.optimize(
            built(lambda g, x: g.CumSum(x, 0), (1, 8)), input_shapes={"x0": [name, 8]}
        )


def test_chance_does_not_count_as_mixing():
    model = built(lambda g, x: g.Reshape(x + g.RandomNormalLike(x), [1, 8]), (1, 2, 4))
    assert (
        onnxfuse.optimize(model, input_shapes={"x0": ["N", 2, 4]}).report.parity.status == "passed"
    )


@pytest.mark.parametrize("rows", [1, 3])
def test_inputs_may_have_the_old_batch_or_the_new(rows):
    model, x = built(attention, (1, 6, 8)), RANDOM.standard_normal((rows, 6, 8), np.float32)
    report = onnxfuse.optimize(model, input_shapes={"x0": [3, 6, 8]}, inputs={"x0": x}).report
    assert report.parity.status == "passed"


def test_expected_outputs_may_be_those_of_the_old_batch():
    model, x = built(attention, (1, 6, 8)), RANDOM.standard_normal((1, 6, 8), np.float32)
    flags = {"input_shapes": {"x0": [3, 6, 8]}, "inputs": {"x0": x}}
    right, wrong = runtime.run(model, [{"x0": x}, {"x0": -x}])
    assert onnxfuse.optimize(model, expect=right, **flags).report.expected.status == "passed"
    with pytest.raises(onnxfuse.ParityError, match="--expect"):
        onnxfuse.optimize(model, expect=wrong, **flags)


def test_sizes_that_a_caller_could_override_are_rewritten_once_they_are_frozen():
    model = onnx.parser.parse_model("""<ir_version: 7, opset_import: ["" : 11]>
        g (float[1,2,2] x, int64[2] s) => (float[1,4] y)
        <int64[2] s = {1,4}> { y = Reshape(x, s) }""")
    result, _ = onnxfuse.optimize(model, input_shapes={"x": [3, 2, 2]}, freeze_initializers=True)
    assert_rows_alone(model, result, {"x": RANDOM.standard_normal((3, 2, 2), np.float32)})


@cases(
    apart=(lambda g, x: g.Reshape(g.Softmax(g.Reshape(x, [1, -1])), [1, 2, 4]), True),
    mixing=(lambda g, x: x - g.ReduceMean(x), False),
)
def test_a_branch_that_no_input_takes_is_checked_too(case):
    g = Graph()
    x, key = g.input(1, 2, 4), g.input(dtype=np.int64)
    is_rare = g.Equal(key * key * key, 4321**3)
    model, flags = g.model(g.branch(is_rare, lambda: case[0](g, x), lambda: x)), {"x0": ["B", 2, 4]}
    if case[1]:
        assert onnxfuse.optimize(model, input_shapes=flags).report.parity.status == "passed"
    else:
        with pytest.raises(onnxfuse.InputError, match=r"with the then branch of .* taken"):
            onnxfuse.optimize(model, input_shapes=flags)


def test_a_branch_that_the_rows_choose_must_be_seen():
    def build(g, x):
        is_rare = g.Equal(g.ReduceSum(g.Sin(x), keepdims=0), 0.125)
        return g.branch(is_rare, lambda: -x, lambda: x)

    with pytest.raises(onnxfuse.UnverifiableError, match="would choose together"):
        onnxfuse.optimize(built(build, (1, 4)), input_shapes={"x0": ["B", 4]})


def test_a_batch_that_is_only_declared_dynamic_becomes_so():
    model = built(lambda g, x: g.Softmax(g.Reshape(x, [1, 6])), (1, 3, 2))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "N"
    result, _ = onnxfuse.optimize(model, input_shapes={"x0": ["batch", 3, 2]})
    assert_rows_alone(model, result, {"x0": RANDOM.standard_normal((4, 3, 2), np.float32)})


def test_rows_that_mix_in_a_dynamic_model_still_do():
    model = built(lambda g, x: x - g.mean(g.Reshape(x, [1, -1]), 1), ("N", "C"))
    result, _ = onnxfuse.optimize(model, input_shapes={"x0": ["batch", 2]})
    (found,) = runtime.run(result, [{"x0": np.float32([[1, 2], [3, 6]])}])[0].values()
    np.testing.assert_allclose(found, [[-2, -1], [0, 3]])
