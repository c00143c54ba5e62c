import numpy as np
import pytest

from tests.support.blocks import cases, every_target, layer_norm, normalised, rms_norm
from tests.support.check import check
from tests.support.graphs import END, Graph, Value
from tests.support.judge import NEWEST

FUSED = {"ms.LayerNormalization": 1, "Sqrt": 0}
RMS = {"RMSNormalization": 1, "ReduceMean": 0}


def variance(g, x):
    return g.mean((x - g.mean(x)) ** 2.0)


def keras(g, x):
    mean = g.mean(x)
    factor = g.Reciprocal(g.Sqrt(variance(g, x) + 1e-3)) * g.weight(8)
    return x * factor + (g.weight(8) - mean * factor)


def from_sums(g, x):
    centred = x - g.reduce("Sum", x, -1) * 0.125
    return centred / g.Sqrt(g.reduce("Sum", centred * centred, -1) / 8.0 + 1e-5)


def from_moments(g, x):
    mean = g.mean(x)
    return (x - mean) * (g.Max(g.mean(x * x) - mean * mean, 0.0) + 1e-5) ** -0.5


def with_dropped_axes(g, x):
    centred = x - g.unsqueeze(g.mean(x, keepdims=0), 2)
    return centred / g.unsqueeze(g.Sqrt(g.mean(centred**2.0, keepdims=0) + 1e-5), 2)


@pytest.mark.parametrize("opset", [11, 18])
@cases(
    diamond=layer_norm,
    two_subs=lambda g, x: (x - g.mean(x)) / g.Sqrt(variance(g, x) + 1e-5) * g.weight(8),
    no_parameters=normalised,
    bias_alone=lambda g, x: g.weight(8) + normalised(g, x),
    padded_parameters=lambda g, x: g.weight(1, 1, 8) * normalised(g, x) + g.weight(1, 8),
    parameters_as_inputs=lambda g, x: normalised(g, x) * g.input(8) + g.input(8),
    scalar_parameters=lambda g, x: normalised(g, x) * 2.0 + 0.5,
    scale_for_each_token=lambda g, x: normalised(g, x) * g.input("B", "S", 8),
    positive_axis=lambda g, x: normalised(g, x, 2),
    dynamic_axis=lambda g, x: normalised(g, x, 1),
    two_axes=lambda g, x: normalised(g, x, 1, 2) * g.weight(8),
    separate_axes=lambda g, x: normalised(g, x, 0, 2),
    keras=keras,
    sums=from_sums,
    moments=from_moments,
    dropped_axes=with_dropped_axes,
)
def test_layernorm_spellings(case, opset):
    g = Graph(opset)
    y = case(g, g.input("B", "S", 8))
    check(g, y, "layernorm", FUSED)
    check(g, y, "layernorm", FUSED | {"ReduceMean": 0, "ReduceSum": 0}, runtimes=NEWEST)


