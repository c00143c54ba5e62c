"""Layout chains, shape arithmetic, casts, needless work, and heads that read few positions."""

import math

import numpy as np

from tests.support.graphs import END


def _target(g, x, axes):
    """The shape of `axes`, each a list of factors. A name stands for an axis of `x`."""
    dims = []
    for factors in axes:
        dim = math.prod(factor for factor in factors if isinstance(factor, int))
        for name in (factor for factor in factors if isinstance(factor, str)):
            size = g.size(x, g.shape.index(name))
            dim = size if dim == 1 else size * dim
        dims.append(dim)
    if g.chance(0.4):
        dims[g.random.randint(0, len(dims) - 1)] = -1
    return dims


def layout_chain(g, x):
    """Returns a tensor of any shape."""
    y, axes = x, [[g.batch], [g.length], [2, g.width // 2]]
    for _ in range(g.random.randint(2, 6)):
        step = g.pick("transpose", "transpose", "reshape", "reshape", "one", "flatten", "unary")
        if step == "transpose":
            order = g.shuffled(range(len(axes)))
            y, axes = g.transpose(y, *order), [axes[axis] for axis in order]
        elif step == "reshape":
            factors, axes = [factor for each in axes for factor in each], [[]]
            for factor in factors:
                axes[-1].append(factor)
                axes += [] if g.chance(0.4) else [[]]
            y = g.reshape(y, *_target(g, x, axes))
        elif step == "one" and [] in axes[1:]:
            y = g.squeeze(y, axes.index([]))
            axes.remove([])
        elif step == "one":
            axis = g.random.randint(0, len(axes))
            y, axes = g.unsqueeze(y, axis), [*axes[:axis], [], *axes[axis:]]
        elif step == "flatten":
            axis = g.random.randint(0, len(axes))
            y = g.Flatten(y, axis=axis)
            axes = [[f for each in part for f in each] for part in (axes[:axis], axes[axis:])]
        else:
            y = g.either(lambda y=y: g.Tanh(y), lambda y=y: y * 0.5)
    return y


def layout(g, x):
    return g.Reshape(layout_chain(g, x), g.Shape(x))


def integer(g, x, depth=3):
    """A scalar that the sizes of `x` decide. It may be negative."""
    if not depth or g.chance(0.25):
        return g.either(
            lambda: g.size(x, g.pick(0, 1, 1, 2, -2)),
            lambda: g.size(x, 1),
            lambda: g.const(g.pick(0, 1, 2, 3, -1, -2)),
            lambda: g.size(_sliced(g, x), 1),
        )
    a, b = integer(g, x, depth - 1), integer(g, x, depth - 1)
    choices = [
        lambda: g.op(g.pick("Add", "Sub", "Mul"), a, b),
        lambda: g.op(g.pick("Div", "Div", "Mod"), a, g.pick(2, 3, -2, g.size(x, 0))),
        lambda: g.Where(g.op(g.pick("Less", "Equal", "Greater"), a, b), a, b + 1),
        lambda: g.cast(g.cast(a, g.pick(np.int32, bool, np.float32)), np.int64),
        lambda: g.size(g.Range(a, b, g.pick(1, 2, -1)), 0),
    ]
    if g.opset >= 12:
        choices.append(lambda: g.op(g.pick("Min", "Max"), a, b))
    return g.either(*choices)


def _sliced(g, x):
    start, end = g.pick(0, 0, 1, -1, -2, 2), g.pick(END, END, 1, 3, -1, 512, -END)
    return g.slice(x, 1, start, end, g.pick(1, 1, 1, 2, -1))


def shape_arithmetic(g, x):
    """Returns a tensor of any shape."""
    return g.either(
        lambda: integer(g, x),
        lambda: g.Shape(g.slice(x, 1, *(g.sizes(integer(g, x, 2)) for _ in range(2)))),
        lambda: g.Shape(g.Concat(x, _sliced(g, x), axis=1)),
        lambda: g.ConstantOfShape(g.sizes(g.Abs(integer(g, x, 1)), 2)) + np.float32(1),
        lambda: g.Shape(g.pad(x, [0, g.pick(0, 2), 0, 0, 1, 0])),
    )


def casts(g, x):
    for _ in range(g.pick(1, 2)):
        # Rounding to a narrower type would turn the last digit of an input into a large step.
        x = g.cast(x, g.pick(np.float64, g.dtype, np.float64 if g.is_double else np.float32))
    return g.cast(x)


def needless(g, x):
    shape = g.Shape(x)
    return g.either(
        lambda: g.Identity(x),
        lambda: g.Dropout(x) if not g.is_double else x,
        lambda: g.Expand(x, g.pick(shape, [1], [1, 1, g.width])),
        lambda: g.Expand(x, g.Where(g.Equal(shape, -1), 1, shape)),
        lambda: g.slice(x, g.pick(0, 1, 2), 0, g.pick(END, 512)),
        lambda: g.slice(x, g.pick(0, 1, 2), -1, -END, -1),
        lambda: g.op(g.pick("Add", "Sub", "Mul"), *g.shuffled([x, g.pick(0.0, 1.0)])),
        lambda: g.plus(x, np.zeros(g.width)),
        lambda: g.times(x, g.Expand(g.weight(g.width), shape)),
        lambda: g.plus(x, g.cast(g.ConstantOfShape(shape))),
        lambda: g.Tanh(x) * g.Tanh(x),
        lambda: g.Concat(*g.split(x, 2, 1, g.width - 1), axis=2),
        lambda: g.Tile(x, [1, 1, 1]),
        lambda: g.plus(x, g.Transpose(g.weight(g.width, 1) * 2.0)),
        lambda: g.times(x, g.unsqueeze(g.cast(g.padding), 2)),
        lambda: g.plus(x, g.slice(g.weight(1, 16, g.width), 1, 0, g.sizes(g.size(x, 1)))),
        lambda: g.op("opaque.Tanh", x),
    )


def head(g, x):
    """Returns a tensor of any shape."""

    def masked_mean():
        real = g.unsqueeze(g.cast(g.padding), 2)
        real = g.Expand(real, g.Shape(x)) if g.chance(0.5) else real
        return g.reduce("Sum", x * real, 1) / g.Max(g.reduce("Sum", real, 1), 1e-3)

    return g.either(
        lambda: g.Gather(x, g.pick(0, 0, -1, [0], [-1, 0], [[0]]), axis=g.pick(1, 1, 1, 0, 2)),
        lambda: g.dense(g.Gather(x, 0, axis=1), g.width, 3),
        lambda: g.Gather(x, 0, axis=1) + g.Gather(x, -1, axis=1),
        lambda: _sliced(g, x),
        lambda: g.slice(x, g.pick(0, 1, 2), 0, 1),
        masked_mean,
        lambda: g.Where(g.cast(g.unsqueeze(g.padding, 2), bool), x, 0.0),
        lambda: g.unsqueeze(g.cast(g.padding), 1) @ x,
        lambda: g.Softmax(x, axis=g.pick(0, 1, 2)),
    )
