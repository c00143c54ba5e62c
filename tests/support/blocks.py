"""The usual spellings of the blocks that several test files build on."""

import math

import numpy as np
import pytest

from tests.support.judge import TARGETS

LOWEST = float(np.finfo(np.float32).min)
HEADS_FIRST = (0, 2, 1, 3)

every_target = pytest.mark.parametrize("target", TARGETS)


def cases(**named):
    """Run a test once for each keyword, whose value it gets as `case`."""
    return pytest.mark.parametrize("case", named.values(), ids=named)


def normalised(g, x, *axes, epsilon=1e-5):
    centred = x - g.mean(x, *axes)
    return centred / g.Sqrt(g.mean(centred**2.0, *axes) + epsilon)


def layer_norm(g, x, width=8):
    return normalised(g, x) * g.weight(width, mean=1) + g.weight(width)


def rms_norm(g, x, width=8):
    return x / g.Sqrt(g.mean(x**2.0) + 1e-5) * g.weight(width, mean=1)


def group_norm(g, x, channels=8, groups=2):
    """Over an image, as PyTorch exports it."""
    y = g.InstanceNormalization(g.reshape(x, 0, groups, -1), np.ones(groups), np.zeros(groups))
    return g.Reshape(y, g.Shape(x)) * g.weight(channels, 1, 1, mean=1) + g.weight(channels, 1, 1)


def gelu(g, x):
    return x * (g.Erf(x / math.sqrt(2)) + 1.0) * 0.5


def dense(g, x, rows=8, columns=8):
    return x @ g.weight(rows, columns) + g.weight(columns)


def scores_of(g, query, key):
    return query @ g.transpose(key, 0, 1, 3, 2) * 0.5


def added_padding(g, mask, fill=LOWEST):
    return (1.0 - g.cast(g.unsqueeze(mask, 1, 2))) * fill


def self_attention(g, x, masked=lambda scores: scores):
    """Two heads over hidden states of width 8."""
    query, key, value = (
        g.transpose(g.reshape(dense(g, x), 0, 0, 2, 4), *HEADS_FIRST) for _ in range(3)
    )
    attended = g.Softmax(masked(scores_of(g, query, key)), axis=-1) @ value
    return dense(g, g.reshape(g.transpose(attended, *HEADS_FIRST), 0, 0, 8))


def encoder_layer(g, x, masked=lambda scores: scores):
    x = layer_norm(g, x + self_attention(g, x, masked))
    return layer_norm(g, x + dense(g, gelu(g, dense(g, x, 8, 16)), 16, 8))


def with_special_values(rng, shape):
    data = rng.standard_normal(shape)
    data.flat[:3] = (np.nan, np.inf, -np.inf)[: data.size]
    return data
