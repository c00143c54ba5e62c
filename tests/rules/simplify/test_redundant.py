import numpy as np

from tests.support.blocks import cases, with_special_values
from tests.support.check import check
from tests.support.graphs import END, Graph


@cases(
    Identity=lambda g, x: g.Identity(x),
    Cast=lambda g, x: g.cast(x),
    CastLike=lambda g, x: g.CastLike(x, g.input(1)),
    Dropout=lambda g, x: g.Dropout(x, 0.5, np.array(False)),
    Expand=lambda g, x: g.Expand(x, g.Shape(x)),
    Slice=lambda g, x: g.slice(x, 0, 0, END),
    Pad=lambda g, x: g.pad(x, [0] * 4),
    Tile=lambda g, x: g.Tile(x, [1, 1]),
    Concat=lambda g, x: g.Concat(x, axis=0),
)
def test_no_ops_go(case):
    g = Graph()
    _, report = check(g, g.Sin(case(g, g.input("B", 4))), "no-op", {"Sin": 1})
    assert report.after.nodes == 1


@cases(
    reversal=lambda g, x: g.slice(x, 1, -1, -END, -1),
    slice_with_a_limit=lambda g, x: g.slice(x, 0, 0, 2),
    expand_of_a_possible_one=lambda g, x: g.Expand(g.input("M", 4), g.sizes(g.size(x, 0), 4)),
    expand_to_a_higher_rank=lambda g, x: g.Expand(x, [1, 1, 1]),
    shift_by_padding=lambda g, x: g.pad(x, [0, 1, 0, -1]),
    training_dropout=lambda g, x: g.Dropout(x, 0.5, np.array(True), seed=1),
    read_dropout_mask=lambda g, x: g.cast(g.Dropout(x, outputs=2)[1]),
)
def test_no_op_near_misses(case):
    g = Graph()
    sizes = [{"B": 3, "M": 1}, {"B": 1, "M": 1}]
    check(g, g.Sin(case(g, g.input("B", 4))), "no-op", sizes=sizes)


def test_outputs_keep_their_names_when_they_hold_one_value():
    g = Graph()
    x = g.input("B", 4)
    y = g.Sin(x)
    outputs = [g.Identity(x), g.cast(y), y, g.Dropout(y), g.Sin(x)]
    check(g, outputs, None, {"Sin": 1, "Cast": 0, "Dropout": 0})


@cases(
    add=lambda g, x: 0.0 + x,
    sub=lambda g, x: x - np.zeros(4),
    mul=lambda g, x: x * np.ones((1, 4)),
    div=lambda g, x: x / 1.0,
    pow=lambda g, x: x**1.0,
    computed_zeros=lambda g, x: x + g.ConstantOfShape(g.Shape(x)),
)
def test_neutral_operands_go(case):
    g = Graph()
    _, report = check(g, g.Sin(case(g, g.input("B", 4))), "neutral-operand", {"Sin": 1})
    assert report.after.nodes == 1


@cases(
    negation=lambda g, x: 0.0 - x,
    reciprocal=lambda g, x: 1.0 / x,
    nearly_one=lambda g, x: x * 1.0001,
    higher_rank=lambda g, x: x + np.zeros((1, 1, 1)),
    widening=lambda g, x: g.slice(x, 1, 0, 1) * np.ones(4),
    zero_times_anything=lambda g, x: g.input(4) + x * 0.0,
    zero_times_infinity=lambda g, x: g.input(4) + g.Where(g.Less(x, 0.0), np.inf, 1.0) * 0.0,
    overridable=lambda g, x: x * g.overridable(1.0),
)
def test_neutral_operand_near_misses(case):
    g = Graph()
    check(g, g.Sin(case(g, g.input("B", 4, fill=with_special_values))), "neutral-operand")


def cast_twice(g, types):
    x = g.input(9, dtype=types[0], fill=lambda rng, shape: (rng.random(shape) * 250 - 125).round(2))
    return g.cast(g.cast(x, types[1]), types[2])


@cases(
    wider_float=(np.float16, np.float64, np.float32),
    wider_integer=(np.int8, np.int64, np.float32),
    truth=(bool, np.int32, np.float32),
)
def test_a_cast_that_loses_nothing_goes(case):
    g = Graph()
    check(g, cast_twice(g, case), "cast-chain", {"Cast": 1})


@cases(
    narrower_float=(np.float32, np.float16, np.float32),
    truncation=(np.float32, np.int32, np.float32),
    sign=(np.int8, np.uint8, np.float32),
    truth=(np.int32, bool, np.float32),
    integer_in_a_float=(np.int64, np.float16, np.int64),
)
def test_a_cast_that_loses_something_stays(case):
    g = Graph()
    check(g, cast_twice(g, case), "cast-chain")


def test_an_expand_goes_where_its_reader_broadcasts():
    g = Graph()
    x = g.input("B", "S", 4)
    check(g, x * g.Expand(g.input("B", 1, 1), g.Shape(x)), "implicit-broadcast", {"Expand": 0})


def test_one_of_two_expands_must_stay():
    g = Graph()
    a, b = (g.Expand(g.input(1, 4), [3, 4]) for _ in range(2))
    check(g, a + b, "implicit-broadcast", {"Expand": 1})


def test_equal_work_is_done_once():
    g = Graph()
    x = g.input("B", 4)
    check(g, g.Sin(x * 2.0) - g.Cos(x * 2.0), "common-subexpression", {"Mul": 1})


@cases(
    attributes=lambda g, x: [g.LeakyRelu(x, alpha=0.1), g.LeakyRelu(x, alpha=0.2)],
    operand_order=lambda g, x: [x - (y := g.input(4)), y - x],
    signs_of_zero=lambda g, x: [x / 0.0, x / -0.0],
    constants_of_other_shapes=lambda g, x: [x * np.full((1, 1, 1), 2.0), x * 2.0],
    numbers_of_outputs=lambda g, x: [g.Split(x, axis=1, outputs=n)[0] for n in (2, 4)],
    random=lambda g, x: [g.RandomNormalLike(x, seed=1.0) for _ in range(2)],
    opaque=lambda g, x: [g.op("opaque.Sin", x) for _ in range(2)],
)
def test_work_that_only_looks_equal_stays(case):
    g = Graph()
    check(g, [g.Atan(y) for y in case(g, g.input("B", 4))], "common-subexpression")
