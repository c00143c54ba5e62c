"""Ways in which narrowing, pruning or a faulty export break a model. A degree runs up to 1."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from scripts.mutation.budgets.network import WIDTH, Fitted, Network

Damage = Callable[[Fitted, float, np.random.Generator], Network]
Columns = int | slice


def noisy_weights(fitted: Fitted, degree: float, rng: np.random.Generator) -> Network:
    inner, outer = (fitted.network.weights[name] for name in ("inner", "outer"))
    return fitted.network.with_weights(
        inner=inner + rng.normal(size=inner.shape) * inner.std() * degree / 2,
        outer=outer + rng.normal(size=outer.shape) * outer.std(0) * degree / 2,
    )


def rounded_weights(fitted: Fitted, degree: float, _: np.random.Generator) -> Network:
    """One step for the whole matrix, so that its small columns suffer most."""
    outer = fitted.network.weights["outer"]
    step = np.abs(outer).max() * degree
    return fitted.network.with_weights(outer=np.round(outer / step) * step)


def dead_channels(fitted: Fitted, degree: float, rng: np.random.Generator) -> Network:
    alive = rng.permutation(WIDTH) >= np.ceil(WIDTH * degree / 2)
    return fitted.network.with_weights(outer=fitted.network.weights["outer"] * alive[:, None])


def clipped_activations(fitted: Fitted, degree: float, _: np.random.Generator) -> Network:
    """As after a calibration that saw only the common cases."""
    ceiling = np.quantile(fitted.hidden[::7], 1 - degree**2 / 4)
    return replace(
        fitted.network.with_weights(ceiling=ceiling), after_hidden="passed = Min(hidden, ceiling)"
    )


def overflow(fitted: Fitted, degree: float, _: np.random.Generator) -> Network:
    """The positions with the largest activations become NaN, as they do in float16."""
    ceiling = np.quantile(fitted.hidden.max(1), 1 - degree / 3)
    return replace(
        fitted.network.with_weights(ceiling=ceiling, nothing=np.nan),
        after_hidden="over = Greater(hidden, ceiling)  passed = Where(over, nothing, hidden)",
    )


def toward_the_mean(columns: Columns = slice(None)) -> Damage:
    """At degree 1 these columns ignore the input."""

    def damage(fitted: Fitted, degree: float, _: np.random.Generator) -> Network:
        return _affine(fitted, columns, 1 - degree, degree * fitted.raw.mean(0)[columns])

    return damage


def shifted(columns: Columns, most: float) -> Damage:
    return lambda fitted, degree, _: _affine(fitted, columns, 1, degree * most)


def scaled(columns: Columns, last: float) -> Damage:
    return lambda fitted, degree, _: _affine(fitted, columns, 1 + degree * (last - 1), 0)


def weaker_scores(fitted: Fitted, degree: float, _: np.random.Generator) -> Network:
    """After the sigmoid, so that the best class stays the same."""
    weakened = "full = Sigmoid(odds)  scores = Mul(full, gain)"
    tail = fitted.network.tail.replace("scores = Sigmoid(odds)", weakened)
    return replace(fitted.network.with_weights(gain=1 - 0.8 * degree), tail=tail)


def confused(first: int, second: int) -> Damage:
    """At degree 1 the two columns have changed places."""

    def damage(fitted: Fitted, degree: float, _: np.random.Generator) -> Network:
        mixing = np.eye(fitted.raw.shape[1])
        mixing[np.ix_([first, second], [first, second])] += degree * np.array([[-1, 1], [1, -1]])
        weights = fitted.network.weights
        return fitted.network.with_weights(
            outer=weights["outer"] @ mixing, bias=weights["bias"] @ mixing
        )

    return damage


def blind_at_the_end(positions: int, columns: Columns, push: float) -> Damage:
    """The last positions answer "nothing", as when an export fixes a length."""

    def damage(fitted: Fitted, degree: float, _: np.random.Generator) -> Network:
        blind = np.zeros((positions, fitted.raw.shape[1]))
        blind[positions - int(np.ceil(positions * degree * 0.7)) :, columns] = push
        return replace(fitted.network.with_weights(blind=blind), after_raw="head = Add(raw, blind)")

    return damage


def saturated(fitted: Fitted, degree: float, _: np.random.Generator) -> Network:
    """The highest values of each column become one value."""
    cap = np.quantile(fitted.raw, 1 - degree / 2, axis=0)
    return replace(fitted.network.with_weights(cap=cap), after_raw="head = Min(raw, cap)")


def shuffled_top(fitted: Fitted, degree: float, _: np.random.Generator) -> Network:
    """The highest scores stay above the others, in an order that means nothing."""
    cap = np.quantile(fitted.raw, 1 - degree / 2)
    nodes = """fast = Mul(raw, pace)  wave = Sin(fast)  lift = Abs(wave)  drawn = Add(cap, lift)
        high = Greater(raw, cap)  head = Where(high, drawn, raw)"""
    return replace(fitted.network.with_weights(cap=cap, pace=997.0), after_raw=nodes)


def coarse(fitted: Fitted, degree: float, _: np.random.Generator) -> Network:
    """The outputs are quantized, with one step for all columns, so that near values tie."""
    nodes = "steps = Div(raw, step)  whole = Round(steps)  head = Mul(whole, step)"
    step = np.ptp(fitted.raw, axis=0).max() * degree / 2
    return replace(fitted.network.with_weights(step=step), after_raw=nodes)


def _affine(fitted: Fitted, columns: Columns, factor: float, shift: np.ndarray | float) -> Network:
    outer, bias = (fitted.network.weights[name].copy() for name in ("outer", "bias"))
    outer[:, columns] *= factor
    bias[columns] = bias[columns] * factor + shift
    return fitted.network.with_weights(outer=outer, bias=bias)


OF_ANY_MODEL: dict[str, Damage] = {
    "noisy weights": noisy_weights,
    "rounded weights": rounded_weights,
    "dead channels": dead_channels,
    "clipped activations": clipped_activations,
    "overflow": overflow,
    "coarse outputs": coarse,
    "toward the mean": toward_the_mean(),
}
