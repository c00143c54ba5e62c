"""Each task's examples, its score, and how much of the original's answers a result keeps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from benchmarking.labelled import Text, cropped, table, tokenized
from benchmarking.timing import Feed

Rows = Sequence[dict[str, str]]
Answers = np.ndarray
_LONGEST_LINE, _PROMPTS = 128, 200


def accuracy(labels: Answers, rows: Rows) -> float:
    return 100 * float(np.mean(labels == [int(row["label"]) for row in rows]))


def correlation(scores: Answers, rows: Rows) -> float:
    return 100 * spearmanr(scores, [float(row["score"]) for row in rows]).statistic


def cosine_correlation(vectors: Answers, rows: Rows) -> float:
    return correlation((vectors[0::2] * vectors[1::2]).sum(axis=1), rows)


def same_labels(want: Answers, got: Answers) -> str:
    return f"{np.mean(want == got):.1%} of labels"


def same_tokens(want: Answers, got: Answers) -> str:
    return f"{np.mean(want == got):.1%} of next tokens"


def same_lines(want: Answers, got: Answers) -> str:
    """Of those in which either finds an entity."""
    counted = want.any(axis=1) | got.any(axis=1)
    return f"{np.mean((want == got).all(axis=1)[counted]):.1%} of lines"


def same_order(want: Answers, got: Answers) -> str:
    """Among all, or among the best tenth of either, whichever is less."""
    best = np.union1d(*(np.argsort(-each)[: len(each) // 10] for each in (want, got)))
    shares = []
    for members in (slice(None), best):
        before, after = (np.sign(np.subtract.outer(x[members], x[members])) for x in (want, got))
        shares.append(np.mean((before == after)[before != 0]))
    return f"{min(shares):.1%} of pairs"


def least_cosine(want: Answers, got: Answers) -> str:
    return f"cosine {(want * got).sum(axis=1).min():.3f}"


def best_class(output: np.ndarray, _feed: Feed) -> Answers:
    return output.argmax(axis=-1).ravel()


def tags(output: np.ndarray, feed: Feed) -> Answers:
    own = output.argmax(axis=-1) * feed["attention_mask"]
    return np.pad(own, ((0, 0), (0, _LONGEST_LINE - own.shape[1])))


def _sentences(rows: Rows) -> list[Text]:
    return [row[column] for row in rows for column in ("sentence1", "sentence2")]


@dataclass(frozen=True)
class Task:
    title: str
    data: str
    texts: Callable[[Rows], list[Text]] | None  # None for photos
    answers: Callable[[np.ndarray, Feed], Answers]
    kept: Callable[[Answers, Answers], str]
    score: Callable[[Answers, Rows], float] | None = None
    attends: bool = True
    generates: bool = False

    def feeds(self, folder: Path, data: Path, split: str, most: int | None = None) -> list[Feed]:
        """Text in batches of 16, and photos and prompts one at a time."""
        rows = table(data, self.data, split)[:most]
        if self.texts is None:
            return [cropped(folder, data / self.data / row["image"]) for row in rows]
        return tokenized(folder, self.texts(rows), 1 if self.generates else 16)


def _photos(title: str, *, attends: bool) -> Task:
    return Task(title, "imagenet", None, best_class, same_labels, accuracy, attends)


TASKS = {
    "sentiment": Task(
        "DistilBERT, accuracy on SST-2",
        "sst2",
        lambda rows: [row["text"] for row in rows],
        best_class,
        same_labels,
        accuracy,
    ),
    "similarity": Task(
        "MiniLM, Spearman on STS-B",
        "stsb",
        _sentences,
        lambda output, _feed: output,
        least_cosine,
        cosine_correlation,
    ),
    "reranker": Task(
        "MiniLM reranker, Spearman on STS-B",
        "stsb",
        lambda rows: [(row["sentence1"], row["sentence2"]) for row in rows],
        lambda output, _feed: output.ravel(),
        same_order,
        correlation,
    ),
    "ner": Task("BERT-base tagger, on STS-B's sentences", "stsb", _sentences, tags, same_lines),
    "resnet50": _photos("ResNet-50, accuracy on ImageNet", attends=False),
    "vit": _photos("ViT-B/16, accuracy on ImageNet", attends=True),
    "mobilenet": _photos("MobileNetV3, accuracy on ImageNet", attends=False),
    "smollm2": Task(
        "SmolLM2-135M, generating from SST-2's sentences",
        "sst2",
        lambda rows: [row["text"] for row in rows[:_PROMPTS]],
        best_class,
        same_tokens,
        generates=True,
    ),
}
