"""Attention blocks with random heads, masks, guards, caches and rotary embeddings."""

import numpy as np

from tests.support.graphs import END

_HEADS_FIRST = (0, 2, 1, 3)


def _split_heads(g, y, x, heads, size):
    target = g.either(
        lambda: (0, 0, heads, size),
        lambda: (g.dim(x, 0), g.dim(x, 1), heads, size),
        lambda: (g.dim(x, 0), -1, heads, size),
        lambda: (g.dim(x, 0), g.dim(x, 1), -1, size),
    )
    return g.transpose(g.reshape(y, *target), *_HEADS_FIRST)


def _positions(g, x, axis):
    return g.Range(0, g.size(x, axis), 1)


def _rotary(g, x, size):
    """A function that turns queries or keys."""
    pairs = g.chance(0.4)
    angles = g.unsqueeze(g.cast(_positions(g, x, 1)), 1) * g.weight(size // 2)
    if pairs:
        angles = g.reshape(g.Concat(*[g.unsqueeze(angles, 2)] * 2, axis=2), -1, size)
    else:
        angles = g.Concat(angles, g.near(angles, -angles), axis=-1)
    cos, sin = g.Cos(angles), g.Sin(angles)
    if g.chance(0.5):
        cos, sin = g.unsqueeze(cos, 0, 1), g.unsqueeze(sin, 0, 1)

    def turn(y):
        if pairs:
            a, b = g.slice(y, 3, 0, END, 2), g.slice(y, -1, 1, END, 2)
            stacked = g.Concat(g.unsqueeze(-b, 4), g.unsqueeze(a, 4), axis=4)
            turned = g.reshape(stacked, 0, 0, 0, size)
        else:
            a, b = g.either(
                lambda: g.split(y, -1, size // 2, size // 2),
                lambda: (g.slice(y, 3, 0, size // 2), g.slice(y, 3, size // 2, END)),
            )
            turned = g.Concat(*g.near((-b, a), (b, -a), (-a, b)), axis=-1)
        return g.plus(g.times(y, cos), g.times(turned, sin))

    return turn


def _repeat_heads(g, y, shared, groups, size):
    batch, length = g.size(y, 0), g.size(y, 2)
    # On axis 1 the copies alternate, which is not what grouped heads mean.
    axis = g.near(2, 1)
    lead = (shared, groups) if axis == 2 else (groups, shared)
    spread = g.Expand(g.unsqueeze(y, axis), g.sizes(batch, *lead, length, size))
    return g.reshape(spread, batch, shared * groups, length, size)


def _masks(g):
    """What each of the masks hides, in their order."""
    single = ["padding"], ["padding"], ["causal"], ["padding", "causal"], ["rows"]
    apart = [["causal"], ["padding"]]
    return g.pick(
        [], *[[g.pick(*single)]] * 3, [g.pick(*single), g.pick(*single)], g.shuffled(apart)
    )


def _kept(g, query, key, own_keys, choices):
    """A condition that broadcasts against the scores."""
    parts = []
    if "padding" in choices and own_keys:
        parts.append(g.cast(g.unsqueeze(g.padding, 1, 2), bool))
    if "rows" in choices:
        parts.append(g.cast(g.unsqueeze(g.padding, 1, 3), bool))
    if "causal" in choices or not parts:
        own = g.unsqueeze(_positions(g, query, 2), 1) + (g.size(key, 2) - g.size(query, 2))
        parts.append(g.Not(g.Greater(_positions(g, key, 2), own)))
    return g.And(*parts) if len(parts) > 1 else parts[0]


def _masked(g, scores, keep):
    lowest = float(np.finfo(g.dtype).min)
    if g.dtype == np.float16 and g.chance(0.3):
        return g.Where(keep, scores, lowest)
    fill = g.pick(lowest, lowest, -np.inf, -1e4, -1e9, -3.0)
    finite = max(fill, lowest)
    if g.dtype == np.float16:
        # Whether a large fill absorbs a score depends on where onnxruntime puts its own Casts.
        fill, finite = fill if fill == -np.inf else -8.0, -8.0
    elif fill == -1e4 or (fill == -1e9 and g.is_double):
        # In a row that is all masked, such a fill rounds away the last digits of the scores.
        g.precision = "float32" if g.is_double and g.precision != "float16" else "float16"
    return g.either(
        lambda: g.plus(scores, g.Where(keep, 0.0, fill)),
        lambda: g.plus(scores, (1.0 - g.cast(keep)) * finite),
        lambda: scores - (1.0 - g.cast(keep)) * -finite,
        lambda: g.Where(keep, scores, fill),
        lambda: g.Where(g.Not(keep), fill, scores),
        lambda: g.plus(g.times(scores, g.cast(keep)), (1.0 - g.cast(keep)) * finite),
        lambda: g.Max(scores + g.Where(keep, 0.0, fill), lowest),
    )


def _softmax(g, scores, rank):
    if g.chance(0.1):
        scores = scores - g.reduce("Max", scores, -1)
    axis = g.near(g.pick(-1, rank - 1), rank - 2)
    if g.dtype == np.float16 and g.chance(0.5):
        return g.cast(g.Softmax(g.cast(scores, np.float32), axis=axis))
    weights = g.Softmax(scores, axis=axis)
    has_is_nan = not g.is_double or g.opset >= 13
    return g.Where(g.IsNaN(weights), 0.0, weights) if has_is_nan and g.chance(0.3) else weights


def _projections(g, x, source, widths):
    if source is x and g.chance(0.3):
        return g.split(g.dense(x, g.width, sum(widths)), 2, *widths)
    return [g.dense(y, g.width, n) for y, n in zip((x, source, source), widths, strict=True)]


def attention(g, x):
    heads, size = g.pick(1, 2, 2, 4), g.pick(2, 4)
    shared = g.pick(heads, heads, heads, 1, max(heads // 2, 1))
    source = g.input(g.pick(g.batch, 1), "L", g.width) if g.chance(0.15) else x
    counts = heads, shared, shared
    projected = _projections(g, x, source, [count * size for count in counts])
    query, key, value = (
        (
            _split_heads(g, y, origin, count, size)
            for y, origin, count in zip(projected, (x, source, source), counts, strict=True)
        )
        if source is x
        else (
            g.transpose(g.reshape(y, 0, 0, count, size), *_HEADS_FIRST)
            for y, count in zip(projected, counts, strict=True)
        )
    )
    own_keys = source is x
    if own_keys and not g.is_double and g.chance(0.3):
        query, key = map(_rotary(g, x, size), (query, key))
    if own_keys and g.chance(0.2):
        key, value = (
            g.Concat(g.input(g.batch, shared, "P", size), y, axis=2) for y in (key, value)
        )
        own_keys = False
    if shared != heads and (shared > 1 or g.chance(0.5)):
        key, value = (_repeat_heads(g, y, shared, heads // shared, size) for y in (key, value))
        shared = heads

    place = g.pick("scores", "scores", "query", "both", "late", "none")
    factor = size ** (-0.25 if place == "both" else -0.5)
    q = g.scaled(query, factor) if place in ("query", "both") else query
    k = g.transpose(key, 0, 1, 3, 2)
    k = g.scaled(k, factor) if place == "both" else k
    folded = source is x and shared == heads and g.chance(0.2)

    def fold(y):
        return g.reshape(y, -1, g.size(y, 2), g.size(y, 3))

    def unfold(y):
        return g.reshape(y, g.size(x, 0), heads, g.size(y, 1), g.size(y, 2))

    if folded:
        scores = unfold(fold(q) @ fold(k))
    elif g.opset >= 12 and g.chance(0.1):
        scores = g.Einsum(q, k, equation="bhqd,bhdk->bhqk")
    else:
        scores = q @ k
    scores = g.scaled(scores, factor) if place == "scores" else scores
    if g.chance(0.2):
        slopes = g.weight(heads, 1, 1) * g.cast(_positions(g, key, 2))
        scores = g.plus(scores, g.pick(slopes, g.weight(1, heads, 1, 1), g.weight()))
    for choices in _masks(g):
        scores = _masked(g, scores, _kept(g, query, key, own_keys, choices))
    scores = scores * factor if place == "late" else scores
    y = (
        unfold(_softmax(g, fold(scores), 3) @ fold(value))
        if folded
        else _softmax(g, scores, 4) @ value
    )
    target = g.either(lambda: (0, 0, -1), lambda: (g.dim(x, 0), g.dim(x, 1), heads * size))
    return g.dense(g.reshape(g.transpose(y, *_HEADS_FIRST), *target), heads * size, g.width)
