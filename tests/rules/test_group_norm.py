import numpy as np
import pytest

import onnxfuse
from tests.support.blocks import cases, group_norm, normalised
from tests.support.check import check, op_counts
from tests.support.graphs import Graph

RULE = "group-norm"
OPENVINO = {"runtimes": "openvino", "opset": 21}
FUSED = {"GroupNormalization": 1, "InstanceNormalization": 0, "ReduceMean": 0, "Mul": 0, "Add": 0}


def instances(g, x, groups=2):
    grouped = g.reshape(x, 0, groups, -1)
    return g.InstanceNormalization(grouped, g.weight(groups, mean=1), g.weight(groups), epsilon=0.1)


def by_channel(g, x):
    return g.weight(1, 8, 1, 1) + g.weight(8, 1, 1, mean=1) * x


def five_axes(g, x):
    return g.reshape(x, g.size(x, 0), 2, 4, g.size(x, 2), g.size(x, 3))


@pytest.mark.parametrize("opset", [13, 18, 21])
@cases(
    pytorch=group_norm,
    scales_for_groups=lambda g, x: by_channel(g, g.Reshape(instances(g, x), g.Shape(x))),
    rows_of_the_batch=lambda g, x: by_channel(
        g, g.Reshape(normalised(g, g.reshape(x, g.size(x, 0) * 2, -1)), g.Shape(x))
    ),
    no_parameters=lambda g, x: g.Reshape(instances(g, x), g.Shape(x)),
    to_rows=lambda g, x: g.reshape(instances(g, x), 0, 8, -1) * g.weight(8, 1),
    arithmetic=lambda g, x: by_channel(
        g, g.Reshape(normalised(g, g.reshape(x, 0, 2, -1)), g.Shape(x))
    ),
    scaled_in_groups=lambda g, x: g.Reshape(
        normalised(g, five_axes(g, x), 2, 3, 4) * g.weight(2, 4, 1, 1), g.Shape(x)
    ),
)
def test_spellings(case, opset):
    g = Graph(opset)
    model, report = check(g, case(g, g.input("B", 8, "H", "W")), RULE, FUSED, **OPENVINO)
    assert model.opset_import[0].version == 21
    assert [each.since for each in report.runs_on] == ["2026.2"]


def keras(g, x):
    grouped = g.reshape(x, 0, 3, 3, 2, 4)
    mean = g.mean(grouped, 1, 2, 4)
    factor = g.weight(2, 4) / g.Sqrt(g.mean((grouped - mean) ** 2.0, 1, 2, 4) + 1e-3)
    return g.reshape(grouped * factor + (g.weight(2, 4) - mean * factor), 0, 3, 3, 8)


@cases(
    after_a_reshape=lambda g, x: group_norm(g, g.reshape(x, 2, 8, 1, 9)),
    before_a_reshape=lambda g, x: g.Flatten(g.reshape(instances(g, x), 2, 8, 3, 3)),
    of_vectors=lambda g, x: g.reshape(instances(g, g.Flatten(x)), 2, 72) * g.weight(72),
    channels_last=lambda g, x: g.transpose(keras(g, g.transpose(x, 0, 2, 3, 1)), 0, 3, 1, 2),
)
def test_other_surroundings(case):
    g = Graph()
    y = case(g, g.input(2, 8, 3, 3))
    check(g, y, RULE, FUSED | {"Transpose": 0}, **OPENVINO)
    check(g, y, RULE, declined="runs that op slower")


@cases(
    across_the_batch=lambda g, x: g.Reshape(instances(g, g.reshape(x, 1, 16, 3, 3)), g.Shape(x)),
    splits_a_channel=lambda g, x: g.Reshape(instances(g, x, 3), g.Shape(x)),
    some_axes=lambda g, x: g.Reshape(normalised(g, five_axes(g, x), 3, 4), g.Shape(x)),
    stays_grouped=lambda g, x: g.Sin(instances(g, x)),
)
def test_near_misses(case):
    g = Graph()
    check(g, case(g, g.input(2, 8, 3, 3)), RULE, **OPENVINO)


def test_a_scale_for_each_position_stays_outside():
    g = Graph()
    x = g.input("B", 8, 8, 8)
    y = g.Reshape(instances(g, x), g.Shape(x)) * g.weight(8)
    check(g, y, RULE, {"GroupNormalization": 1, "Mul": 1}, **OPENVINO)


@cases(
    onnxruntime=({}, "runs that op slower"),
    standard_ops=({"target": "onnx"}, "runs that op slower"),
    old_meaning=({"runtimes": "openvino:2025.4", "opset": 21}, "OpenVINO 2025.4 has no"),
    no_opset_named=({"runtimes": "openvino"}, "OpenVINO 2024.6 has no"),
    low_opset=({"runtimes": "openvino:2026.5", "opset": 20}, "needs opset 21"),
)
def test_the_profile_decides(case):
    g = Graph()
    check(g, group_norm(g, g.input("B", 8, "H", "W")), RULE, declined=case[1], **case[0])


@cases(faster={}, older={"opset": 18, "target": "onnx"}, misread={"runtimes": "openvino:2025.4"})
def test_the_standard_op_is_taken_apart(case):
    g = Graph(21)
    y = g.GroupNormalization(g.input("B", 8, "H", 3), g.weight(8), g.weight(8), num_groups=2)
    check(g, y, None, {"GroupNormalization": 0, "InstanceNormalization": 1}, **case)


def test_openvino_gives_the_same_results():
    openvino = pytest.importorskip("openvino")
    g = Graph(14)
    model, feed = g.model(group_norm(g, g.input("B", 8, "H", "W"))), g.feeds()[0]
    result, _ = onnxfuse.optimize(model, **OPENVINO)
    assert op_counts(result) == {"GroupNormalization": 1}
    core, exact = openvino.Core(), {"INFERENCE_PRECISION_HINT": "f32"}
    before, after = (
        core.compile_model(core.read_model(each.SerializeToString()), "CPU", exact)(feed)[0]
        for each in (model, result)
    )
    np.testing.assert_allclose(after, before, atol=1e-5)
