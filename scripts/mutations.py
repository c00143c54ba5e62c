"""Damage models, and count the verdicts of `verify` that are wrong.

    python scripts/mutations.py CORPUS_DIR DEPLOYED_DIR --faults 24 --seeds 5

This plants random faults in real models, and counts those that `verify` catches with no flags.
A fault counts if the model still runs on its real inputs, and they show it: some row of an output
moves by more than 0.1%, and by more than four times what rounding moves it. That is measured here,
without onnxfuse. Each model is also optimized, and `verify` must pass the result with each seed.

    python scripts/mutations.py --budgets --seeds 1

This fits a small model to each of several synthetic tasks, and damages it by degrees. The budget
allows 5%: it is --max-error 0.05 for a regressor, --min-order 0.95 for a reranker, and
--min-top1 0.95 for the others. The task's own metric is taken on labelled data that `verify` never
sees. A model is broken if it lost over 10% of its score, which is twice the budget. It is harmless
if it lost under 0.5%, a tenth of the budget, and its answers differ from the original's by as
little. No broken model may pass, and every harmless one must.
"""

from __future__ import annotations

import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from itertools import cycle, islice, product
from pathlib import Path
from random import Random

import click
import numpy as np
import onnx

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import onnxfuse
from onnxfuse.options import RunOptions
from onnxfuse.parity.entry import home_of
from onnxfuse.parity.reference import Reference
from scripts.matrix.environments import Python
from scripts.matrix.subjects import Subject, corpus
from scripts.matrix.trials import NOISE_FACTOR, distance
from scripts.mutation.budgets import trials
from scripts.mutation.faults import KINDS, change, tensors_of

LEAST_SHOWN = 1e-3
TRIES_FOR_EACH = 6


class Mutants:
    """Variants of one model, which all share one file of weights."""

    def __init__(self, subject: Subject, folder: Path, here: Python) -> None:
        self._subject, self._folder, self._here = subject, folder, here
        self.path, model = folder / "mutant.onnx", onnx.load(subject.path)
        onnx.save(model, self.path, save_as_external_data=True, location="weights")
        self._plain = self.path.read_bytes()
        self._expected = here.run(self.path, subject.feed)
        self.threshold = max(LEAST_SHOWN, NOISE_FACTOR * self._rounding())

    def planted(self, count: int) -> Iterator[tuple[str, str, float]]:
        """The kind of each fault, its place, and how far it moves the real outputs."""
        random = Random(self._subject.name)
        for kind in islice(cycle(KINDS), count):
            for _ in range(TRIES_FOR_EACH):
                model = onnx.ModelProto.FromString(self._plain)
                try:
                    place = KINDS[kind](model, self._folder, random)
                except (IndexError, OverflowError):
                    continue
                if (error := self._error(model)) is not None:
                    yield kind, place, error
                    break

    def _rounding(self) -> float:
        """What a few steps in the last digit of the small weights do to the outputs."""
        model, rng = onnx.ModelProto.FromString(self._plain), np.random.default_rng(0)

        def nudge(array: np.ndarray) -> None:
            array *= 1 + rng.uniform(-3e-7, 3e-7, array.shape).astype(np.float32)

        for _, tensor in tensors_of(model):
            if tensor.data_type == tensor.FLOAT and 32 <= np.prod(tensor.dims) <= 4096:
                change(tensor, self._folder, nudge)
        return self._error(model) or 0.0

    def _error(self, model: onnx.ModelProto) -> float | None:
        self.path.write_bytes(model.SerializeToString())
        found = self._here.run(self.path, self._subject.feed)
        assert not isinstance(self._expected, str), self._expected
        return None if isinstance(found, str) else distance(self._expected, found)


