"""The requirements that a caller can set on a result that is right."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from onnxfuse.options import Options
from onnxfuse.report.optimization import Gate, Report
from onnxfuse.verify import bench


def evaluate_gates(
    report: Report, options: Options, original: Path, result: Path
) -> Iterator[Gate]:
    for rule, wanted in options.require.items():
        found = report.fusions.get(rule, 0) + report.simplifications.get(rule, 0)
        yield Gate(f"--require {rule}", f"at least {wanted}", str(found), found >= wanted)
    if options.max_size is not None and report.after is not None:
        size = report.after.bytes
        yield Gate(
            "--max-size",
            f"at most {options.max_size:,} bytes",
            f"{size:,} bytes",
            size <= options.max_size,
        )
    if options.min_speedup is not None:
        slowest = min(case.timings[1].speedup for case in bench([original, result], options).cases)
        wanted_ratio = f"at least {options.min_speedup:g}x"
        yield Gate("--min-speedup", wanted_ratio, f"{slowest:.2f}x", slowest >= options.min_speedup)
