"""The metric of each task, as its own field defines it. 1 is best. Nothing here uses onnxfuse."""

from __future__ import annotations

from itertools import groupby

import numpy as np

Detections = list[np.ndarray]  # for each image, rows of left, top, right, bottom and class


def accuracy(found: np.ndarray, truth: np.ndarray) -> float:
    return float(np.mean(found == truth))


def f1(found: np.ndarray, truth: np.ndarray) -> float:
    """Of the cases that are marked true."""
    return _f1(np.sum(found & truth), found.sum(), truth.sum())


def entity_f1(found: np.ndarray, truth: np.ndarray) -> float:
    """Tag 0 is outside. An odd tag begins an entity, and the next even one continues it."""
    ours, theirs = _entities(found), _entities(truth)
    return _f1(len(ours & theirs), len(ours), len(theirs))


def lines_read(found: np.ndarray, truth: np.ndarray) -> float:
    """The share of lines that are right after CTC's greedy decoding, where label 0 is the blank."""
    pairs = zip(found.tolist(), truth.tolist(), strict=True)
    return float(np.mean([_decoded(ours) == _decoded(theirs) for ours, theirs in pairs]))


def mean_iou(found: np.ndarray, truth: np.ndarray) -> float:
    masks = ((found == label, truth == label) for label in np.unique(truth))
    return float(np.mean([np.sum(ours & theirs) / np.sum(ours | theirs) for ours, theirs in masks]))


def detection_f1(found: Detections, truth: Detections, least_iou: float = 0.5) -> float:
    """Each true object is matched once, by a box of its class."""
    hits = 0
    for ours, theirs in zip(found, truth, strict=True):
        overlaps = _iou(ours, theirs) * (ours[:, None, 4] == theirs[None, :, 4])
        for row in overlaps:
            if row.size and row.max() >= least_iou:
                overlaps[:, row.argmax()] = 0
                hits += 1
    return _f1(hits, sum(map(len, found)), sum(map(len, truth)))


def mean_reciprocal_rank(found: np.ndarray, truth: np.ndarray) -> float:
    """Each row scores one query's candidates. Ties keep the order given, as a stable sort does."""
    ranked = np.argsort(-found, axis=1, kind="stable")
    return float(np.mean(1 / (1 + np.argmax(ranked == truth.argmax(1)[:, None], axis=1))))


def pairs_in_order(found: np.ndarray, truth: np.ndarray) -> float:
    ours, theirs = (np.sign(each[:, :, None] - each[:, None, :]) for each in (found, truth))
    return float(np.mean((ours == theirs)[theirs != 0]))


def least_r2(found: np.ndarray, truth: np.ndarray) -> float:
    """R² of the worst column."""
    return float(np.min(1 - np.mean((found - truth) ** 2, axis=0) / truth.var(0)))


def closeness(found: np.ndarray, truth: np.ndarray) -> float:
    """1 less the largest error of any value, in standard deviations of its column."""
    return float(1 - np.max(np.abs(found - truth) / truth.std(0)))


def _f1(hits: int, found: int, true: int) -> float:
    return float(2 * hits / (found + true))


def _decoded(labels: list[int]) -> list[int]:
    return [label for label, _ in groupby(labels) if label]


def _entities(lines: np.ndarray) -> set[tuple[int, int, int, int]]:
    entities = set()
    for line, tags in enumerate(lines.tolist()):
        start = kind = 0
        for at, tag in enumerate([*tags, 0]):
            if kind and tag != 2 * kind:
                entities.add((line, start, at, kind))
                kind = 0
            if tag and not kind:
                start, kind = at, (tag + 1) // 2
    return entities


def _iou(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    a, b = ours[:, None], theirs[None, :]
    sides = np.minimum(a[..., 2:4], b[..., 2:4]) - np.maximum(a[..., :2], b[..., :2])
    shared = sides.clip(0).prod(-1)
    areas = [(box[..., 2:4] - box[..., :2]).clip(0).prod(-1) for box in (a, b)]
    return shared / (areas[0] + areas[1] - shared + 1e-9)
