"""Optimize generated models for every target, and count and save the ones that go wrong.

    python scripts/fuzz.py --count 20000 --seed 0 --save build/fuzz

Model N of a run comes from the seed `--seed` + N, so `--seed N --count 1` makes it again.
"""

from __future__ import annotations

import sys
from collections import Counter
from pathlib import Path
from random import Random

import click
import numpy as np
import onnx

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from onnxfuse.run.runner import Runner
from tests.generated.models import generate
from tests.generated.trial import trial
from tests.support.judge import TARGETS, FaultError, Original


def save_case(original: Original, stem: Path) -> None:
    """The model, and each feed in the form that `--inputs` takes."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(original.model, stem.with_suffix(".onnx"))
    for index, feed in enumerate(original.feeds):
        np.savez(stem.with_suffix(f".{index}.npz"), **feed)


def print_counts(title: str, counts: Counter[str]) -> None:
    print(title)
    for name, count in counts.most_common():
        print(f"{count:8} {name}")


@click.command(help=__doc__)
@click.option("--count", default=1000, show_default=True, help="How many models to generate.")
@click.option("--seed", default=0, show_default=True, help="The seed of the first model.")
@click.option("--save", default="build/fuzz", type=Path, show_default=True, help="For failures.")
@click.option("--rotate", is_flag=True, help="Give each model one target, in turn, not all three.")
@click.option("--vision", is_flag=True, help="Add Transposes and the blocks of vision models.")
def main(count: int, seed: int, save: Path, rotate: bool, vision: bool) -> None:
    outcomes: Counter[str] = Counter()
    rewrites: Counter[str] = Counter()
    failed, runner = False, Runner()
    for number in range(seed, seed + count):
        try:
            original, flags = generate(Random(number), for_vision=vision)
        except Exception as error:
            outcomes["the original does not run"] += 1
            print(f"{number}: the original does not run: {str(error)[:300]}", flush=True)
            continue
        kinds = set()
        for target in [TARGETS[number % len(TARGETS)]] if rotate else TARGETS:
            try:
                report = trial(original, runner, target=target, **flags)
                rewrites.update(report.fusions | report.simplifications if report else {})
                outcomes.update([] if report else ["runs refused with exit 2, for their flags"])
            except FaultError as fault:
                kinds.add(fault.kind)
                print(
                    f"{number} --target {target} {flags}: {' '.join(str(fault).split())[:300]}",
                    flush=True,
                )
        if kinds:
            failed = True
            save_case(original, save / str(number))
        outcomes.update(kinds or ["passed"])
    print_counts("Rewrites in the results that passed:", rewrites)
    print_counts(f"Of {count} models:", outcomes)
    sys.exit(failed)


if __name__ == "__main__":
    main()
