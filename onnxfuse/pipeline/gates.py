"""The requirements that a caller can set on a result that is right."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

from onnxfuse.errors import GateError
from onnxfuse.options import GateOptions
from onnxfuse.pipeline.bench import bench
from onnxfuse.report.optimization import Gate, Report


def evaluate_gates(
    report: Report, options: GateOptions, original: Path, result: Path, home: Path | None
) -> Iterator[Gate]:
    for rule, wanted in options.require.items():
        yield rule_gate(rule, wanted, report.applied(rule))
    if options.max_size is not None and report.after is not None:
        yield size_gate(options.max_size, report.after.bytes)
    if options.min_speedup is not None:
        cases = bench([original, result], options, home=home).cases
        slowest = min(cases, key=lambda case: case.timings[1].speedup)
        speed, least = slowest.timings[1].speedup, options.min_speedup
        found = f"{speed:.2f}x in {slowest.place}"
        yield Gate("--min-speedup", f"at least {least:g}x", found, speed >= least)


def rule_gate(rule: str, wanted: int, found: int) -> Gate:
    return Gate(f"--require {rule}", f"at least {wanted}", str(found), found >= wanted)


def size_gate(most: int, size: int) -> Gate:
    return Gate("--max-size", f"at most {most:,} bytes", f"{size:,} bytes", size <= most)


def require_passed(gates: Iterable[Gate]) -> None:
    if missed := [gate for gate in gates if not gate.passed]:
        raise GateError(
            "; ".join(f"{each.name} wants {each.wanted}, found {each.found}" for each in missed)
        )
