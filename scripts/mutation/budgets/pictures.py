"""Tasks that find red, green and blue rectangles in noisy pictures."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from scripts.mutation.budgets import damage, scores
from scripts.mutation.budgets.network import Feed, Network, Outputs
from scripts.mutation.budgets.task import SURE, Labelled, Task, damages_of_labels, noisy

SIDE = 16
CELL, CELLS = 8, 4  # a detector's picture has CELLS × CELLS cells, and an anchor for each
THRESHOLD = 0.25
ANCHORS = CELLS * CELLS
PICTURE = f"3,{CELL * CELLS},{CELL * CELLS}"
PLACE, SIZE, CLASSES = slice(0, 2), slice(2, 4), slice(4, 7)


class Segmenter(Task):
    """Nine pixels in ten are background, and blue things are small."""

    name, examples = "segmenter", 60
    kinds: ClassVar = {"logits": "classes:1"}
    damages: ClassVar = damages_of_labels(SIDE, lost=3, confused=(1, 2))

    def __init__(self, rng: np.random.Generator) -> None:
        near = np.stack([np.outer([0, 1, 0], [0, 1, 0]), np.full((3, 3), 1 / 9)])
        self.network = Network(
            f"(float[n,3,{SIDE},{SIDE}] image) => (float[n,4,{SIDE},{SIDE}] logits)",
            """seen = Conv<pads=[1,1,1,1], group=3>(image, filters)
            features = Transpose<perm=[0,2,3,1]>(seen)""",
            "logits = Transpose<perm=[0,3,1,2]>(head)",
            {"filters": np.tile(near, (3, 1, 1))[:, None]},
        )

    def draw(self, count: int, rng: np.random.Generator) -> Labelled:
        labels = np.zeros((count, SIDE, SIDE), np.int64)
        for picture in labels:
            for label, side in ((1, 4), (2, 3), (3, 2)):
                top, left = rng.integers(0, SIDE - side + 1, 2)
                picture[top : top + side, left : left + side] = label
        marks = np.eye(4)[labels]
        image = noisy(np.ascontiguousarray(marks[..., 1:].transpose(0, 3, 1, 2)), 0.22, rng)
        return Labelled([{"image": image}], SURE * marks, labels)

    def answers(self, outputs: Outputs, feeds: list[Feed]) -> np.ndarray:
        return outputs[0][0].argmax(1)

    def score(self, answers: np.ndarray, truth: np.ndarray) -> float:
        return scores.mean_iou(answers, truth)


class DetectorHead(Task):
    """YOLO's layout: for each anchor, a box's centre and size, and a sigmoid for each class."""

    name, examples = "detector head", 200
    kinds: ClassVar = {"output0": f"thresholds:{THRESHOLD}"}
    damages: ClassVar = {
        "lower odds": damage.shifted(CLASSES, -SURE),
        "higher odds": damage.shifted(CLASSES, SURE / 2),
        "weaker scores": damage.weaker_scores,
        "one class lost": damage.shifted(6, -2 * SURE),
        "two classes confused": damage.confused(4, 5),
        "shifted boxes": damage.shifted(PLACE, 3),
        "larger boxes": damage.scaled(SIZE, 2.5),
        "blind at the bottom": damage.blind_at_the_end(ANCHORS, CLASSES, -3 * SURE),
    }
    signature = f"(float[n,{PICTURE}] images) => (float[n,7,{ANCHORS}] output0)"
    ending = "output0 = Concat<axis=1>(placed, scores)"

    def __init__(self, rng: np.random.Generator) -> None:
        waves = np.cos(np.outer(np.arange(3), np.arange(CELL) + 0.5) * np.pi / CELL)
        filters = np.einsum("ay,bx->abyx", waves, waves).reshape(9, 1, CELL, CELL) / CELL
        rows, columns = np.divmod(np.arange(ANCHORS), CELLS)
        self._corners = CELL * np.stack([columns, rows], axis=1)
        self.network = Network(
            self.signature,
            f"""cells = Conv<strides=[{CELL},{CELL}], group=3>(images, filters)
            flat = Reshape(cells, by_anchor)  features = Transpose<perm=[0,2,1]>(flat)""",
            f"""turned = Transpose<perm=[0,2,1]>(head)  offsets, odds = Split<axis=1>(turned, parts)
            placed = Add(offsets, corners)  scores = Sigmoid(odds)  {self.ending}""",
            {
                "filters": np.tile(filters, (3, 1, 1, 1)),
                "by_anchor": np.array([0, 27, ANCHORS]),
                "parts": np.array([4, 3]),
                "corners": np.pad(self._corners.T, ((0, 2), (0, 0))).astype(np.float32),
            },
        )

    def draw(self, count: int, rng: np.random.Generator) -> Labelled:
        clean = np.zeros((count, 3, CELL * CELLS, CELL * CELLS))
        targets = np.full((count, ANCHORS, 7), [np.nan] * 4 + [-SURE / 2] * 3)
        truth = []
        for picture, wanted in zip(clean, targets, strict=True):
            objects = []
            for anchor in rng.choice(ANCHORS, rng.integers(0, 4), replace=False):
                label, size = rng.integers(3), rng.integers(3, CELL, 2)
                start = rng.integers(0, CELL - size + 1)
                left, top = self._corners[anchor] + start
                picture[label, top : top + size[1], left : left + size[0]] = rng.uniform(0.6, 1)
                wanted[anchor, :4], wanted[anchor, 4 + label] = [*start + size / 2, *size], SURE / 2
                objects.append([left, top, left + size[0], top + size[1], label])
            truth.append(np.reshape(objects, (-1, 5)))
        return Labelled(self._feeds(noisy(clean, 0.1, rng)), targets, truth)

    def answers(self, outputs: Outputs, feeds: list[Feed]) -> scores.Detections:
        """Each object lies in one cell, so there are no doubles to suppress."""
        found = []
        for head in outputs[0][0]:
            labels, anchors = np.nonzero(head[CLASSES] > THRESHOLD)
            found.append(_detections(head[:4, anchors].T, labels))
        return found

    def score(self, answers: scores.Detections, truth: scores.Detections) -> float:
        return scores.detection_f1(answers, truth)

    def likeness(self, answers: scores.Detections, original: scores.Detections) -> float:
        return scores.detection_f1(answers, original, least_iou=0.95)

    def _feeds(self, images: np.ndarray) -> list[Feed]:
        return [{"images": images}]


class Detector(DetectorHead):
    """With NonMaxSuppression in the graph: one picture in, and a list of any length out."""

    name = "detector"
    kinds: ClassVar = {"confidences": f"thresholds:{THRESHOLD}"}
    signature = (
        f"(float[1,{PICTURE}] images) => (float[k,4] boxes, float[k] confidences, int64[k] labels)"
    )
    ending = """all_boxes = Transpose<perm=[0,2,1]>(placed)
        kept = NonMaxSuppression<center_point_box=1>(all_boxes, scores, most, overlap, threshold)
        labels = Gather<axis=1>(kept, one)  places = Gather<axis=1>(kept, picture_and_anchor)
        boxes = GatherND(all_boxes, places)  confidences = GatherND(scores, kept)"""

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__(rng)
        self.network = self.network.with_weights(
            most=np.array([20]),
            overlap=np.array([0.5]),
            threshold=np.array([THRESHOLD]),
            one=np.array(1),
            picture_and_anchor=np.array([0, 2]),
        )

    def answers(self, outputs: Outputs, feeds: list[Feed]) -> scores.Detections:
        return [_detections(boxes, labels) for boxes, _, labels in outputs]

    def _feeds(self, images: np.ndarray) -> list[Feed]:
        return [{"images": image[None]} for image in images]


def _detections(boxes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    centres, halves = boxes[:, PLACE], boxes[:, SIZE] / 2
    return np.column_stack([centres - halves, centres + halves, labels])
