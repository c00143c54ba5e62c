"""The exact output beside four other optimizers, on both corpora.

The peers' interpreter needs onnxslim, onnxsim, onnxscript and onnxruntime. The work folder keeps
each tool's output and the raw figures, results.json; a run of some models replaces only theirs.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarking.chart import write_chart
from benchmarking.figures import FOR_ANY_MODEL, OURS, OWN_INPUT, TOOLS, Figures
from benchmarking.process import machine, run_measured
from benchmarking.tables import write_tables

SCRIPTS = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Subject:
    """One model, the inputs that it is timed on, and the flags that onnxfuse gets."""

    stem: str
    model: Path
    inputs: dict[str, Path]
    flags: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return " ".join([self.stem, *self.flags])


def find_subjects(corpus: Path) -> list[Subject]:
    subjects = []
    for model in sorted(corpus.glob("*.onnx")):
        files = {size: model.with_suffix(f".{size}.npz") for size in ("small", "large")}
        if inputs := {size: file for size, file in files.items() if file.exists()}:
            subjects.append(Subject(model.stem, model, inputs))
    # The reranker's large input is the corpus's only batch with realistic padding.
    encoder, ragged = corpus / "minilm-hub.onnx", corpus / "reranker-ts17.large.npz"
    if encoder.exists() and ragged.exists():
        inputs = {"reranker's large": ragged}
        subjects.append(Subject(encoder.stem, encoder, inputs, ("--skip-padding",)))
    return subjects


def find_deployed(folder: Path) -> list[Subject]:
    """Each model of deployed_corpus.py and vision_corpus.py, on its one feed."""
    subjects = []
    for model in sorted(folder.glob("*/**/*.onnx")):
        name = f"{model.relative_to(folder).parts[0]}.{model.stem}"
        feeds = (folder / f"{name}{suffix}" for suffix in (".npz", ".timed.npz"))
        if feed := next(filter(Path.exists, feeds), None):
            subjects.append(Subject(name.removesuffix(".model"), model, {OWN_INPUT: feed}))
    return subjects


def optimize(subject: Subject, tool: str, args: argparse.Namespace) -> tuple[Path, Figures]:
    stem = "".join([tool, *subject.flags]) if tool == OURS else tool
    output = args.work / subject.stem / f"{stem}.onnx"
    record = output.with_suffix(".json")
    if tool != OURS and (args.keep_peers or subject.flags) and record.exists():
        return output, json.loads(record.read_text())
    output.parent.mkdir(parents=True, exist_ok=True)
    record.unlink(missing_ok=True)
    files = [str(subject.model), str(output)]
    if tool == OURS:
        flags = ["--no-verify", "--quiet", *subject.flags]
        command = [sys.executable, "-m", "onnxfuse", "optimize", *files, *flags]
    else:
        command = [args.peer_python, str(SCRIPTS / "benchmarking" / "peers.py"), tool, *files]
    run = run_measured(command, output.with_suffix(".log"))
    record.write_text(json.dumps(run))
    return output, run


def tools_for(subject: Subject, args: argparse.Namespace) -> list[str]:
    """The optimizers for transformers are left out on the second corpus."""
    return [tool for tool in args.tools if OWN_INPUT not in subject.inputs or tool in FOR_ANY_MODEL]


def measure(subject: Subject, args: argparse.Namespace) -> Figures:
    runs = {tool: optimize(subject, tool, args) for tool in tools_for(subject, args)}
    failures = {tool: run["failure"] for tool, (_, run) in runs.items() if "failure" in run}
    job = {
        "original": str(subject.model),
        "variants": {tool: str(path) for tool, (path, _) in runs.items() if tool not in failures},
        "inputs": {label: str(path) for label, path in subject.inputs.items()},
        "real_tokens_only": "--skip-padding" in subject.flags,
        "threads": args.threads,
        "seconds": args.seconds,
        "rounds": args.rounds,
    }
    command = [sys.executable, "-m", "benchmarking.timing"]
    figures: Figures = json.loads(
        subprocess.check_output(command, input=json.dumps(job), text=True, cwd=SCRIPTS)
    )
    figures["failures"] |= failures
    return figures | {"tools": {tool: run for tool, (_, run) in runs.items()}, "machine": machine()}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    docs = SCRIPTS.parent / "docs"
    add = parser.add_argument
    add("corpus", type=lambda text: Path(text).resolve())
    add("work", type=lambda text: Path(text).resolve())
    add("--deployed", type=lambda text: Path(text).resolve(), help="the second corpus")
    add("--models", nargs="*", metavar="NAME", help="with no name, only redo tables and chart")
    add("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    add("--threads", nargs="+", type=int, default=[1])
    add("--seconds", type=float, default=3, help="least time for each input and thread count")
    add("--rounds", type=int, default=15, help="least number of timed runs of each result")
    add("--keep-peers", action="store_true", help="reuse the peers' outputs and own costs")
    add("--prepare", action="store_true", help="only run the peers, for --keep-peers later")
    add("--peer-python", default=sys.executable)
    add("--docs", type=Path, default=docs / "benchmarks.md")
    add("--chart", type=Path, default=docs / "benchmark.svg")


def run(args: argparse.Namespace) -> int:
    subjects = find_subjects(args.corpus) + (find_deployed(args.deployed) if args.deployed else [])
    if not subjects or set(args.models or ()) - {subject.stem for subject in subjects}:
        sys.exit(f"models or their inputs are missing from {args.corpus}")
    saved = args.work / "results.json"
    results: Figures = json.loads(saved.read_text()) if saved.exists() else {}
    exit_code = 0
    for subject in subjects:
        if args.models is not None and subject.stem not in args.models:
            continue
        print(subject.name, flush=True)
        if args.prepare:
            for tool in set(tools_for(subject, args)) - {OURS}:
                optimize(subject, tool, args)
            continue
        try:
            results[subject.name] = measure(subject, args)
        except subprocess.CalledProcessError as error:
            print(f"  timing ended with exit {error.returncode}", flush=True)
            results.pop(subject.name, None)
            exit_code = 1
        else:
            for tool, failure in results[subject.name]["failures"].items():
                print(f"  {tool}: {failure[:300]}", flush=True)
        saved.write_text(json.dumps(results))
    if results and not args.prepare:
        results = dict(sorted(results.items()))
        write_tables(results, args.docs)
        write_chart(results, args.chart)
    return exit_code
