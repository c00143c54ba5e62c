"""What an output holds: scores of classes, labels, an embedding, or only numbers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, cast

from onnxfuse.errors import InputError
from onnxfuse.graph.interface import Port, list_names, matching

Kind = Literal[
    "classes",  # scores, of which the best counts
    "thresholds",  # scores, of which each counts if it is high enough
    "labels",
    "detections",
    "embedding",
    "score",  # one for each example, which ranks them
    "numbers",
    "cache",
    "unused",
]

_STATED = ("classes", "thresholds", "labels", "embedding", "score", "numbers", "unused")


@dataclass(frozen=True)
class Meaning:
    kind: Kind = "numbers"
    # Of the classes, the columns or the features. With several, each of them might be it.
    axes: tuple[int, ...] = ()
    thresholds: tuple[float, ...] = ()
    columns: tuple[int, ...] = ()  # those that hold scores, where others hold boxes
    predicts_tokens: bool = False  # Each position is then an answer of its own.


def stated_kinds(given: Mapping[str, str], ports: Mapping[str, Port]) -> dict[str, Meaning]:
    """Reads `--output-kind`."""
    stated: dict[str, Meaning] = {}
    for pattern, text in given.items():
        flag, (kind, _, setting) = f"--output-kind {pattern}={text}", str(text).partition(":")
        if not (names := matching(pattern, ports)):
            known = list_names(list(ports))
            raise InputError(f"{flag}: the model has no output {pattern!r}; it has {known}")
        if (kind := kind.strip().lower()) not in _STATED:
            raise InputError(f"{flag}: the kinds are {', '.join(_STATED)}")
        meaning = Meaning(cast(Kind, kind))
        try:
            if setting and kind in ("classes", "embedding"):
                meaning = replace(meaning, axes=(int(setting),))
            elif setting and kind == "thresholds" and math.isfinite(float(setting)):
                meaning = replace(meaning, thresholds=(float(setting),))
            elif setting:
                raise ValueError
        except ValueError:
            forms = "classes:AXIS and embedding:AXIS, with a whole number, and thresholds:NUMBER"
            raise InputError(f"{flag}: the kinds that take a value are {forms}") from None
        stated |= dict.fromkeys(names, meaning)
    return stated
