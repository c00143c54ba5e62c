"""Optimize every model in a folder for each target, and print what was fused as Markdown.

    python scripts/coverage.py DIR [--target T] [--models NAME ...] [-- FLAGS FOR OPTIMIZE]

A block or norm counts as fused only when its primitive ops are gone with functions inlined.
The error is the largest relative L2 error of any output on DIR/NAME.*.npz, between the original
with onnxruntime's optimisation off and the result in a default session.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from markdown_table import table_head, table_row
from measures import Census, census, open_session, relative_error

from onnxfuse.options import TARGETS

LEFTOVERS = ("ReduceMean", "Erf", "Softmax")
HEADERS = [
    *("Model", "Target", "Attention fused", "Norms fused", *LEFTOVERS),
    *("Nodes", "Inlined", "Size", "Exit", "Error"),
]


@dataclass(frozen=True)
class Original:
    path: Path
    counts: Census
    trials: list[tuple[dict[str, np.ndarray], list[np.ndarray]]]


def study(path: Path, inputs: str) -> Original:
    feeds = [dict(np.load(file)) for file in sorted(path.parent.glob(f"{path.stem}.{inputs}.npz"))]
    session = open_session(path, optimize=False) if feeds else None
    trials = [(feed, session.run(None, feed)) for feed in feeds] if session else []
    return Original(path, census(path), trials)


def error_cell(original: Original, result: Path) -> str:
    if not original.trials:
        return "no inputs"
    try:
        session = open_session(result)
        errors = [relative_error(want, session.run(None, feed)) for feed, want in original.trials]
    except Exception as error:  # onnxruntime's errors share no base class
        print(f"{original.path.stem}: {error}", file=sys.stderr)
        return "does not run"
    return f"{max(errors):.0e}" if max(errors) else "0"


def measure(original: Original, target: str, flags: list[str], totals: Counter[str]) -> list[str]:
    before = original.counts
    totals.update(models=1, blocks=before.attention_blocks, norms=before.norms)
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, original.path.name)
        command = ["onnxfuse", "optimize", str(original.path), str(result), "--target", target]
        code = subprocess.run([sys.executable, "-m", *command, "--quiet", *flags]).returncode
        if code:
            untouched = [f"0/{before.attention_blocks}", f"0/{before.norms}"]
            return [*untouched, *[""] * len(LEFTOVERS), str(before.nodes), "", "", str(code), ""]
        after, error = census(result), error_cell(original, result)
    blocks = max(0, before.attention_blocks - after.ops["Softmax"])
    norms = max(0, before.norms - after.loose_norms)
    totals.update(done=1, fused_blocks=blocks, fused_norms=norms)
    return [
        f"{blocks}/{before.attention_blocks}",
        f"{norms}/{before.norms}",
        *(str(after.ops[op]) for op in LEFTOVERS),
        f"{before.nodes} → {after.nodes}",
        str(after.ops.total()),
        f"{after.bytes / before.bytes:.3f}",
        str(code),
        error,
    ]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--target", action="append", choices=TARGETS, help="default: all")
    parser.add_argument("--models", nargs="+", metavar="NAME", help="default: all")
    parser.add_argument("--inputs", default="*", help="'small' uses only NAME.small.npz")
    split = argv.index("--") if "--" in argv else len(argv)
    args, flags = parser.parse_args(argv[:split]), argv[split + 1 :]
    paths = sorted(args.folder.glob("*.onnx"))
    if args.models:
        paths = [args.folder / f"{name}.onnx" for name in args.models]
    if not paths or not all(path.is_file() for path in paths):
        parser.error(f"models are missing from {args.folder}")

    totals: dict[str, Counter[str]] = {target: Counter() for target in args.target or TARGETS}
    print(table_head(HEADERS, text_columns=2))
    for path in paths:
        original = study(path, args.inputs)
        for target, total in totals.items():
            cells = measure(original, target, flags, total)
            print(table_row([path.stem, target, *cells]), flush=True)
    print()
    for target, total in totals.items():
        print(
            f"- `{target}`: {total['fused_blocks']} of {total['blocks']} attention blocks and "
            f"{total['fused_norms']} of {total['norms']} norms fused; "
            f"{total['done']} of {total['models']} models exit 0."
        )
    return 0 if all(total["done"] == total["models"] for total in totals.values()) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
