"""Measure the integer precisions beside onnxruntime's quantizer, for docs/shrinking.md.

    python scripts/budget_benchmark.py CORPUS DEPLOYED WORK [build | time]

`build` makes the files that WORK lacks, and measures them on unseen inputs. `time` wants a quiet
machine, and writes the tables and the README's chart.
"""

import argparse
import json
import re
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime as ort
from benchmarking.budget_jobs import Job, Jobs
from benchmarking.budget_tables import BUDGETED, EXACT, PEER, write_budget_docs
from benchmarking.figures import Figures
from benchmarking.process import machine, run_measured
from benchmarking.quantizer import quantize
from benchmarking.timing import ORIGINAL, Feed, interleave
from measures import census, open_session, relative_error

ROUNDS, SECONDS = 15, 3


def accuracy(job: Job, wanted: list[np.ndarray], path: Path, feeds: list[Feed]) -> Figures:
    """Of the first output, on all unseen inputs together."""
    found = first_outputs(path, feeds)
    if [each.shape for each in found] != [each.shape for each in wanted]:
        return {"error": np.inf}
    exact, narrow = np.concatenate(wanted), np.concatenate(found)
    figures = {"error": relative_error([exact], [narrow])}
    if job.has_labels:
        figures["top1"] = float(np.mean(exact.argmax(-1) == narrow.argmax(-1)))
    return figures


def first_outputs(path: Path, feeds: list[Feed]) -> list[np.ndarray]:
    session = open_session(path)
    return [session.run([session.get_outputs()[0].name], feed)[0] for feed in feeds]


def make(job: Job, variant: str, path: Path) -> Figures:
    if variant == PEER:
        try:
            quantize(job.model, path, job.calibration() if job.calibration else None)
            open_session(path)
        except Exception as error:  # Its errors share no base class.
            return {"failure": str(error)}
        return {}
    flags = [*job.flags.split(), *map(str, job.given)] if variant == BUDGETED else ["--no-verify"]
    command = [sys.executable, "-m", "onnxfuse", "optimize", str(job.model), str(path), *flags]
    command += ["--quiet", "--report", str(path.with_suffix(".report.json"))]
    return run_measured(command, path.with_suffix(".log"))


def files(job: Job, work: Path) -> Iterator[tuple[str, Path]]:
    for variant in (EXACT, BUDGETED, PEER):
        stem = re.sub(r"\W+", "-", job.flags).strip("-") if variant == BUDGETED else variant
        yield variant, work / job.name / f"{stem}.onnx"


def build(job: Job, work: Path) -> None:
    feeds, wanted = job.unseen(), None
    for variant, path in files(job, work):
        if (record := path.with_suffix(".json")).exists():
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        figures = make(job, variant, path)
        if "failure" not in figures and variant != EXACT:
            wanted = wanted or first_outputs(job.model, feeds)
            figures |= accuracy(job, wanted, path, feeds)
            figures["size"] = census(path).bytes / census(job.model).bytes
        record.write_text(json.dumps(figures))
        print(job.name, path.stem, figures, flush=True)


def timed(job: Job, work: Path) -> Figures:
    paths = dict(files(job, work))
    found = {
        name: json.loads(path.with_suffix(".json").read_text()) for name, path in paths.items()
    }
    made = {name: path for name, path in paths.items() if "failure" not in found[name]}
    sessions = {name: open_session(path) for name, path in ({ORIGINAL: job.model} | made).items()}
    feed = dict(np.load(job.timed)) if job.timed else job.unseen()[0]
    interleave(sessions, feed, 0, 1)  # a warm-up
    times = interleave(sessions, feed, SECONDS, ROUNDS)
    for name in made:
        found[name]["speed"] = statistics.median(np.divide(times[ORIGINAL], times[name]))
    print(job.name, job.flags, {name: f"{found[name]['speed']:.2f}" for name in made}, flush=True)
    return found | {"name": job.name, "flags": job.flags}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("corpus", "deployed", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("step", nargs="?", choices=("build", "time"), help="default: both")
    parser.add_argument("--only", help="a pattern for 'NAME FLAGS'; the docs then stay as they are")
    args = parser.parse_args()
    jobs = Jobs(args.corpus, args.deployed)
    groups = [
        [job for job in group if re.search(args.only or "", f"{job.name} {job.flags}")]
        for group in (jobs.targets(), jobs.corpus_wide())
    ]
    for job in (job for group in groups for job in group if args.step != "time"):
        build(job, args.work)
    if args.step != "build":
        targets, corpus = ([timed(job, args.work) for job in group] for group in groups)
        if not args.only:
            write_budget_docs(targets, corpus, f"{machine()}, with onnxruntime {ort.__version__}")


if __name__ == "__main__":
    main()
