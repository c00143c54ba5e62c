import numpy as np
import pytest

import onnxfuse
from tests.support.blocks import cases
from tests.support.check import check, op_counts
from tests.support.graphs import Graph

NONE = np.zeros(0, np.float32)


def through_floats(g, size, factor):
    return g.cast(g.Floor(g.cast(size) * factor), np.int64)


def resized(g, x, scaled, **settings):
    sizes = g.Concat(g.slice(g.Shape(x), 0, 0, 2), g.sizes(*map(scaled, (2, 3))), axis=0)
    return g.Resize(x, NONE, NONE, sizes, **settings)


@pytest.mark.parametrize("opset", [11, 19])
@pytest.mark.parametrize("mode", ["half_pixel", "align_corners", "pytorch_half_pixel"])
@cases(
    floats=lambda g, x, axis: through_floats(g, g.size(x, axis), 3.0),
    integers=lambda g, x, axis: g.size(x, axis) * axis,
)
def test_computed_multiples_become_scales(case, mode, opset):
    g = Graph(opset)
    x = g.input("B", 3, "H", "W")
    y = resized(g, x, lambda a: case(g, x, a), mode="linear", coordinate_transformation_mode=mode)
    assert op_counts(check(g, y, "resize-scales", {})[0]) == {"Resize": 1}


@cases(
    fraction=lambda g, x, axis: through_floats(g, g.size(x, axis), 1.5),
    offset=lambda g, x, axis: g.size(x, axis) * 2 + 1,
    other_axis=lambda g, x, axis: g.size(x, 5 - axis) * 2,
    other_input=lambda g, x, axis: g.size(g.input("H"), 0) * 2,
)
def test_other_sizes_stay_and_do_not_grow(case):
    g = Graph(13)
    x = g.input("B", 3, "H", "W")
    _, report = check(g, resized(g, x, lambda a: case(g, x, a), mode="linear"), "resize-scales")
    assert report.after.nodes <= report.before.nodes


@pytest.mark.parametrize("opset", [9, 11])
def test_scales_that_are_computed_from_sizes_become_constant(opset):
    g = Graph(opset)
    x = g.input("B", 3, "H", "W")
    sizes = g.slice(g.Shape(x), 0, 2, 4)
    scales = g.Concat([1.0, 1.0], g.cast(sizes * 2) / g.cast(sizes), axis=0)
    y = g.Upsample(x, scales) if opset == 9 else g.Resize(x, NONE, scales)
    assert op_counts(check(g, y, "resize-scales", {})[0]).total() == 1


def stacked(g, x, order=(0, 1)):
    """As TorchScript indexes the first two axes."""
    sizes = g.slice(g.Shape(x), 0, 0, 2)
    counters = g.unsqueeze(g.Range(0, g.size(x, 0), 1), 1), g.Range(0, g.size(x, 1), 1)
    return g.Concat(*(g.unsqueeze(g.Expand(counters[i], sizes), -1) for i in order), axis=-1)


GRID = np.stack(np.indices((4, 3)), -1)


@cases(
    rows=lambda g, x: g.ScatterND(x, np.arange(4)[:, None], g.Sin(x)),
    from_the_end=lambda g, x: g.ScatterND(x, np.arange(-4, 0)[:, None], g.Sin(x)),
    grid=lambda g, x: g.ScatterND(x, GRID, g.Sin(x)),
    flat_grid=lambda g, x: g.ScatterND(x, GRID.reshape(12, 2), g.reshape(g.Sin(x), 12, -1)),
    torchscript=lambda g, x: g.ScatterND(y := g.Transpose(x), stacked(g, y), g.Sin(y)),
    added=lambda g, x: g.ScatterND(x, np.arange(4)[:, None], g.Sin(x), reduction="add"),
    counted=lambda g, x: g.ScatterND(
        y := g.Transpose(x), g.unsqueeze(g.Range(0, g.size(y, 0), 1), -1), g.Sin(y)
    ),
)
def test_a_scatter_over_a_whole_axis(case):
    g = Graph()
    check(g, case(g, g.input(4, 3, "S")), "whole-scatter", {"ScatterND": 0, "Range": 0})


@cases(
    transposing=lambda g, x: g.ScatterND(y := g.input(3, 3, "S"), stacked(g, y, (1, 0)), g.Sin(y)),
    some_rows=lambda g, x: g.ScatterND(x, np.arange(3)[:, None], g.input(3, 3, "S")),
    shuffled=lambda g, x: g.ScatterND(x, np.array([[1], [0], [2], [3]]), g.Sin(x)),
    by_columns=lambda g, x: g.ScatterND(x, GRID.transpose(1, 0, 2), g.input(3, 4, "S")),
    fixed_rows_of_more=lambda g, x: g.ScatterND(g.Transpose(x), [[0]], g.input(1, 3, 4)),
    counted_short=lambda g, x: g.ScatterND(
        g.Concat(y := g.Transpose(x), y, axis=0), g.unsqueeze(g.Range(0, g.size(y, 0), 1), 1), -y
    ),
)
def test_other_scatters_stay(case):
    g = Graph()
    check(g, case(g, g.input(4, 3, "S")), "whole-scatter")


def test_the_length_of_a_signal_is_not_computed_in_floats():
    g = Graph()
    x = g.input(1, 1, "L")
    y = g.Resize(x, None, None, g.sizes(1, 1, g.size(x, 2) * 3))
    back = g.cast(g.cast(g.size(x, 2)) * 3.0, np.int64)
    check(g, [y, back], "resize-scales", sizes=[{"L": 4}, {"L": 2**24 // 3 + 2}])


def test_the_check_of_a_scatter_knows_a_counter_that_others_read_too():
    g = Graph()
    x = g.input("B", 1, "S", "T")
    counters = [g.Range(0, g.size(x, axis), 1) for axis in range(4)]
    shaped = [g.reshape(each, -1, *[1] * (3 - axis)) for axis, each in enumerate(counters[:3])]
    columns = (g.unsqueeze(g.Expand(each, g.Shape(x)), -1) for each in (*shaped, counters[3]))
    y = g.ScatterND(x, g.Concat(*columns, axis=-1), g.Sin(x))
    report = onnxfuse.optimize(g.model(y, counters[3], sizes=[{"B": 2, "S": 3, "T": 5}])).report
    assert report.simplifications["whole-scatter"] == 1 and not report.rewrite_checks.unchecked
