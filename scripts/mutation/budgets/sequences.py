"""Tasks with a label for each position of a line, of which most say "nothing"."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from scripts.mutation.budgets import scores
from scripts.mutation.budgets.network import Feed, Network, Outputs
from scripts.mutation.budgets.task import SURE, Labelled, Task, damages_of_labels, directions, noisy

LENGTH = 32


class Tagger(Task):
    """Names of people and places in padded lines. The tags are O, B-PER, I-PER, B-LOC and I-LOC."""

    name, examples = "tagger", 300
    kinds: ClassVar = {"logits": "classes:2"}
    damages: ClassVar = damages_of_labels(LENGTH, lost=4, confused=(1, 3))
    words = 500  # of each kind: plain words, people and places

    def __init__(self, rng: np.random.Generator) -> None:
        table = noisy(np.repeat(directions(3, 6, rng), self.words, axis=0), 0.22, rng)
        self.network = Network(
            f"(int64[n,{LENGTH}] input_ids, int64[n,{LENGTH}] attention_mask)"
            f" => (float[n,{LENGTH},5] logits)",
            """embedded = Gather(table, input_ids)  real = Cast<to=1>(attention_mask)
            column = Unsqueeze(real, last)  words = Mul(embedded, column)
            before = Pad(words, one_later)  features = Concat<axis=2>(words, before)""",
            "logits = Identity(head)",
            {"table": table, "last": np.array([2]), "one_later": np.array([0, 1, 0, 0, -1, 0])},
        )

    def draw(self, count: int, rng: np.random.Generator) -> Labelled:
        lengths = rng.integers(12, LENGTH + 1, count)
        tags = np.zeros((count, LENGTH), np.int64)
        for line, length in zip(tags, lengths, strict=True):
            for start in 4 * rng.choice(length // 4, rng.integers(0, 3), replace=False):
                begin = rng.choice([1, 3])
                line[start : start + rng.integers(1, 4)] = begin + 1
                line[start] = begin
        mask = (np.arange(LENGTH) < lengths[:, None]).astype(np.int64)
        ids = ((tags + 1) // 2 * self.words + rng.integers(1, self.words, tags.shape)) * mask
        targets = np.where(mask[..., None], SURE * np.eye(5)[tags], np.nan)
        return Labelled([{"input_ids": ids, "attention_mask": mask}], targets, tags)

    def answers(self, outputs: Outputs, feeds: list[Feed]) -> np.ndarray:
        return outputs[0][0].argmax(2) * feeds[0]["attention_mask"]

    def score(self, answers: np.ndarray, truth: np.ndarray) -> float:
        return scores.entity_f1(answers, truth)


class Recogniser(Task):
    """Lines of glyphs, one frame wide each, read with CTC. Label 0 is the blank."""

    name, examples = "recogniser", 300
    kinds: ClassVar = {"probabilities": "classes:2"}
    damages: ClassVar = damages_of_labels(LENGTH, lost=11, confused=(1, 2))

    def __init__(self, rng: np.random.Generator) -> None:
        self._glyphs = directions(12, 16, rng).reshape(12, 4, 4)
        self.network = Network(
            f"(float[n,1,4,{4 * LENGTH}] image) => (float[n,{LENGTH},12] probabilities)",
            """frames = Conv<strides=[4,4]>(image, filters)  flat = Squeeze(frames, height)
            features = Transpose<perm=[0,2,1]>(flat)""",
            "probabilities = Softmax(head)",
            {"filters": directions(16, 16, rng).reshape(16, 1, 4, 4), "height": np.array([2])},
        )

    def draw(self, count: int, rng: np.random.Generator) -> Labelled:
        labels = rng.integers(1, 12, (count, LENGTH)) * (rng.random((count, LENGTH)) < 0.25)
        clean = self._glyphs[labels].transpose(0, 2, 1, 3).reshape(count, 1, 4, -1)
        return Labelled([{"image": noisy(clean, 0.16, rng)}], SURE * np.eye(12)[labels], labels)

    def answers(self, outputs: Outputs, feeds: list[Feed]) -> np.ndarray:
        return outputs[0][0].argmax(2)

    def score(self, answers: np.ndarray, truth: np.ndarray) -> float:
        return scores.lines_read(answers, truth)
