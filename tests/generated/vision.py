"""Transposes around random work, and the other spellings that vision exporters write."""

import numpy as np

from tests.generated import layers
from tests.support.graphs import END


class _Image:
    """Hidden states as [batch, length, 2, width / 2], with the axes in some order."""

    def __init__(self, g, value, order=(0, 1, 2, 3)):
        self.g, self.value, self.order = g, value, tuple(order)

    def to(self, order):
        if tuple(order) == self.order:
            return self
        moved = self.g.transpose(self.value, *map(self.order.index, order))
        return _Image(self.g, moved, order)

    def like(self, value):
        return _Image(self.g, value, self.order)

    def axis(self, which):
        return self.order.index(which) - self.g.pick(0, 4)

    def listed(self, numbers, others):
        return [numbers.get(which, others) for which in self.order]


def _parameter(g, image):
    sizes = image.listed(g.pick({3: g.width // 2}, {2: 2}, {2: 2, 3: g.width // 2}, {}), 1)
    while sizes[:1] == [1] and g.chance(0.6):
        del sizes[0]
    return g.input(*sizes) if g.chance(0.15) else g.weight(*sizes, mean=0.5)


def _pooled(g, image):
    axes = [image.axis(which) for which in g.pick([2], [3], [2, 3], [1, 2])]
    op = g.pick("Sum", "Mean", "L1") if image.order.index(1) not in [a % 4 for a in axes] else "Sum"
    if g.chance(0.5):
        return g.Tanh(g.reduce(op, image.value, *axes))
    return g.unsqueeze(g.reduce(op, image.value, *axes, keepdims=0), *sorted(a % 4 for a in axes))


def _padded(g, image):
    pads = [*image.listed({3: 1}, 0), *image.listed({2: g.pick(0, 1)}, 0)]
    y = g.pad(image.value, pads, 0.5, g.pick("constant", "constant", "edge"))
    return g.slice(g.slice(y, image.axis(3), 0, -1), image.axis(2), 0, 2)


def _resized(g, image):
    x, none = image.value, np.zeros(0, np.float32)
    if g.chance(0.5):
        y = g.Resize(x, none, np.float32(image.listed({3: 2}, 1)))
    else:
        sizes = g.cast(g.Shape(x), np.float32) * np.float32(image.listed({3: 2}, 1))
        y = g.Resize(x, none, none, g.cast(g.Floor(sizes), np.int64))
    return g.slice(y, image.axis(3), 0, g.width // 2)


def _quantized(g, image):
    scale, zero, settings = np.float32(1 / 16), np.int8(0), {}
    if g.opset >= 13 and g.chance(0.5):
        scale, zero, settings = np.float32([0.5, 1 / 16]), np.int8([0, 1]), {"axis": image.axis(2)}
    # Of signs, since rounding would turn the last digit of anything else into a step.
    source = _Image(g, g.Sign(g.input(g.batch, g.length, 2, g.width // 2))).to(image.order)
    integers = g.QuantizeLinear(source.value, scale, zero, **settings)
    return g.DequantizeLinear(integers, scale, zero, **settings) + image.value


def _step(g, image, earlier):
    x, other = image.value, lambda: g.pick(*earlier).to(image.order).value
    choices = [
        lambda: g.Tanh(x),
        lambda: g.op(g.pick("Add", "Mul", "Sub"), *g.shuffled([x, _parameter(g, image)])),
        lambda: g.op(g.pick("Add", "Mul", "Max"), *g.shuffled([x, other()])),
        lambda: g.plus(x, other()),
        lambda: g.times(x, _pooled(g, image)),
        lambda: g.Softmax(x, axis=image.axis(g.pick(1, 2, 3))),
        lambda: g.Concat(*g.split(x, axis := image.axis(2), 1, 1)[::-1], axis=axis),
        lambda: g.slice(g.Concat(x, other(), axis=(axis := image.axis(2))), axis, 1, 3),
        lambda: g.slice(g.Tile(x, image.listed({2: 2}, 1)), image.axis(2), 1, END, 2),
        lambda: g.Reshape(g.Flatten(x, axis=4), g.Shape(x)),
        lambda: _padded(g, image),
    ]
    if g.dtype == np.float32:
        choices += [lambda: _resized(g, image), lambda: _quantized(g, image)]
    return image.like(g.either(*choices))


def transposed_work(g, x):
    images = [_Image(g, g.Reshape(x, [0, 0, 2, g.width // 2]))]
    orders = [(0, 1, 2, 3), (0, 3, 1, 2), (0, 2, 3, 1), g.shuffled(range(4))]
    for _ in range(g.random.randint(2, 8)):
        image = g.pick(images[-1], images[-1], g.pick(*images))
        image = image.to(g.pick(*orders)) if g.chance(0.5) else image
        images.append(_step(g, image, images))
    return g.Reshape(images[-1].to(range(4)).value, [0, 0, g.width])


def clamps(g, x):
    for _ in range(g.pick(2, 2, 3)):
        bound = g.number(g.pick(-0.5, 0, 0.25, 1))
        choices = [lambda x=x, b=bound: g.op(g.pick("Min", "Max"), *g.shuffled([x, b]))]
        if not g.is_double:
            choices += [lambda x=x: g.Relu(x), lambda x=x: g.clip(x, g.pick(-1.0, 0.6), 0.5)]
        x = g.either(*choices)
    return x


def sequences(g, x):
    half = g.width // 2
    pieces = g.either(
        lambda: g.SplitToSequence(x, g.pick(half, [half, half]), axis=g.pick(2, -1)),
        lambda: g.SequenceConstruct(*g.split(x, 2, half, half)),
    )
    first = g.Tanh(g.SequenceAt(pieces, g.pick(0, 1, -1, -2)))
    pieces = g.SequenceErase(pieces, *g.pick([], [0], [-2]))
    return g.ConcatFromSequence(g.SequenceInsert(pieces, first, *g.pick([], [0], [-1])), axis=-1)


def scattered(g, x):
    rows = g.transpose(x, 2, 0, 1)
    order = g.near(np.arange(g.width), np.arange(g.width)[::-1], np.arange(g.width) - g.width)
    indices = g.pick(order[:, None], g.unsqueeze(g.Range(0, g.size(rows, 0), 1), 1))
    return g.transpose(g.ScatterND(rows, indices, g.Tanh(rows)), 1, 2, 0)


def padded_pool(g, x):
    if g.is_double:
        return clamps(g, x)
    before, own = g.pick(0, 1, 2), g.pick(0, 0, 1)
    own = min(own, 2 - before)
    fill, mode = g.pick(0.0, 0.0, -np.inf, 0.5), g.pick("constant", "constant", "edge")
    op = "MaxPool" if fill == -np.inf else g.pick("MaxPool", "AveragePool")
    settings = {"count_include_pad": g.pick(0, 1)} if op == "AveragePool" else {}
    y = g.pad(g.pick(x, g.Relu(x)), [0, 0, before, 0, 0, 2 - before - own], fill, mode)
    return g.op(op, y, kernel_shape=[3], pads=[0, own], **settings)


def group_norm(g, x):
    if g.is_double:
        return layers.norm(g, x)
    channels, groups = g.transpose(x, 0, 2, 1), g.pick(1, 2)
    if g.opset >= 21 and g.chance(0.4):
        parameters = g.weight(g.width, mean=1), g.weight(g.width)
        y = g.GroupNormalization(channels, *parameters, num_groups=groups, epsilon=0.1)
        return g.transpose(y, 0, 2, 1)
    y = g.Reshape(channels, [0, groups, -1])
    y = g.InstanceNormalization(y, g.weight(groups, mean=1), g.weight(groups), epsilon=0.1)
    y = g.Reshape(y, g.Shape(channels)) * g.weight(g.width, 1, mean=1) + g.weight(g.width, 1)
    return g.transpose(y, 0, 2, 1)


def channels_first_attention(g, x):
    query, key, value = (g.transpose(g.dense(x, g.width, g.width), 0, 2, 1) for _ in range(3))
    scores = g.scaled(g.transpose(query, 0, 2, 1) @ key, 0.25)
    if g.dtype == np.float32 and g.chance(0.5):
        places = g.Range(0, g.size(x, 1), 1)
        keep = g.cast(g.Less(places, g.unsqueeze(places, 1) + g.pick(1, 1, 0)))
        scores = g.times(scores, keep) - (1.0 - keep) * 1e4
    elif g.chance(0.3):
        scores = g.times(scores, g.input(*g.pick((g.length,), (g.length, 1))))
    weights = g.Softmax(scores, axis=2)
    return g.transpose(value @ g.transpose(weights, 0, 2, 1), 0, 2, 1)


def transposed_product(g, x):
    rows = g.reshape(x, -1, g.width) if g.chance(0.5) else x
    swapped = g.Transpose(rows) if rows is not x else g.transpose(x, 0, 2, 1)
    return x @ g.Tanh(swapped @ g.Tanh(rows))


BLOCKS = (
    *[transposed_work] * 14,
    *[clamps, sequences, scattered, padded_pool, group_norm, transposed_product] * 2,
    *[channels_first_attention, layers.convolution] * 3,
)
