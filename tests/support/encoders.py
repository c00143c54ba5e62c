"""Padded encoders on token ids, in the spellings that exporters write."""

import numpy as np

from tests.support.blocks import HEADS_FIRST, LOWEST, added_padding, dense, layer_norm, scores_of
from tests.support.graphs import END


def stretched(g, mask):
    """[batch, 1, queries, keys], as transformers makes it."""
    return g.Expand(g.unsqueeze(mask, 1, 2), g.sizes(1, 1, g.size(mask, 1), 1))


def hidden_unless(g, keep, fill=LOWEST):
    return g.Where(g.cast(keep, bool), 0.0, fill)


def distances(g, mask):
    """[queries, keys], how far each key lies before its query."""
    positions = g.Range(0, g.size(mask, 1), 1)
    return g.unsqueeze(positions, 1) - positions


def inverted_and_filled(g, mask):
    inverted = 1.0 - g.cast(stretched(g, mask))
    return g.Where(g.cast(inverted, bool), LOWEST, inverted)


def causal(g, mask):
    seen = g.Not(g.Less(distances(g, mask), 0))
    return hidden_unless(g, g.And(g.cast(g.unsqueeze(mask, 1, 2), bool), seen))


def in_a_window(g, mask):
    near = g.Less(g.Abs(distances(g, mask)), 2)
    return hidden_unless(g, g.And(g.cast(g.unsqueeze(mask, 1, 2), bool), near))


def slopes(g, mask):
    return g.cast(g.Abs(distances(g, mask))) * np.array([-0.5, -0.125]).reshape(2, 1, 1)


def with_position_bias(g, mask):
    return added_padding(g, mask) + slopes(g, mask)


KEY_MASKS = {
    "added": added_padding,
    "a_billion": lambda g, mask: added_padding(g, mask, -1e9),
    "ten_thousand": lambda g, mask: added_padding(g, mask, -1e4),
    "infinite": lambda g, mask: hidden_unless(g, g.unsqueeze(mask, 1, 2), -np.inf),
    "stretched": lambda g, mask: hidden_unless(g, stretched(g, mask)),
    "stretched_and_infinite": lambda g, mask: hidden_unless(g, stretched(g, mask), -np.inf),
    "inverted_and_filled": inverted_and_filled,
}
BIASED_MASKS = {each.__name__: each for each in (causal, in_a_window, with_position_bias)}


def heads(g, x, count=2):
    return g.transpose(g.reshape(dense(g, x, 8, 4 * count), 0, 0, count, 4), *HEADS_FIRST)


def plain(g, x, bias):
    return g.Softmax(scores_of(g, heads(g, x), heads(g, x)) + bias, axis=-1) @ heads(g, x)


def guarded(g, x, bias):
    weights = g.Softmax(scores_of(g, heads(g, x), heads(g, x)) + bias, axis=-1)
    return g.Where(g.IsNaN(weights), 0.0, weights) @ heads(g, x)


def rotary(g, x, bias):
    angles = g.unsqueeze(g.cast(g.Range(0, g.size(x, 1), 1)), 1) * np.array([1.0, 0.1] * 2)

    def turned(y):
        halves = g.Concat(-g.slice(y, 3, 2, END), g.slice(y, 3, 0, 2), axis=-1)
        return y * g.Cos(angles) + halves * g.Sin(angles)

    scores = scores_of(g, turned(heads(g, x)), turned(heads(g, x)))
    return g.Softmax(scores + bias, axis=-1) @ heads(g, x)


def grouped(g, x, bias):
    key, value = (g.Expand(heads(g, x, 1), [1, 2, 1, 1]) for _ in range(2))
    return g.Softmax(scores_of(g, heads(g, x), key) + bias, axis=-1) @ value


def masked_mean(g, x, mask):
    real = g.unsqueeze(g.cast(mask), 2)
    return g.reduce("Sum", x * real, 1) / g.Max(g.reduce("Sum", real, 1), 1e-3)


def encoder(g, bias_of=added_padding, attend=plain, head=masked_mean, shape=("B", "S"), **mask):
    """Two layers with two heads of 4."""
    ids = g.input(*shape, dtype=np.int64, fill=lambda rng, sizes: rng.integers(0, 12, sizes))
    mask = g.input(*shape, **mask) if mask else g.mask(*shape)
    x, bias = layer_norm(g, g.Gather(g.weight(12, 8, spread=1), ids)), bias_of(g, mask)
    for _ in range(2):
        merged = g.reshape(g.transpose(attend(g, x, bias), *HEADS_FIRST), 0, 0, 8)
        x = layer_norm(g, x + dense(g, merged))
    return head(g, x, mask)
