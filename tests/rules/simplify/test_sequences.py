import numpy as np
import pytest

from tests.support.blocks import cases
from tests.support.check import check, op_counts
from tests.support.graphs import Graph


def ends(g, sequence):
    return g.Concat(g.SequenceAt(sequence, 0), g.Neg(g.SequenceAt(sequence, -1)), axis=-1)


@pytest.mark.parametrize("opset", [11, 18])
@cases(
    equal_pieces=lambda g, x: ends(g, g.SplitToSequence(x, 3, axis=1)),
    shorter_last=lambda g, x: ends(g, g.SplitToSequence(x, 4, axis=-1)),
    listed_sizes=lambda g, x: ends(g, g.SplitToSequence(x, np.int32([1, 2, 3]), axis=1)),
    unbound=lambda g, x: ends(g, g.SplitToSequence(x, axis=1, keepdims=0)),
    constructed=lambda g, x: ends(g, g.SequenceConstruct(x, g.Sin(x), g.Cos(x))),
    appended=lambda g, x: ends(g, g.SequenceInsert(g.SequenceInsert(g.SequenceEmpty(), x), -x)),
    inserted=lambda g, x: ends(g, g.SequenceInsert(g.SequenceConstruct(x, -x), g.Sin(x), -2)),
    erased=lambda g, x: ends(g, g.SequenceErase(g.SplitToSequence(x, 2, axis=1), 0)),
    stacked=lambda g, x: g.ConcatFromSequence(g.SequenceConstruct(x, -x), axis=-1, new_axis=1),
    counted=lambda g, x: x * g.cast(g.SequenceLength(g.SplitToSequence(x, 4, axis=1))),
)
def test_no_sequence_is_left(case, opset):
    g = Graph(opset)
    model, _ = check(g, case(g, g.input("B", 6)), "known-sequence", {})
    assert [op for op in op_counts(model) if "Sequence" in op] == []


def test_a_long_sequence_that_is_read_as_it_grows():
    g = Graph()
    sequence = g.SequenceConstruct(g.input("B", 6))
    for step in range(80):
        latest = g.Sin(g.SequenceAt(sequence, -1)) + g.SequenceAt(sequence, step // 2)
        sequence = g.SequenceInsert(sequence, g.Tanh(latest))
    check(g, ends(g, sequence), "known-sequence", {"SequenceAt": 0, "SequenceInsert": 0})


def test_computed_sizes_of_a_known_number_of_pieces():
    g = Graph()
    x = g.input("S", 6)
    pieces = g.SplitToSequence(x, g.sizes(g.size(x, 0) - 1, 1))
    check(g, g.SequenceAt(pieces, 1), "known-sequence", {"Split": 1, "SequenceAt": 0})


@cases(
    disputed_rank=lambda g, x: g.SequenceAt(g.SplitToSequence(x, 1, axis=1, keepdims=0), 0),
    unknown_count=lambda g, x: g.SequenceAt(g.SplitToSequence(x, 2), -1),
    fed_position=lambda g, x: g.SequenceAt(g.SequenceConstruct(x, -x), g.Mod(g.size(x, 0), 2)),
    fed_insertion=lambda g, x: ends(
        g, g.SequenceInsert(g.SequenceConstruct(x), -x, g.Min(g.size(x, 0) - 1, 1))
    ),
)
def test_near_misses(case):
    g = Graph()
    check(g, case(g, g.input("B", 6)), "known-sequence")
