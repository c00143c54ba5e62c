"""Sorts each damaged model by the task's own metric, and asks `verify` for its verdict."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx

import onnxfuse
from scripts.mutation.budgets import pictures, rows, sequences
from scripts.mutation.budgets.damage import OF_ANY_MODEL
from scripts.mutation.budgets.network import Feed, Network, fit
from scripts.mutation.budgets.task import ALLOWANCE, Task

TASKS: tuple[type[Task], ...] = (
    rows.Classifier,
    rows.RareClass,
    rows.Topics,
    sequences.Tagger,
    sequences.Recogniser,
    pictures.Segmenter,
    pictures.DetectorHead,
    pictures.Detector,
    rows.Reranker,
    rows.Regressor,
    rows.CentredRegressor,
)
DEGREES = (0.0003, 0.003, 0.03, 0.1, 0.17, 0.25, 0.35, 0.5, 0.7, 1.0)
BROKEN, HARMLESS = 2 * ALLOWANCE, ALLOWANCE / 10
LEAST_SCORE = 0.85  # a model that is bad at its task has little to lose


@dataclass(frozen=True)
class Trial:
    damage: str
    degree: float
    lost: float  # as a share of the original's score
    is_broken: bool  # or else it is harmless
    status: str
    message: str

    @property
    def is_misjudged(self) -> bool:
        return self.is_broken == (self.status == "passed")


class Subject:
    """A task's fitted model, with examples for `verify` and a test set that it never sees."""

    def __init__(self, kind: type[Task], seed: int = 0, *, state_kinds: bool = False) -> None:
        self._seed, self._state_kinds = seed, state_kinds
        self._damages = OF_ANY_MODEL | kind.damages
        rng = np.random.default_rng([seed, *kind.name.encode()])
        self.task = task = kind(rng)
        training = task.draw(6 * task.examples, rng)
        self._fitted = fit(task.network, training.feeds, training.targets, rng)
        self._examples: list[Feed] = task.draw(task.examples, rng).feeds
        self._test = task.draw(4 * task.examples, rng)
        self._original = self._answers(self._fitted.network)
        self.score = task.score(self._original, self._test.truth)
        assert self.score >= LEAST_SCORE, f"the {task.name} scores only {self.score:.2f}"

    def trials(self) -> Iterator[Trial]:
        tried = (self.trial(name, degree) for name in self._damages for degree in DEGREES)
        return filter(None, tried)

    def trial(self, name: str, degree: float) -> Trial | None:
        """None if the model is neither broken nor harmless, since then either verdict is right."""
        network = self._damages[name](self._fitted, degree, np.random.default_rng(self._seed))
        answers = self._answers(network)
        lost = 1 - self.task.score(answers, self._test.truth) / self.score
        # No NaN is harmless, however rare it is.
        if lost <= BROKEN and (name == "overflow" or not self._is_harmless(answers, lost)):
            return None
        with TemporaryDirectory() as folder:
            paths = Path(folder, "original.onnx"), Path(folder, "damaged.onnx")
            for path, each in zip(paths, (self._fitted.network, network), strict=True):
                onnx.save(each.model(), path)
            verdict = self._verdict(paths, self._state_kinds)
        return Trial(name, degree, lost, lost > BROKEN, *verdict)

    def _answers(self, network: Network) -> Any:
        return self.task.answers(network.run(self._test.feeds), self._test.feeds)

    def _is_harmless(self, answers: Any, lost: float) -> bool:
        return lost < HARMLESS and 1 - self.task.likeness(answers, self._original) < HARMLESS

    def _verdict(self, paths: tuple[Path, Path], state_kinds: bool) -> tuple[str, str]:
        """As a user would, give the budget alone, and state the kinds if that is refused."""
        stated = {"output_kinds": self.task.kinds} if state_kinds else {}
        try:
            parity = onnxfuse.verify(*paths, inputs=self._examples, **self.task.budget, **stated)
        except onnxfuse.InputError as refusal:
            return ("refused", str(refusal)) if state_kinds else self._verdict(paths, True)
        return parity.status, parity.message
