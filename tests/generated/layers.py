"""Norms, activations, products and convolutions in random spellings."""

import math

import numpy as np


def _mean(g, x, axis):
    axis = g.near(axis, 1, 0)
    axis = g.pick(axis, axis % 3)
    return g.either(
        lambda: g.mean(x, axis),
        lambda: g.mean(x, axis),
        lambda: g.unsqueeze(g.mean(x, axis, keepdims=0), axis),
        lambda: g.reduce("Sum", x, axis) * (1 / g.width),
    )


def _parameter(g, axis, mean):
    own = (g.width,) if axis == -1 else (g.width, 1)
    return g.weight(*g.near(g.pick(own, (1,) * (3 - len(own)) + own), (), (1,)), mean=mean)


def _layer_norm(g, x, axis):
    mean = _mean(g, x, axis)
    centred = g.minus(x, mean)
    variance = g.either(
        lambda: g.mean(g.square(centred), axis),
        lambda: _mean(g, g.square(x - mean), axis),
        lambda: g.Max(g.mean(g.square(x), axis) - g.square(mean), 0.0),
    )
    radicand = g.plus(variance, g.pick(1e-2, 1e-3, 1e-3 if g.dtype == np.float16 else 1e-5))
    scale, bias = _parameter(g, axis, 1.0), _parameter(g, axis, 0.0)
    if g.chance(0.2):
        factor = g.times(g.inverse_root(radicand), scale)
        return g.plus(g.times(x, factor), bias - g.times(mean, factor))
    y = g.over_root(g.near(centred, x), radicand)
    y = g.times(y, scale) if g.chance(0.8) else y
    return g.plus(y, bias) if g.chance(0.7) else y


def _rms_norm(g, x, axis):
    if g.dtype == np.float16 and g.chance(0.7):
        wide = g.cast(x, np.float32)
        power = g.mean(wide * wide, axis) + np.float32(1e-5)
        y = g.cast(wide / g.Sqrt(power))
    else:
        y = g.over_root(x, g.plus(g.mean(g.square(x), g.near(axis, 0, 1)), g.pick(1e-2, 1e-4)))
    return g.times(y, _parameter(g, axis, 1.0)) if g.chance(0.8) else y


def norm(g, x):
    if g.opset >= 17 and g.chance(0.15):
        return g.LayerNormalization(x, g.weight(g.width, mean=1), g.weight(g.width), epsilon=1e-3)
    build = g.pick(_layer_norm, _layer_norm, _rms_norm)
    if g.chance(0.2):
        return g.transpose(build(g, g.transpose(x, 0, 2, 1), 1), 0, 2, 1)
    return build(g, x, -1)


def _gated(g, x, gate):
    return g.either(
        lambda: g.times(g.number(0.5), x, g.plus(gate, g.number(1))),
        lambda: g.times(x, g.plus(g.scaled(gate, 0.5), g.number(0.5))),
        lambda: g.scaled(g.plus(x, g.times(x, gate)), 0.5),
    )


def _tanh_gelu(g, x):
    inner = g.either(
        lambda: g.plus(x, g.scaled(x**3.0, 0.044715)),
        lambda: g.plus(x, g.times(x, x, x, g.number(0.044715))),
        lambda: g.times(x, g.plus(g.scaled(g.square(x), 0.044715), g.number(1))),
    )
    return _gated(g, x, g.Tanh(g.scaled(inner, math.sqrt(2 / math.pi))))


def activation(g, x):
    """This works on rank 3 and above."""
    choices = [
        lambda: _tanh_gelu(g, x),
        lambda: g.times(x, g.Sigmoid(g.near(x, g.Abs(x)))),
        lambda: g.times(x, g.Sigmoid(g.scaled(x, g.pick(1.702, 1.0, -0.5)))),
        lambda: g.op(g.pick("Tanh", "Sigmoid"), x),
        lambda: g.scaled(g.Exp(g.Tanh(x)) - g.pick(x, 1.0), 0.3),
    ]
    if not g.is_double:
        choices += [
            lambda: g.Relu(x),
            lambda: _gated(g, x, g.Erf(g.scaled(x, math.sqrt(0.5)))),
            lambda: _gated(g, x, g.Erf(g.scaled(x, math.sqrt(0.5)))),
            lambda: g.times(x, g.HardSigmoid(x, alpha=g.near(1 / 6, 0.2))),
            lambda: g.scaled(g.times(x, g.clip(g.plus(x, g.number(3)), 0.0, 6.0)), 1 / 6),
            lambda: g.either(lambda: g.LeakyRelu(x, alpha=0.2), lambda: g.clip(x, -0.5, 1.0)),
        ]
    if g.opset >= 20 and not g.is_double:
        choices.append(lambda: g.Gelu(x, approximate=g.pick("none", "tanh")))
    return g.either(*choices)


