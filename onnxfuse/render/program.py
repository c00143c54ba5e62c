"""What the user's program made of a result."""

from __future__ import annotations

from collections.abc import Iterator

from onnxfuse.errors import plural
from onnxfuse.render.document import Entry
from onnxfuse.render.wording import amount, clip, first_few
from onnxfuse.report.program import ProgramResult

_LONGEST_LINE = 200


def program_entries(result: ProgramResult | None, *, is_private: bool) -> Iterator[Entry]:
    """Only a summary `is_private`. A report gets posted, and holds none of what was printed."""
    if result is None:
        return
    yield "Program" if result.passed else "Missed", result.message
    if is_private:
        for number, before, after in result.first_changes:
            yield "Changed", f"line {number:,}: {_shown(before)} → {_shown(after)}"
        yield from (("Stderr", line) for line in result.last_words)
    elif result.changed_lines:
        yield "Changed", f"lines {', '.join(first_few(list(map(str, result.changed_lines)), 20))}"
    if result.passed and result.seconds_before is not None and result.seconds_after is not None:
        where = "in its models" if result.timed_in_models else "for the whole program"
        times = f"{amount(result.seconds_before)} s → {amount(result.seconds_after)} s"
        yield "Time", f"{times} {where}, in one run each"
    recorded = f"{result.recorded_calls:,} of its {plural(result.calls, 'call')} became inputs"
    yield "Runs", f"{result.runs}; {recorded if result.calls else 'no call could be recorded'}"
    yield from (("Note", note) for note in result.notes)


def _shown(line: str | None) -> str:
    return "nothing" if line is None else f'"{clip(line, _LONGEST_LINE)}"'
