"""Finds the rewrite that makes end-to-end parity fail."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence

from onnxfuse.report.optimization import RewriteFault


def first_wrong_rewrite(
    rewrites: Sequence[tuple[str, str]], fails_with: Callable[[int], bool]
) -> RewriteFault | None:
    """`fails_with(n)` applies only the first n rewrites and checks the result. All of them fail."""
    count = bisect_left(range(len(rewrites)), True, key=fails_with)
    if count == 0:
        return None
    rule, node = rewrites[count - 1]
    return RewriteFault(
        rule, node, f"parity holds until it is applied, as rewrite {count} of {len(rewrites)}"
    )
