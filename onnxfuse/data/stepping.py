"""Runs cases so that each step of a generation gets the cache that this very model made."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from onnxfuse.data.case import Case
from onnxfuse.run.failure import Failure
from onnxfuse.run.session import Session
from onnxfuse.run.values import Feed, Outputs


def next_cache(pairs: Mapping[str, str], feed: Feed, result: Outputs) -> dict[str, Any]:
    """A merged decoder returns nothing for the part of its cache that never changes."""
    return {
        past: result[present] if np.size(result[present]) else feed[past]
        for past, present in pairs.items()
        if present in result
    }


def run_cases(session: Session, cases: Iterable[Case]) -> Iterator[Outputs | Failure]:
    """A result for each case. After a timeout, all the rest get that failure."""
    steps: dict[Case, tuple[Feed, Outputs | Failure]] = {}

    def run(case: Case) -> Outputs | Failure:
        if case in steps:
            return steps[case][1]
        feed = case.feed
        if case.after is not None:
            if isinstance(before := run(case.after), Failure):
                return before
            feed = {**feed, **next_cache(case.cache, steps[case.after][0], before)}
        result = session.run(feed)
        if case.cache:
            steps[case] = feed, result
        return result

    timeout = None
    for case in cases:
        yield (result := timeout or run(case))
        timeout = result if isinstance(result, Failure) and result.cause == "timeout" else None
