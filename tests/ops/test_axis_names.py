"""Two input axes of one name may differ in length."""

import numpy as np
import pytest

import onnxfuse
from tests.support.blocks import encoder_layer, scores_of
from tests.support.graphs import Graph
from tests.support.runtime import first_difference, run


def assert_kept(g, outputs, *shapes):
    model, rng = g.model(*outputs), np.random.default_rng(0)
    feed = {name: rng.normal(size=s).astype("f") for name, s in zip(g.inputs, shapes, strict=True)}
    expected = run(model, [feed])
    result = onnxfuse.optimize(model, verify=False).model
    assert first_difference(expected, run(result, [feed])) is None


@pytest.mark.parametrize("layers", [0, 2])
@pytest.mark.parametrize("lengths", [(1, 3), (3, 1)])
def test_a_mean_divides_by_the_broadcast_length(lengths, layers):
    g = Graph()
    a, b = g.input("B", "S", 8), g.input("B", "S", 8)
    for _ in range(layers):
        a = encoder_layer(g, a)
    total = a + b
    mean = g.reduce("Sum", total, 1) / g.Cast(g.size(total, 1), to=1)
    assert_kept(g, [mean, total], *((2, length, 8) for length in lengths))


@pytest.mark.parametrize("batches", [(1, 3), (3, 1)])
def test_one_attention_broadcasts_its_batch(batches):
    g = Graph()
    query, key = g.input("B", 2, "S", 4), g.input("B", 2, "S", 4)
    y = g.Softmax(scores_of(g, query, key)) @ key
    assert_kept(g, [y], (batches[0], 2, 3, 4), (batches[1], 2, 5, 4))


def test_parity_tries_unequal_lengths():
    def sized_by(index):
        g = Graph()
        inputs = [g.input("S"), g.input("S")]
        total = g.ReduceSum(inputs[0]) + g.ReduceSum(inputs[1])
        return g.model(total / g.Cast(g.size(inputs[index], 0), to=1))

    assert onnxfuse.verify(sized_by(0), sized_by(1)).status == "failed"
