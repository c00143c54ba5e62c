"""Where a file runs, and where that was checked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxfuse.render.document import Entry
from onnxfuse.report.optimization import OnProvider, RunsOn


def runs_on_entries(records: Sequence[RunsOn]) -> Iterator[Entry]:
    entries = [entry for each in records for entry in _entries(each)]
    yield from sorted(entries, key=lambda entry: entry[0] == "Not on")


def _entries(record: RunsOn) -> Iterator[Entry]:
    """Providers that fare alike share a line."""
    groups: dict[tuple[str | None, str | None], list[OnProvider]] = {}
    for each in record.providers:
        groups.setdefault((each.since, None if each.since else each.limit), []).append(each)
    for group in groups.values() or [list[OnProvider]()]:
        first = group[0] if group else record
        node = f" (node {first.node})" if first.node else ""
        if first.since is None:
            titles = ", ".join(_title(each) for each in group)
            where = f" with {titles}" if group else ""
            yield "Not on", f"{record.runtime}{where}, which lacks {first.limit}{node}"
            continue
        versions = " and ".join(version.removesuffix(".0") for version in first.checked_on)
        basis = "not checked" if first.profile_was_run else "by its documented ops; not run"
        checked = f"checked on {versions}" if versions else basis
        names = ", ".join(_provider(each, is_first=each is first) for each in group)
        providers = f" with {'providers' if group[1:] else 'provider'} {names}" if group else ""
        limit = f"; earlier ones lack {first.limit}{node}" if first.limit else ""
        yield "Runs on", f"{record.runtime} {first.since} and later ({checked}){providers}{limit}"


def _title(record: OnProvider) -> str:
    from onnxfuse.runtimes.provider import provider_named  # It imports onnx, which --help must not.

    return provider_named(record.provider).title


def _provider(record: OnProvider, *, is_first: bool) -> str:
    remarks = [] if is_first or record.profile_was_run else ["not run"]
    remarks += [f"no CUDA graphs, for {record.uncapturable}"] if record.uncapturable else []
    return _title(record) + (f" ({'; '.join(remarks)})" if remarks else "")
