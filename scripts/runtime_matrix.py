"""Run inputs, and what onnxfuse makes of them, in other runtimes and their older releases.

    python scripts/runtime_matrix.py [CORPUS_DIR ...] --python VENV/bin/python --node NPM_DIR

`--provider NAME PYTHON` runs them on a provider of that Python's onnxruntime. All three flags
repeat. A Python needs numpy and a runtime, and a folder for node needs onnxruntime-web.
With no folder it runs the small models: every form, the examples and the traps. It prints a
Markdown table, and exits 1 if an output fails or differs where its input ran, or if a refusal is
not one that matrix/refusals.py expects.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from scripts.markdown_table import table_head, table_row
from scripts.matrix import subjects
from scripts.matrix.environments import Environment, Node, Python, title
from scripts.matrix.trials import Trial, Trials, faults_of


def groups(corpora: list[Path], folder: Path) -> Iterator[tuple[str, Iterable[subjects.Subject]]]:
    for corpus in corpora:
        yield from ((each.name, [each]) for each in subjects.corpus(corpus))
    if not corpora:
        for opset, dtype in ((14, "float32"), (20, "float32"), (14, "float16")):
            yield f"Forms, opset {opset}, {dtype}", subjects.forms(folder, opset, dtype)
        yield "Examples and traps", subjects.examples(folder)


def cell(trials: list[Trial]) -> str:
    ran = [each for each in trials if each.input_ran]
    same = sum(not each.faults for each in ran)
    if len(trials) > 1:
        return f"{same} of {len(ran)}"
    return "same" if same else "FAULT" if ran else "–"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("corpora", nargs="*", type=Path)
    parser.add_argument("--python", action="append", default=[])
    parser.add_argument("--node", action="append", default=[], type=Path)
    parser.add_argument(
        "--provider", action="append", default=[], nargs=2, metavar=("NAME", "PYTHON")
    )
    parser.add_argument("--only", default="", help="run the models whose names hold this text")
    arguments = parser.parse_args()
    places: list[Environment] = [*map(Python, arguments.python), *map(Node, arguments.node)]
    places += (Python(python, provider=name) for name, python in arguments.provider)
    here, faults = Python(optimize=False), 0
    print(table_head(["Model", *map(title, places)]))
    with tempfile.TemporaryDirectory() as inputs:
        for heading, group in groups(arguments.corpora, Path(inputs)):
            rows = []
            for subject in (each for each in group if arguments.only in each.name):
                with tempfile.TemporaryDirectory() as outputs:
                    trials = Trials(subject, here, Path(outputs))
                    rows.append([trials.run(x, every_target=not arguments.corpora) for x in places])
                for fault in faults_of(rows[-1]):
                    print(fault, file=sys.stderr, flush=True)
                    faults += 1
            if rows:
                columns = map(list, zip(*rows, strict=True))
                print(table_row([heading, *map(cell, columns)]), flush=True)
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