def _gemm(g, x):
    rows, width = g.reshape(x, -1, g.width), g.width
    flip = g.chance(0.15)
    settings = {
        "alpha": g.pick(1.0, 1.0, 0.5),
        "beta": g.pick(1.0, 1.0, 2.0),
        "transB": g.pick(0, 1),
    }
    bias = g.pick([], [g.weight(width)], [g.weight(1, width)], [g.weight()], [rows])
    y = g.Gemm(
        g.Transpose(rows) if flip else rows, g.weight(width, width), *bias, transA=flip, **settings
    )
    for _ in range(g.pick(0, 1, 2)):
        y = g.op(g.pick("Add", "Mul", "Sub"), *g.shuffled([y, g.weight(width)]))
    y = _batch_norm(g, y, width) if g.chance(0.2) else y
    y = g.op(g.pick("Tanh", "Sigmoid", "Abs" if g.is_double else "Relu"), y) if g.chance(0.5) else y
    return g.either(
        lambda: g.Reshape(y, g.Shape(x)), lambda: g.reshape(y, g.dim(x, 0), g.dim(x, 1), width)
    )


def product(g, x):
    width = g.width
    if g.chance(0.35):
        return _gemm(g, x)
    if g.opset >= 12 and g.chance(0.2):
        equation = g.pick("bsh,hd->bsd", "bsh,dh->bsd", "...h,hd->...d", "bsh,hh->bsh")
        y = g.Einsum(x, g.weight(width, width), equation=equation)
    else:
        y = x @ g.weight(*g.pick((), (), (1,)), width, width)
    bias = g.pick((width,), (width,), (1, 1, width), (1,), ())
    y = g.plus(y, g.near(g.weight(*bias), x))
    y = g.times(y, g.weight(*g.pick((width,), ()))) if g.chance(0.2) else y
    return activation(g, y) if g.chance(0.7) else y


def _batch_norm(g, x, channels):
    variance = g.rng.uniform(0.5, 2, channels)
    statistics = g.weight(channels, mean=1), g.weight(channels), g.weight(channels), variance
    return g.BatchNormalization(x, *statistics, epsilon=g.pick(1e-5, 0.1))


def _per_channel(g, x, rank):
    shape = g.pick((g.width, *[1] * (rank - 2)), (1, g.width, *[1] * (rank - 2)), (), (1,))
    op, constant = g.pick("Mul", "Add", "Sub", "Div"), g.weight(*shape, mean=1.2, spread=0.2)
    return g.op(op, *([x, constant] if op == "Div" else g.shuffled([x, constant])))


def convolution(g, x):
    if g.is_double:
        return product(g, x)
    rank, width, group = g.pick(3, 4), g.width, g.pick(1, 1, 2, g.width)
    y = g.transpose(x, 0, 2, 1)
    y = g.unsqueeze(y, 3) if rank == 4 else y
    steps = [
        lambda y: _per_channel(g, y, rank),
        lambda y: _batch_norm(g, y, width),
        lambda y: _per_channel(g, y, rank),
    ]
    y = g.pick(*steps)(y) if g.chance(0.4) else y

    def along_length(before, after, lead=0):
        return [*[0] * lead, before, *[0] * (rank - 3), *[0] * lead, after, *[0] * (rank - 3)]

    # Between them, the Pad and the convolution keep the length.
    kernel, dilation, transposed = g.pick(1, 2, 3), g.pick(1, 1, 2), g.chance(0.25)
    reach = (kernel - 1) * dilation
    outside = [g.random.randint(0, reach // 2) if g.chance(0.5) else 0 for _ in range(2)]
    if any(outside):
        y = g.pad(y, along_length(*outside, lead=2), g.near(0.0, 1.0), g.near("constant", "edge"))
    inside = reach + sum(outside) if transposed else reach - sum(outside)
    before = g.random.randint(0, inside)
    settings = {"pads": along_length(before, inside - before)}
    if not transposed and not inside:
        settings = g.pick({}, {"auto_pad": "VALID"})
    elif not transposed and not any(outside) and dilation == 1 and g.chance(0.3):
        settings = {"auto_pad": g.pick("SAME_UPPER", "SAME_LOWER")}
    weight = g.weight(width, width // group, kernel, *[1] * (rank - 3), spread=0.3)
    y = g.op(
        "ConvTranspose" if transposed else "Conv",
        *(y, weight, *g.pick([], [g.weight(width)])),
        group=group,
        dilations=[dilation, 1][: rank - 2],
        **settings,
    )
    for _ in range(g.pick(0, 1, 2)):
        y = g.pick(*steps)(y)
    y = activation(g, y) if g.chance(0.6) else y
    return g.transpose(g.squeeze(y, 3) if rank == 4 else y, 0, 2, 1)
