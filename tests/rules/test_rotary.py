import numpy as np
import pytest

from tests.runtimes.forms import FORMS
from tests.support.blocks import cases, every_target
from tests.support.check import check
from tests.support.graphs import END, Graph


def halves(g, x):
    return g.Concat(-g.slice(x, 3, 2, END), g.slice(x, 3, 0, 2), axis=-1)


def pairs(g, x):
    parts = -g.slice(x, 3, 1, END, 2), g.slice(x, 3, 0, END, 2)
    return g.Reshape(g.Concat(*(g.unsqueeze(each, 4) for each in parts), axis=4), g.Shape(x))


def doubled(g, *lead):
    angles = g.input(*lead, 2)
    return g.Concat(angles, angles, axis=-1)


def rotated(g, x, angles, turn=halves):
    return x * g.Cos(angles) + turn(g, x) * g.Sin(angles)


def fused(target):
    return {"RotaryEmbedding" if target == "onnx" else "ms.RotaryEmbedding": 1, "Neg": 0}


@every_target
@cases(
    shared_by_the_batch=(("B", 2, "S", 4), ("S",)),
    for_each_sequence=(("B", 2, "S", 4), ("B", 1, "S")),
    heads_last=(("B", "S", 2, 4), ("S", 1)),
    one_position=(("B", 2, "S", 4), (1,)),
    tables_widen_the_batch=((1, 2, "S", 4), ("B", 1, "S")),
    unrelated_batches=(("B", 2, 3, 4), (1, 1, 3)),
)
def test_layouts(case, target):
    (shape, lead), g = case, Graph()
    check(g, rotated(g, g.input(*shape), doubled(g, *lead)), "rotary", fused(target), target=target)


@every_target
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@cases(halves=(halves, np.tile), pairs=(pairs, lambda table, n: np.repeat(table, n, -1)))
def test_constant_tables(case, dtype, target):
    (turn, repeat), g = case, Graph(dtype=dtype)
    x = g.input("B", 2, "S", 4)
    length = g.sizes(g.size(x, 2))
    cos, sin = (g.slice(g.const(repeat(g.rng.random((9, 2)), 2)), 0, 0, length) for _ in range(2))
    check(g, x * cos + turn(g, x) * sin, "rotary", fused(target), target=target)


@every_target
def test_an_empty_sequence(target):
    g = Graph()
    y = rotated(g, g.input("B", 2, "S", 4), doubled(g, "S"))
    sizes = [{"B": 2, "S": 3}, {"B": 2, "S": 0}]
    check(g, y, "rotary", fused(target), sizes=sizes, target=target)


@cases(
    free_tables=(lambda g: g.input("S", 4), halves, "may differ"),
    halves_for_pairs=(lambda g: doubled(g, "S"), pairs, "may differ"),
    scaled_by_feature=(lambda g: doubled(g, "S") * g.weight(4), halves, "may differ"),
    for_each_head=(lambda g: doubled(g, 2, "S"), halves, "head to head"),
)
def test_other_angles_are_declined(case):
    (angles, turn, reason), g = case, Graph()
    check(g, rotated(g, g.input("B", 2, "S", 4), angles(g), turn), "rotary", declined=reason)


@cases(
    other_sign=lambda g, x: g.Concat(g.slice(x, 3, 2, 4), -g.slice(x, 3, 0, 2), axis=3),
    not_swapped=lambda g, x: g.Concat(-g.slice(x, 3, 0, 2), g.slice(x, 3, 2, 4), axis=3),
    uneven=lambda g, x: g.Concat(-g.slice(x, 3, 1, 4), g.slice(x, 3, 0, 1), axis=3),
    other_tensor=lambda g, x: halves(g, g.Tanh(x)),
)
def test_near_misses(case):
    g = Graph()
    check(g, rotated(g, g.input("B", 2, "S", 4), doubled(g, "S"), case), "rotary")


@pytest.mark.parametrize("target", ["fused", "ort"])
@pytest.mark.parametrize(
    "name", ["rotary", "attention_unmasked", "attention_with_padding", "norms"]
)
def test_the_default_accepts_empty_inputs(name, target):
    g = Graph()
    sizes = [{"B": b, "S": s, "L": n} for b, s, n in ((2, 3, 2), (0, 3, 2), (2, 0, 2), (2, 3, 0))]
    check(g, FORMS[name](g), None, sizes=sizes, target=target)