@pytest.mark.parametrize("target", ["ort", "onnx"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_layernorm_is_the_standard_op_for_the_other_targets(target, dtype):
    g = Graph(13, dtype)
    y = layer_norm(g, g.input("B", "S", 8))
    check(g, y, "layernorm", {"LayerNormalization": 1, "ReduceMean": 0}, target=target)


@cases(
    channels=((2, 8, "H", "W"), (1,), (8, 1, 1)),
    last_two=(("B", 3, 8), (1, 2), (3, 8)),
    first_and_last=((3, "S", 8), (0, 2), (3, 1, 8)),
    vector=((8,), (0,), (8,)),
    single_feature=(("B", 1), (1,), (1,)),
)
def test_layernorm_over_any_axes(case):
    shape, axes, own = case
    g = Graph()
    y = normalised(g, g.input(*shape), *axes) * g.weight(*own) + g.weight(*own)
    check(g, y, "layernorm", FUSED)


@every_target
@pytest.mark.parametrize("build", [layer_norm, rms_norm])
def test_a_parameter_may_widen_an_axis_of_one(build, target):
    g = Graph()
    sizes = [{"B": 2, "H": 8}, {"B": 3, "H": 1}]
    check(
        g,
        build(g, g.input("B", "H")),
        None,
        {"ReduceMean": 0},
        sizes=sizes,
        target=target,
        runtimes=NEWEST,
    )


@cases(
    scale=lambda g, y: y * g.weight(1, 1, 8),
    bias=lambda g, y: y * g.weight(8) + g.weight(3, 1, 8),
    number=lambda g, y: y * np.ones((1, 1, 1)),
)
def test_a_parameter_that_raises_the_rank_stays_outside(case):
    g = Graph()
    check(g, case(g, normalised(g, g.input("B", 8))), "layernorm", FUSED)


@cases(
    epsilon_outside_the_root=lambda g, x: (x - g.mean(x)) / (g.Sqrt(variance(g, x)) + 0.1),
    unbiased=lambda g, x: (x - g.mean(x)) / g.Sqrt(variance(g, x) * (8 / 7) + 1e-5),
    mean_added=lambda g, x: (x + g.mean(x)) / g.Sqrt(variance(g, x) + 1e-5),
    other_variance=lambda g, x: (x - g.mean(x)) / g.Sqrt(variance(g, g.input(8, 8)) + 1e-5),
    fourth_power=lambda g, x: (x - g.mean(x)) / g.Sqrt(g.mean((x - g.mean(x)) ** 4.0) + 1e-5),
    epsilon_per_feature=lambda g, x: normalised(g, x, epsilon=np.linspace(0.1, 1, 8)),
    overridable_epsilon=lambda g, x: normalised(g, x, epsilon=g.overridable(1e-5)),
    epsilon_of_higher_rank=lambda g, x: normalised(g, x, epsilon=np.full((1, 1, 1), 1e-5)),
)
def test_layernorm_near_misses(case):
    g = Graph()
    check(g, case(g, g.input(8, 8)), "layernorm")


def test_statistics_over_different_axes_are_declined():
    g = Graph()
    x = g.input(8, 8)
    centred = x - g.mean(x, 0)
    y = centred / g.Sqrt(g.mean(centred**2.0, 1) + 1e-5)
    check(g, y, "layernorm", declined="different axes")


def test_statistics_that_broadcast_along_the_wrong_axis_are_declined():
    g = Graph()
    x = g.input(8, 8)
    centred = x - g.mean(x, keepdims=0)
    y = centred / g.Sqrt(g.mean(centred**2.0, keepdims=0) + 1e-5)
    check(g, y, "layernorm", declined="keepdims=0")


def test_a_negative_epsilon_is_declined():
    g = Graph()
    check(g, normalised(g, g.input("B", 8), epsilon=-1e-3), "layernorm", declined="negative")


@every_target
def test_a_constant_row_without_epsilon_stays_nan(target):
    g = Graph()
    x = g.input(2, 8, fill=lambda rng, shape: np.stack([np.ones(8), rng.random(8)]))
    check(g, normalised(g, x, epsilon=0.0), "layernorm", {"ReduceMean": 0}, target=target)


@every_target
@pytest.mark.parametrize("build", [layer_norm, rms_norm])
@cases(batch=[{"B": 0, "S": 3}], length=[{"B": 2, "S": 0}])
def test_norms_take_empty_inputs(case, build, target):
    g = Graph()
    y = build(g, g.input("B", "S", 8))
    check(
        g,
        y,
        None,
        {"ReduceMean": 0},
        sizes=[{"B": 1, "S": 2}, *case],
        target=target,
        runtimes=NEWEST,
    )


@every_target
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@cases(
    div=rms_norm,
    reciprocal=lambda g, x: g.weight(8) * (x * g.Reciprocal(g.Sqrt(g.mean(x * x) + 1e-4))),
    no_scale=lambda g, x: x * (g.mean(x * x) + 1e-4) ** -0.5,
)
def test_rmsnorm_spellings(case, dtype, target):
    g = Graph(14, dtype)
    check(g, case(g, g.input("B", "S", 8)), "rmsnorm", RMS, target=target, runtimes=NEWEST)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize(("target", "op"), [("fused", "onnxfuse.RMSNorm"), ("ort", "Pow")])
def test_rmsnorm_leaves_the_opset_alone_by_default(target, op, opset, dtype):
    g = Graph(opset, dtype)
    x = rms_norm(g, g.input("B", "S", 8))
    y = g.Tanh(x) * (g.mean(g.Tanh(x) ** 2.0) + 1e-3) ** -0.5
    _, report = check(g, y, "rmsnorm", {op: 2}, target=target)
    assert report.wrappers == report.fusions == {"rmsnorm": 2}
    assert report.after.opset == opset


def test_rmsnorm_takes_the_casts_around_it():
    g = Graph(dtype=np.float16)
    wide = g.cast(g.input("B", 8, fill=lambda rng, shape: 300 * rng.random(shape)), np.float32)
    y = g.cast(wide / g.Sqrt(g.mean(wide * wide) + np.float32(1e-6))) * g.weight(8)
    check(g, y, "rmsnorm", RMS | {"Cast": 0, "Mul": 0}, runtimes=NEWEST)


@cases(
    sum=lambda g, x: x / g.Sqrt(g.reduce("Sum", x * x, 0) + 1e-5),
    other_input=lambda g, x: g.input("B", 8) / g.Sqrt(g.mean(x * x) + 1e-5),
    no_root=lambda g, x: x / (g.mean(x * x) + 1e-5),
    square_of_the_mean=lambda g, x: x / g.Sqrt(g.mean(x) ** 2.0 + 0.1),
)
def test_rmsnorm_near_misses(case):
    g = Graph()
    check(g, case(g, g.input("B", 8)), "rmsnorm")


def test_the_fused_function_serves_norms_of_different_kinds():
    g = Graph(11)
    x = g.input("B", 3, 8)
    outputs = [layer_norm(g, x), normalised(g, g.Sin(x), epsilon=0.5), normalised(g, -x, 1, 2)]
    check(g, outputs, "layernorm", FUSED | {"ms.LayerNormalization": 3})
    check(g, outputs, "layernorm", FUSED | {"ms.LayerNormalization": 3}, opset=11)


@every_target
def test_a_bias_may_widen_an_axis_that_has_no_scale(target):
    g = Graph()
    y = normalised(g, g.input("B", "H")) + g.weight(8)
    sizes = [{"B": 2, "H": 8}, {"B": 3, "H": 1}]
    check(g, y, "layernorm", {"ReduceMean": 0}, sizes=sizes, target=target)


@cases(scale=(("K",), ("H",)), bias=(("H",), ("K",)))
def test_a_computed_parameter_may_be_a_single_number(case):
    g = Graph()
    y = normalised(g, g.input("B", "H")) * g.input(*case[0]) + g.input(*case[1])
    sizes = [{"B": 2, "H": 8, "K": 1}, {"B": 3, "H": 8, "K": 8}]
    check(g, y, "layernorm", {"ReduceMean": 0}, sizes=sizes)


@every_target
@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.parametrize("axes", [(1,), (1, 2), (0, 1)])
def test_the_normalised_axis_may_be_empty(axes, opset, target):
    g = Graph(opset)
    y = normalised(g, g.input("B", "S", 8), *axes) * g.weight(8)
    sizes = [{"B": 2, "S": 5}, {"B": 2, "S": 0}, {"B": 0, "S": 3}]
    check(g, y, "layernorm", {"Sqrt": 0}, sizes=sizes, target=target)


def wide(g, x):
    return g.cast(x, np.float32)


def _deviation(g, squares):
    return g.Sqrt(g.mean(squares) + np.float32(1e-5))


@every_target
@cases(
    after_centring=lambda g, d: g.cast((w := wide(g, d)) / _deviation(g, w * w)),
    for_the_variance=lambda g, d: d / g.cast(_deviation(g, wide(g, d) ** np.float32(2))),
    after_squaring=lambda g, d: g.cast(wide(g, d) / _deviation(g, wide(g, d * d))),
)
def test_a_layernorm_that_widens_halfway(case, target):
    g = Graph(13, np.float16)
    x = g.input("B", "S", 8)
    y = case(g, x - g.mean(x)) * g.weight(8, mean=1) + g.weight(8)
    check(g, y, "layernorm", {"Sqrt": 0}, target=target)
    alone = {"ReduceMean": 0, "Cast": 0, "Mul": 0}
    check(g, y, "layernorm", alone, target=target, runtimes=NEWEST)


def test_an_rmsnorm_that_widens_only_its_statistics():
    g = Graph(13, np.float16)
    x = g.input("B", "S", 8)
    y = x / g.cast(_deviation(g, wide(g, x) ** np.float32(2))) * g.weight(8, mean=1)
    check(g, y, "rmsnorm", {"RMSNormalization": 1, "Cast": 0}, target="onnx")


def test_a_cast_to_integers_is_no_widening():
    g = Graph(13, np.float16)
    x = g.input("B", "S", 8)
    w = wide(g, g.cast(x - g.mean(x), np.int32))
    check(g, g.cast(w / _deviation(g, w * w)), "layernorm")


@cases(
    one_scale=lambda g, x: normalised(g, x) * g.weight(1, mean=1) + g.weight(1),
    dead_reader=lambda g, x: (layer_norm(g, x), g.Neg(Value(g, g.nodes[0].output[0])))[0],
)
def test_a_norm_that_old_releases_do_not_join_is_centred(case):
    g = Graph()
    check(g, case(g, g.input("B", "S", 8)), "layernorm", FUSED | {"Sub": 1})


@pytest.mark.parametrize(
    ("start", "end", "lost"),
    [(1, END, 1), (2, 2**31 - 1, 2), (0, 10**9, 0), (1, 10**9, 1), (1, -1, 2)],
)
def test_a_norm_after_a_slice_whose_length_is_computed_from_the_input(start, end, lost):
    g = Graph()
    x = g.input("B", "S", 16)
    rows = g.slice(x, 1, start, end)

    def mean(y):
        return g.reshape(g.mean(y, keepdims=0), g.size(x, 0), g.size(x, 1) - lost, 1)

    centred = rows - mean(rows)
    y = centred / g.Sqrt(mean(centred * centred) + 1e-5) * g.weight(16)
    lengths = [5, lost + 1, lost, max(lost - 1, 0)]
    check(g, y, "layernorm", {"Reshape": 0}, sizes=[{"B": 2, "S": each} for each in lengths])


def test_a_slice_that_may_cut_is_not_taken_for_the_whole_axis():
    g = Graph()
    x = g.input("B", "S", 16)
    y = g.reshape(g.slice(x, 1, 0, 4), g.size(x, 0), g.size(x, 1), -1)
    check(g, g.Shape(y), None, sizes=[{"B": 2, "S": 3}, {"B": 2, "S": 8}])
