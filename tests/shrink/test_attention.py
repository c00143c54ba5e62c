"""Integer products around attention."""

from itertools import takewhile

import numpy as np
import pytest

import onnxfuse
from tests.shrink.models import error
from tests.support import runtime
from tests.support.blocks import HEADS_FIRST, added_padding, scores_of
from tests.support.check import op_counts
from tests.support.encoders import masked_mean
from tests.support.graphs import Graph

WIDTH = 64
SIZES = [{"B": 3, "S": 128}, {"B": 4, "S": 9}]


def some_padding(rng, shape):
    return np.arange(shape[1]) < rng.integers(1, shape[1] + 1, (shape[0], 1))


def with_loud_values(*, is_pooled, returns_values=False):
    """One channel of the values is far louder than the rest, so the next product is smoothed."""
    g, loud = Graph(), np.where(np.arange(WIDTH) == 21, 100.0, 1.0)

    def weights():
        return g.rng.standard_normal((WIDTH, WIDTH)) / 8

    def heads(x):
        return g.transpose(g.reshape(x, 0, 0, 4, 16), *HEADS_FIRST)

    ids = g.input("B", "S", dtype=np.int64, fill=lambda rng, shape: rng.integers(0, 15, shape))
    x = g.Gather(g.weight(15, WIDTH, spread=1), ids)
    mask = g.input("B", "S", dtype=np.int64, fill=some_padding)
    values = x @ (weights() * loud) + loud / 2
    scores = scores_of(g, heads(x @ weights()), heads(x @ weights())) + added_padding(g, mask)
    attended = g.transpose(g.Softmax(scores, axis=-1) @ heads(values), *HEADS_FIRST)
    y = g.reshape(attended, 0, 0, WIDTH) @ (weights() / loud[:, None])
    outputs = [y, values] if returns_values else [y]
    outputs = [masked_mean(g, each, mask) for each in outputs] if is_pooled else outputs
    return g.model(*outputs), g.feeds(SIZES * 2)


def smoothing_muls(model):
    """Those behind the attention."""
    nodes = takewhile(
        lambda node: not node.op_type.endswith(("If", "Attention")), reversed(model.graph.node)
    )
    return sum(node.op_type == "Mul" and "smoothing" in node.input[1] for node in nodes)


@pytest.mark.parametrize("returns_values", [False, True])
@pytest.mark.parametrize(
    ("is_pooled", "options"),
    [(True, {}), (False, {}), (False, {"target": "ort"})],
    ids=["by_row", "in_a_function", "as_a_kernel"],
)
def test_smoothing_goes_into_values_that_nothing_else_reads(is_pooled, options, returns_values):
    model, feeds = with_loud_values(is_pooled=is_pooled, returns_values=returns_values)
    settings = {"precision": "int8-dynamic", **options}
    result, _ = onnxfuse.optimize(model, max_error=1, inputs=feeds[:2], **settings)
    assert op_counts(result)["Loop"] == is_pooled
    assert smoothing_muls(result) == returns_values
    for wanted, found in zip(*(runtime.run(each, feeds) for each in (model, result)), strict=True):
        assert error(list(wanted.values()), list(found.values())) < 0.05


@pytest.mark.parametrize("precision", ["int8-dynamic", "int4", "int8", "mixed-fp16"])
def test_only_the_integer_precisions_attend_row_by_row(precision):
    model, _ = with_loud_values(is_pooled=True)
    result, _ = onnxfuse.optimize(model, precision=precision, verify=False)
    assert op_counts(result)["Loop"] == (precision in ("int8-dynamic", "int4"))
    if op_counts(result)["Loop"]:
        assert onnxfuse.optimize(result, verify=False).model == result
