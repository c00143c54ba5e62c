import pytest

from tests.support.blocks import cases, every_target, scores_of
from tests.support.check import check
from tests.support.graphs import Graph

PREFILL_AND_DECODE = [
    {"B": 2, "S": 3, "P": 0},
    {"B": 1, "S": 1, "P": 4},
    {"B": 2, "S": 2, "P": 3},
    {"B": 1, "S": 1, "P": 0},
]


def expanded(g, x, axis=2):
    """Two heads become six. On axis 2 the copies lie side by side, and on axis 1 they alternate."""
    batch, length = g.size(x, 0), g.size(x, 2)
    lead = (2, 3) if axis == 2 else (3, 2)
    spread = g.Expand(g.unsqueeze(x, axis), g.sizes(batch, *lead, length, 4))
    return g.reshape(spread, batch, 6, length, 4)


def tiled(g, x):
    return g.reshape(g.Tile(g.unsqueeze(x, 2), [1, 1, 3, 1, 1]), 0, 6, -1, 4)


def grouped(g, repeat_keys, repeat_values, mask=None):
    key, value = repeat_keys(g, g.input("B", 2, "L", 4)), repeat_values(g, g.input("B", 2, "L", 4))
    scores = scores_of(g, g.input("B", 6, "S", 4), key)
    return g.Softmax(scores + g.input(*mask) if mask else scores) @ value


@every_target
@pytest.mark.parametrize("mask", [None, ("B", 1, 1, "L"), (6, "S", "L"), ("S", "L")], ids=str)
@cases(expand=expanded, tile=tiled)
def test_shared_heads_are_not_repeated(case, mask, target):
    g = Graph()
    blocks = [grouped(g, case, case, mask) for _ in range(2)]
    check(g, blocks, "grouped-heads", {"Softmax": 0}, target=target)


@cases(
    alternating=(lambda g, x: expanded(g, x, 1),) * 2,
    tiled_whole=(lambda g, x: g.Tile(x, [1, 3, 1, 1]),) * 2,
    values_alternate=(expanded, lambda g, x: expanded(g, x, 1)),
)
def test_other_repetitions_stay(case):
    g = Graph()
    check(g, grouped(g, *case), "grouped-heads")


@every_target
@cases(own_heads=(2, lambda g, x: x), shared_heads=(6, expanded))
def test_caches(case, target):
    (heads, repeat), g = case, Graph()
    query = g.input("B", heads, "S", 4)
    cache = [g.Concat(g.input("B", 2, "P", 4), g.input("B", 2, "S", 4), axis=2) for _ in range(2)]
    total = g.size(cache[0], 2)
    later = g.Greater(
        g.Range(0, total, 1), g.unsqueeze(g.Range(total - g.size(query, 2), total, 1), 1)
    )
    scores = scores_of(g, query, repeat(g, cache[0])) + g.Where(later, -1e9, 0.0)
    y = g.Softmax(scores) @ repeat(g, cache[1])
    ops = {"Softmax": 0, "ms.FusedAttention": 0}
    check(g, [y, *cache], "attention", ops, sizes=PREFILL_AND_DECODE, target=target)


@every_target
@cases(
    unmasked=lambda g, s: s,
    shared_mask=lambda g, s: s + g.input("S", "S"),
    folded_mask=lambda g, s: s + g.reshape(g.input("B", 2, 1, "S"), -1, 1, g.size(s, 2)),
)
def test_heads_come_out_of_the_batch(case, target):
    g = Graph()
    source = g.input("B", 2, "S", 4)
    inputs = [source, g.Sin(source), g.Cos(source)]
    query, key, value = (g.reshape(x, -1, g.size(x, 2), 4) for x in inputs)
    y = g.Softmax(case(g, query @ g.transpose(key, 0, 2, 1))) @ value
    second = g.Softmax(scores_of(g, source, source)) @ source
    check(g, [y, second], "heads-in-batch", {"Softmax": 0}, target=target)
