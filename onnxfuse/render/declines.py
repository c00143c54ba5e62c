"""Declines, grouped: a model repeats each one in every layer."""

from __future__ import annotations

from collections.abc import Sequence

from onnxfuse.render.document import Table
from onnxfuse.render.wording import first_few, whole
from onnxfuse.report.optimization import Decline


def decline_table(declines: Sequence[Decline]) -> Table:
    groups: dict[tuple[str, str], list[str]] = {}
    for decline in declines:
        groups.setdefault((decline.rule, decline.reason), []).append(decline.node)
    rows = [
        [rule, whole(len(nodes)), reason, ", ".join(first_few(nodes, 2))]
        for (rule, reason), nodes in sorted(groups.items())
    ]
    return Table(["Rule", ">Count", "Reason", "At"], rows)
