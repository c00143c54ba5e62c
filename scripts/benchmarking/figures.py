"""Reading the raw figures that the benchmark saves."""

import statistics
from collections.abc import Iterator
from typing import Any

from benchmarking.peers import PEERS

OURS = "onnxfuse"
TOOLS = (OURS, *PEERS)
FOR_ANY_MODEL = (OURS, "onnxslim", "onnxsim")
OWN_INPUT = "its own"
Figures = dict[str, Any]


def cases(results: Figures, threads: int) -> Iterator[tuple[str, Figures]]:
    for name, subject in results.items():
        yield from ((name, case) for case in subject["cases"] if case["threads"] == threads)


def speedups(case: Figures) -> dict[str, float]:
    """The median of each round's ratio, which a drift in the machine's speed does not move."""
    original = case["ms"]["original"]
    return {
        tool: statistics.median(a / b for a, b in zip(original, case["ms"][tool], strict=True))
        for tool in TOOLS
        if tool in case["ms"]
    }


def ceiling(case: Figures) -> float | None:
    weights = case.get("weight_ms")
    return statistics.median(case["ms"]["original"]) / weights if weights else None
