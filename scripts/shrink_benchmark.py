"""Measure `--precision fp16` and `int8` on the corpus, and write their table in docs/shrinking.md.

    python scripts/shrink_benchmark.py CORPUS build   # makes the files; records size and error
    python scripts/shrink_benchmark.py CORPUS time    # records speed; wants a quiet machine

Both keep their results in the work folder and rewrite the table. `build` goes on from where it
stopped.
"""

import argparse
import json
import re
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from benchmarking.figures import Figures
from benchmarking.process import machine
from benchmarking.timing import Feed, interleave
from markdown_table import table_head, table_row, write_section
from measures import open_session, relative_error

from onnxfuse.errors import OnnxFuseError
from onnxfuse.options import Options
from onnxfuse.pipeline.optimize import optimize_file

PAGE = Path(__file__).parent.parent / "docs" / "shrinking.md"
STORAGE_MODES = ("fp16", "int8")
ALREADY_QUANTIZED = "minilm-int8-hub"
DEFAULT, ROUNDS = "default", 15


class Work:
    """The files that were built, and the figures of each, by subject and variant."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._file = folder, folder / "results.json"
        saved = json.loads(self._file.read_text()) if self._file.exists() else {}
        self.subjects: dict[str, dict[str, Figures]] = saved.get("subjects", {})
        self.machine: str | None = saved.get("machine")

    def path(self, subject: str, variant: str) -> Path:
        slug = re.sub(r"[^\w.]+", "-", variant).strip("-")
        return self.folder / f"{subject}.{slug}.onnx"

    def save(self) -> None:
        self._file.write_text(json.dumps({"machine": self.machine, "subjects": self.subjects}))


def optimized(source: Path, output: Path, **options: Any) -> Figures:
    try:
        shrink = optimize_file(source, output, Options(**options)).shrink
    except OnnxFuseError as error:
        return {"failure": str(error)}
    return {} if shrink is None else {"error": shrink.error, "kept_wide": shrink.kept_wide}


def outputs_of(model: Path, feeds: Sequence[Feed]) -> list[np.ndarray]:
    session = open_session(model)
    return [output for feed in feeds for output in session.run(None, feed)]


def build_subject(
    work: Work,
    subject: str,
    source: Path,
    feeds: Sequence[Feed],
    makers: dict[str, Callable[[Path, Path], Figures]],
) -> None:
    """`feeds` are inputs that no maker has seen."""
    done, wanted = work.subjects.setdefault(subject, {}), None
    for variant, make in ({DEFAULT: partial(optimized, verify=False)} | makers).items():
        if variant in done:
            continue
        path = work.path(subject, variant)
        figures = make(source, path)
        if "failure" not in figures:
            figures["size"] = path.stat().st_size / source.stat().st_size
        if "failure" not in figures and variant != DEFAULT:
            wanted = wanted or outputs_of(source, feeds)
            figures["unseen_error"] = relative_error(wanted, outputs_of(path, feeds))
        done[variant] = figures
        work.save()
        print(subject, variant, figures | {"kept_wide": kept_wide_cell(figures)}, flush=True)


def build(work: Work, corpus: Path, only: Sequence[str]) -> None:
    sources = {path.stem: path for path in corpus.glob("*.onnx") if path.stem != ALREADY_QUANTIZED}
    for name in only or sorted(sources):
        feeds = [dict(np.load(corpus / f"{name}.small.npz"))]
        makers = {mode: partial(optimized, precision=mode) for mode in STORAGE_MODES}
        build_subject(work, name, sources[name], feeds, {**makers})


def time_all(work: Work, corpus: Path, only: Sequence[str], seconds: float) -> None:
    for name in only or work.subjects:
        variants = {v: each for v, each in work.subjects[name].items() if "failure" not in each}
        path = corpus / f"{name}.small.npz"
        sessions = {variant: open_session(work.path(name, variant)) for variant in variants}
        times = interleave(sessions, dict(np.load(path)), seconds * len(sessions), ROUNDS)
        for variant, figures in variants.items():
            # Each round's ratio, so that the machine's drift cancels.
            pairs = zip(times[DEFAULT], times[variant], strict=True)
            figures["speed"] = statistics.median(default / own for default, own in pairs)
        print(name, {variant: round(each["speed"], 2) for variant, each in variants.items()})
    work.machine = f"{machine()}, with onnxruntime {ort.__version__}"
    work.save()


def kept_wide_cell(figures: Figures) -> str:
    counts = Counter(form.partition(":")[0] for form in figures.get("kept_wide", {}).values())
    return ", ".join(f"{count} {form}" for form, count in sorted(counts.items())) or "none"


def number_cells(figures: Figures) -> list[str]:
    formats = {"size": ".3f", "error": ".3g", "unseen_error": ".3g", "speed": ".2f"}
    return [format(figures[key], spec) if key in figures else "" for key, spec in formats.items()]


def storage_tables(work: Work) -> str:
    headers = ["Model", "Mode", "Kept wider", "Size", "Error", "Unseen input", "Speed"]
    rows = [table_head(headers, text_columns=3)]
    for name in sorted(work.subjects):
        for mode in (mode for mode in STORAGE_MODES if mode in work.subjects[name]):
            figures = work.subjects[name][mode]
            outcome = figures.get("failure") or kept_wide_cell(figures)
            rows.append(table_row([name, mode, outcome, *number_cells(figures)]))
    return "\n".join(rows)


def write_tables(work: Work, page: Path) -> None:
    setting = f"Speed was measured on {work.machine}." if work.machine else "Speed is not measured."
    write_section(page, "storage", f"{setting}\n\n{storage_tables(work)}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path, help="the folder that scripts/corpus.py made")
    parser.add_argument("step", nargs="?", choices=("build", "time"), help="default: both")
    parser.add_argument("--work", type=Path, default=Path("build/shrink"))
    parser.add_argument("--only", nargs="+", default=[], help="model names")
    parser.add_argument("--seconds", type=float, default=3.0, help="of timing for each file")
    parser.add_argument("--page", type=Path, default=PAGE)
    args = parser.parse_args()
    work = Work(args.work)
    if args.step != "time":
        build(work, args.corpus, args.only)
    if args.step != "build":
        if not work.subjects:
            sys.exit(f"{args.work} holds no models; run the build step first")
        time_all(work, args.corpus, args.only, args.seconds)
    write_tables(work, args.page)


if __name__ == "__main__":
    main()