def count_faults(subject: Subject, folder: Path, here: Python, count: int) -> Counter[str]:
    tally: Counter[str] = Counter()
    mutants = Mutants(subject, folder, here)
    with Reference(subject.path, RunOptions(), home=home_of(subject.path)) as reference:
        for kind, place, error in mutants.planted(count):
            tally["planted"] += 1
            if error > mutants.threshold:
                status = reference.check(mutants.path, locate=False).status
                tally.update(["shown", f"{kind}: shown"])
                tally.update(["caught", f"{kind}: caught"] if status == "failed" else [])
                if status != "failed":
                    print(f"{subject.name}: {status}: {kind}: {place}, off by {error:.2g}")
    return tally


def count_alarms(subject: Subject, folder: Path, seeds: int) -> Counter[str]:
    tally: Counter[str] = Counter()
    if seeds:
        onnxfuse.optimize(subject.path, folder / "optimized.onnx", verify=False)
    for seed in range(seeds):
        parity = onnxfuse.verify(subject.path, folder / "optimized.onnx", seed=seed)
        tally.update(["right models", *(["false alarms"] if parity.status != "passed" else [])])
        if parity.status != "passed":
            print(f"{subject.name}: false alarm with seed {seed}: {parity.message}")
    return tally


def count_verdicts(subject: trials.Subject, seed: int) -> Counter[str]:
    tally: Counter[str] = Counter()
    for trial in subject.trials():
        state = "broken" if trial.is_broken else "harmless"
        tally.update([state, *([f"{state}, misjudged"] if trial.is_misjudged else [])])
        if trial.is_misjudged:
            print(
                f"  {subject.task.name}, seed {seed}, {trial.damage} at {trial.degree}: {state},"
                f" lost {trial.lost:.1%}, but {trial.status}: {trial.message}"
            )
    return tally


def judge_budgets(seeds: int, only: str, state_kinds: bool) -> bool:
    def figures(tally: Counter[str]) -> str:
        return (
            f"{tally['broken, misjudged']} of {tally['broken']} broken models passed,"
            f" {tally['harmless, misjudged']} of {tally['harmless']} harmless ones failed"
        )

    total: Counter[str] = Counter()
    for task, seed in product(trials.TASKS, range(seeds)):
        if only in task.name:
            subject = trials.Subject(task, seed, state_kinds=state_kinds)
            tally = count_verdicts(subject, seed)
            print(f"{task.name} (score {subject.score:.3f}): {figures(tally)}", flush=True)
            total += tally
    if not total:
        raise click.UsageError("--only and --seeds leave no model to judge")
    print(f"In all: {figures(total)}")
    return not total["broken, misjudged"] and not total["harmless, misjudged"]


@click.command(help=__doc__)
@click.argument("corpora", nargs=-1, type=Path)
@click.option("--faults", default=24, show_default=True, help="How many to plant in each model.")
@click.option("--seeds", default=5, show_default=True, help="For false alarms, or for each task.")
@click.option("--only", default="", help="Run the models whose names hold this text.")
@click.option("--budgets", is_flag=True, help="Judge the budgets, on synthetic tasks.")
@click.option("--state-kinds", is_flag=True, help="With --budgets, state each output's kind.")
def main(
    corpora: tuple[Path, ...], faults: int, seeds: int, only: str, budgets: bool, state_kinds: bool
) -> None:
    if budgets == bool(corpora):
        raise click.UsageError("give either folders of models or --budgets")
    if budgets:
        sys.exit(not judge_budgets(seeds, only, state_kinds))
    total, here = Counter[str](), Python(optimize=False)
    for subject in (each for folder in corpora for each in corpus(folder) if only in each.name):
        with tempfile.TemporaryDirectory() as scratch:
            tally = count_faults(subject, Path(scratch), here, faults) if faults else Counter()
            tally += count_alarms(subject, Path(scratch), seeds)
        figures = ", ".join(f"{n} {name}" for name, n in tally.items() if ":" not in name)
        print(f"{subject.name}: {figures}", flush=True)
        total += tally
    here.close()
    for name, count in sorted(total.items()):
        print(f"{count:8} {name}")
    sys.exit(total["caught"] < 0.99 * total["shown"] or total["false alarms"] > 0)


if __name__ == "__main__":
    main()
