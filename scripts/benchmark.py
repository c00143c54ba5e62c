"""Measure one part of docs/benchmarks.md, and write its tables. It wants a quiet Linux or macOS."""

import argparse
import sys

from benchmarking import decoders, exact, padding, tasks

PARTS = {"tasks": tasks, "padding": padding, "decoders": decoders, "exact": exact}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="part", required=True)
    for name, part in PARTS.items():
        about = part.__doc__ or ""
        part.add_arguments(commands.add_parser(name, help=about.split("\n")[0], description=about))
    args = parser.parse_args()
    return PARTS[args.part].run(args)


if __name__ == "__main__":
    sys.exit(main())
