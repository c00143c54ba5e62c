"""Where a file runs, and where that was checked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxfuse.render.document import Entry
from onnxfuse.report.optimization import RunsOn


def runs_on_entries(records: Sequence[RunsOn]) -> Iterator[Entry]:
    for each in sorted(records, key=lambda each: each.since is None):
        versions = " and ".join(version.removesuffix(".0") for version in each.checked_on)
        basis = "not checked" if each.profile_was_run else "by its documented ops; not run"
        checked = f"checked on {versions}" if versions else basis
        node = f" (node {each.node})" if each.node else ""
        if each.since is None:
            yield "Not on", f"{each.runtime}, which lacks {each.limit}{node}"
        else:
            limit = f"; earlier ones lack {each.limit}{node}" if each.limit else ""
            yield "Runs on", f"{each.runtime} {each.since} and later ({checked}){limit}"
