"""`--input-shape`, fixed sizes and the shapes that a saved model declares."""

import numpy as np
import onnx
import pytest

import onnxfuse
from tests.support import runtime
from tests.support.blocks import cases
from tests.support.check import op_counts
from tests.support.graphs import Graph

SIZES = [{"B": 2, "H": 8, "W": 12}]
SHAPE_ARITHMETIC = {"Shape", "Range", "Expand", "ConstantOfShape", "Gather", "Cast", "Tile"}


def dims(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


def detector():
    """Boxes on a grid that is made from the sizes."""
    g = Graph()
    x = g.input("B", 3, "H", "W")
    coarse = g.MaxPool(g.Conv(x, g.weight(2, 3, 1, 1)), kernel_shape=[3, 3], ceil_mode=1)
    y = g.Resize(coarse, None, np.float32([1, 1, 2, 2]))
    height, width = g.size(y, 2), g.size(y, 3)
    columns = g.Expand(g.Range(0.0, g.cast(width), 1.0), g.sizes(height, width))
    strides = g.ConstantOfShape(g.sizes(height * width)) + 8.0
    boxes = (g.reshape(y, g.size(x, 0), 2, -1) + g.reshape(columns, -1)) * strides
    return g.model(boxes, sizes=SIZES), x.name


@cases(
    shape={"input_shapes": {"x0": [1, 3, 82, 82]}}, dims={"fix_dims": {"B": 1, "H": 82, "W": 82}}
)
def test_with_all_sizes_fixed_every_shape_is_a_number(case):
    result, report = onnxfuse.optimize(detector()[0], **case)
    assert report.parity.status == "passed"
    assert not SHAPE_ARITHMETIC & op_counts(result).keys()
    assert dims(result.graph.output[0]) == [1, 2, 160 * 160]
    inner = {value.name: dims(value) for value in result.graph.value_info}
    for name in (node.output[0] for node in result.graph.node[:-1]):
        assert all(isinstance(size, int) and size for size in inner[name])
    assert onnxfuse.optimize(result, input_shapes={"x0": [1, 3, 82, 82]}).model == result


def test_a_huge_grid_is_not_stored():
    result, _ = onnxfuse.optimize(
        detector()[0], input_shapes={"x0": [1, 3, 900, 900]}, verify=False
    )
    assert result.ByteSize() < 100_000


def test_inner_shapes_are_written_unless_they_are_stripped():
    g = Graph()
    model = g.model(
        g.Sin(inner := g.Conv(g.input("B", 3, "H", 8), g.weight(4, 3, 3, 3))), sizes=SIZES
    )
    result, _ = onnxfuse.optimize(model)
    assert {v.name: dims(v) for v in result.graph.value_info}[inner.name] == ["B", 4, 0, 6]
    assert onnxfuse.optimize(result).model == result
    assert not onnxfuse.optimize(result, strip=True).model.graph.value_info


def test_a_name_that_two_inputs_share_is_not_written_for_inner_shapes():
    g = Graph()
    model = g.model(g.Sin(g.Concat(g.Cos(g.input("N")), g.Cos(g.input("N")), axis=0)))
    inner = onnxfuse.optimize(model).model.graph.value_info
    assert inner and not any("N" in dims(value) for value in inner)


def fixed(head):
    g = Graph()
    y = g.Relu(g.Conv(g.input(1, 3, 8, 8), g.weight(4, 3, 1, 1)))
    model = g.model(head(g, y))
    del model.graph.output[0].type.tensor_type.shape.dim[:]
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return onnx.shape_inference.infer_shapes(model)


@cases(
    larger=([2, 3, 16, 12], [2, 4, 192]),
    dynamic=(["N", 3, "H", -1], ["N", 4, "reshape4_dim_2"]),
)
def test_a_shape_is_set_over_a_fixed_one(case):
    model = fixed(lambda g, y: g.Reshape(y, [0, 4, -1]))
    result, _ = onnxfuse.optimize(model, input_shapes={"x0": case[0]})
    assert dims(result.graph.output[0])[:2] == case[1][:2]
    x = np.random.default_rng(0).standard_normal((2, 3, 16, 12), np.float32)
    (actual,) = runtime.run(result, [{"x0": x}])[0].values()
    (corner,) = runtime.run(model, [{"x0": x[1:, :, :8, :8].copy()}])[0].values()
    np.testing.assert_allclose(actual.reshape(2, 4, 16, 12)[1, :, :8, :8].reshape(1, 4, 64), corner)


@pytest.mark.parametrize("verify", [True, False])
@cases(
    whole_target=(lambda g, y: g.Reshape(y, [1, 256]), [1, 3, 16, 16], "Reshape 'reshape"),
    pixels_as_rows=(lambda g, y: g.Reshape(y, [-1, 256]), [1, 3, 16, 16], "Reshape 'reshape"),
    stored_grid=(lambda g, y: y + g.weight(8, 8), [1, 3, "H", 8], r"at H=16: .*add\d+_node"),
    same_area=(lambda g, y: g.Reshape(y, [0, 4, -1]) + g.weight(64), [1, 3, 4, 16], "Reshape"),
    joined=(lambda g, y: g.Concat(y, g.weight(1, 4, 8, 8), axis=1), [1, 3, 9, 8], "along axis 2"),
    in_a_branch=(
        lambda g, y: g.branch(g.input(dtype=bool), lambda: y, lambda: y + g.weight(8, 8)),
        [1, 3, 16, 8],
        r"add\d+_node",
    ),
    channels=(lambda g, y: y, [1, 5, 8, 8], r"conv\d+_node"),
)
def test_a_graph_that_cannot_follow_is_refused_by_its_node(case, verify):
    head, shape, message = case
    with pytest.raises(onnxfuse.InputError, match=f"cannot follow.*{message}"):
        onnxfuse.optimize(fixed(head), input_shapes={"x0": shape}, verify=verify)


def test_a_new_axis_name_can_be_fixed_and_a_conflict_is_named():
    flags = {"input_shapes": {"x0": [1, 3, "N", "N"]}, "fix_dims": {"N": 4}}
    assert dims(onnxfuse.optimize(fixed(lambda g, y: y), **flags).model.graph.input[0])[2] == 4
    with pytest.raises(onnxfuse.InputError, match="--fix-dim B=2 and --input-shape x0 disagree"):
        onnxfuse.optimize(detector()[0], input_shapes={"x0": [1, 3, 8, 8]}, fix_dims={"B": 2})


def test_a_head_that_is_cut_off_need_not_follow():
    model = fixed(lambda g, y: g.Reshape(y, [1, 256]))
    result, _ = onnxfuse.optimize(model, input_shapes={"x0": [1, 3, 4, 4]}, outputs="relu*")
    assert dims(result.graph.output[0]) == [1, 4, 4, 4]


@cases(
    name=({"y": [1]}, "no input 'y'; it has x0"),
    rank=({"x0": [1, 3]}, "the 4 axes .* and not 2"),
    fraction=({"x0": [1, 3, "2.5", 8]}, "'2.5' is neither"),
    negative=({"x0": [-2, 3, 8, 8]}, "'-2' is neither"),
)
def test_a_bad_shape_is_named(case):
    with pytest.raises(onnxfuse.InputError, match=case[1]):
        onnxfuse.optimize(fixed(lambda g, y: y), input_shapes=case[0])


@cases(window=(np.hanning(16), None), length=(None, 16), both=(np.hanning(16), 16))
def test_a_fixed_length_fixes_the_frames_of_an_stft(case):
    g = Graph()
    spectrum = g.STFT(g.input("B", "L", 1), 6, *case)
    model = g.model(g.reshape(spectrum, 0, g.size(spectrum, 1), -1), sizes=[{"B": 1, "L": 40}])
    result, _ = onnxfuse.optimize(model, input_shapes={"x0": [2, 100, 1]}, disable=["stft-conv"])
    assert dims(result.graph.output[0]) == [2, 15, 18]
    assert not SHAPE_ARITHMETIC & op_counts(result).keys()
