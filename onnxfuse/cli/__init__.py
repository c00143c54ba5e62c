"""The `onnxfuse` command. Commands import the library only when they run, so help is instant."""

import atexit
import gc

import click

from onnxfuse.cli.bench import bench_command
from onnxfuse.cli.inspect import inspect_command
from onnxfuse.cli.optimize import optimize_command
from onnxfuse.cli.program import Program
from onnxfuse.cli.rules import rules_command
from onnxfuse.cli.verify import verify_command
from onnxfuse.version import __version__


@click.group(
    "onnxfuse",
    cls=Program,
    commands=[optimize_command, verify_command, bench_command, inspect_command, rules_command],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="onnxfuse %(version)s")
def main() -> None:
    """Optimize ONNX models, and check the result before it is saved.

    \b
    Exit codes: 0 done, 1 parity failed, 2 bad usage or input,
                3 parity could not be checked, 4 a gate failed.
    """
    # Imports and graphs make millions of objects that live to the end, so collecting is waste.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
