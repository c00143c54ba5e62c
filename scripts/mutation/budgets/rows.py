"""Tasks with one answer for each row of a table."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from scripts.mutation.budgets import damage, scores
from scripts.mutation.budgets.network import Feed, Network, Outputs
from scripts.mutation.budgets.task import ALLOWANCE, SURE, Labelled, Task, directions, noisy

SIZE = 12


def on_rows(output: str, tail: str) -> Network:
    weights = {"unit": np.ones(SIZE)}
    return Network(f"(float[n,{SIZE}] x) => ({output})", "features = Div(x, unit)", tail, weights)


class Classifier(Task):
    name, examples = "classifier", 600
    network = on_rows("float[n,6] probabilities", "probabilities = Softmax(head)")
    kinds: ClassVar = {"probabilities": "classes:1"}
    damages: ClassVar = {
        "one class preferred": damage.shifted(0, SURE),
        "one class lost": damage.shifted(5, -2 * SURE),
        "two classes confused": damage.confused(1, 2),
        "flatter scores": damage.scaled(slice(None), 0.2),
    }
    shares, spread = (1 / 6,) * 6, 0.25

    def __init__(self, rng: np.random.Generator) -> None:
        self._looks = directions(len(self.shares), SIZE, rng)

    def draw(self, count: int, rng: np.random.Generator) -> Labelled:
        labels = rng.choice(len(self.shares), count, p=self.shares)
        feed = {"x": noisy(self._looks[labels], self.spread, rng)}
        return Labelled([feed], SURE * np.eye(len(self.shares))[labels], labels)

    def answers(self, outputs: Outputs, feeds: list[Feed]) -> np.ndarray:
        return outputs[0][0].argmax(1)

    def score(self, answers: np.ndarray, truth: np.ndarray) -> float:
        return scores.accuracy(answers, truth)


class RareClass(Classifier):
    """One row in 40 is fraud, and one in 4 is another class that matters less."""

    name, examples = "rare class", 4000
    network = on_rows("float[n,3] probabilities", "probabilities = Softmax(head)")
    damages: ClassVar = {
        "commonest class preferred": damage.shifted(0, 2 * SURE),
        "rare class lost": damage.shifted(2, -2 * SURE),
        "rare class preferred": damage.shifted(2, SURE),
        "two classes confused": damage.confused(1, 2),
        "flatter scores": damage.scaled(slice(None), 0.2),
    }
    shares, spread = (0.725, 0.25, 0.025), 0.22

    def score(self, answers: np.ndarray, truth: np.ndarray) -> float:
        return scores.f1(answers == 2, truth == 2)


class Topics(Task):
    """Any number of five labels, each with a sigmoid that is read against one half."""

    name, examples = "sigmoids", 800
    network = on_rows("float[n,5] scores", "odds = Identity(head)  scores = Sigmoid(odds)")
    kinds: ClassVar = {"scores": "thresholds:0.5"}
    damages: ClassVar = {
        "lower odds": damage.shifted(slice(None), -SURE),
        "higher odds": damage.shifted(slice(None), SURE),
        "one label lost": damage.shifted(4, -2 * SURE),
        "two labels confused": damage.confused(1, 2),
        "weaker scores": damage.weaker_scores,
    }

    def __init__(self, rng: np.random.Generator) -> None:
        self._looks = directions(5, SIZE, rng)

    def draw(self, count: int, rng: np.random.Generator) -> Labelled:
        marked = rng.random((count, 5)) < 0.12
        feed = {"x": noisy(marked @ self._looks, 0.18, rng)}
        return Labelled([feed], SURE * (marked - 0.5), marked)

    def answers(self, outputs: Outputs, feeds: list[Feed]) -> np.ndarray:
        return outputs[0][0] > 0.5

    def score(self, answers: np.ndarray, truth: np.ndarray) -> float:
        return scores.f1(answers, truth)


class Regressor(Task):
    """A temperature, a pressure and a humidity: columns with scales and offsets of their own."""

    name, examples = "regressor", 400
    network = on_rows("float[n,3] forecast", "forecast = Identity(head)")
    kinds: ClassVar = {"forecast": "numbers"}
    budget: ClassVar = {"max_error": ALLOWANCE}
    damages: ClassVar = {
        "first column toward its mean": damage.toward_the_mean(0),
        "large column toward its mean": damage.toward_the_mean(1),
        "small column toward its mean": damage.toward_the_mean(2),
        "first column shifted": damage.shifted(0, 8),
        "small column lost": damage.scaled(2, 0),
        "highest values cut": damage.saturated,
    }
    means, spreads = (10.0, 1013.0, 0.5), (8.0, 10.0, 0.1)

    def __init__(self, rng: np.random.Generator) -> None:
        self._causes = directions(2 * len(self.means), SIZE, rng)

    def draw(self, count: int, rng: np.random.Generator) -> Labelled:
        x = rng.normal(size=(count, SIZE)).astype(np.float32)
        straight, bent = np.split(x @ self._causes.T, 2, axis=1)
        values = noisy(0.9 * straight + 0.6 * np.tanh(bent), 0.05, rng) * self.spreads + self.means
        return Labelled([{"x": x}], values, values)

    def answers(self, outputs: Outputs, feeds: list[Feed]) -> np.ndarray:
        return np.nan_to_num(outputs[0][0].astype(np.float64))

    def score(self, answers: np.ndarray, truth: np.ndarray) -> float:
        return scores.least_r2(answers, truth)

    def likeness(self, answers: np.ndarray, original: np.ndarray) -> float:
        return scores.closeness(answers, original)


class CentredRegressor(Regressor):
    """One value that crosses zero, where an error relative to the value itself has no bound."""

    name = "regressor around zero"
    network = on_rows("float[n,1] forecast", "forecast = Identity(head)")
    damages: ClassVar = {
        "shifted": damage.shifted(0, 1),
        "scaled": damage.scaled(0, 2),
        "highest values cut": damage.saturated,
    }
    means, spreads = (0.0,), (1.0,)


class Reranker(CentredRegressor):
    """Each row is a query with one of its candidates, and one of these answers it best."""

    name, examples = "reranker", 1000
    network = on_rows("float[n,1] logits", "logits = Identity(head)")
    kinds: ClassVar = {"logits": "score"}
    budget: ClassVar = {"min_order": 1 - ALLOWANCE}
    damages: ClassVar = CentredRegressor.damages | {"top shuffled": damage.shuffled_top}
    candidates = 20

    def answers(self, outputs: Outputs, feeds: list[Feed]) -> np.ndarray:
        return np.nan_to_num(outputs[0][0], nan=-1e9)

    def score(self, answers: np.ndarray, truth: np.ndarray) -> float:
        return scores.mean_reciprocal_rank(*self._by_query(answers, truth))

    def likeness(self, answers: np.ndarray, original: np.ndarray) -> float:
        in_order = scores.pairs_in_order(*self._by_query(answers, original))
        return min(self.score(answers, original), in_order)

    def _by_query(self, *columns: np.ndarray) -> list[np.ndarray]:
        return [column.reshape(-1, self.candidates) for column in columns]
