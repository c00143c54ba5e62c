"""Declines, grouped: a model repeats each one in every layer."""

from __future__ import annotations

import re
from collections.abc import Sequence

from onnxfuse.render.document import Table
from onnxfuse.render.wording import first_few, whole
from onnxfuse.report.optimization import Decline

_QUOTED = re.compile(r"(?<!\w)'[^']*'")


def decline_table(declines: Sequence[Decline]) -> Table:
    """Reasons that differ only in the names that they quote are one row, shown by the first."""
    groups: dict[tuple[str, str], list[Decline]] = {}
    for decline in declines:
        groups.setdefault((decline.rule, _QUOTED.sub("", decline.reason)), []).append(decline)
    rows = [
        [rule, whole(len(alike)), alike[0].reason, ", ".join(first_few([d.node for d in alike], 2))]
        for (rule, _), alike in sorted(groups.items())
    ]
    return Table(["Rule", ">Count", "Reason", "At"], rows)
