"""Flags that several commands share. Each parameter is named as its field in `options.py`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from onnxfuse.cli import values
from onnxfuse.options import CHANNEL_ORDERS, PROVIDERS, RUNTIMES, TARGETS, Options

Function = Callable[..., Any]
Decorator = Callable[[Function], Function]

# The library says what is wrong with a file, so click checks nothing.
FILE = click.Path(readable=False)
RULES, RUNNING, PARITY, REPORTING = "Rewriting", "Running the models", "Parity", "Reporting"
PROGRAM = "Your own program"


class Flag(click.Option):
    """An option that the help lists under a topic."""

    def __init__(self, *args: Any, topic: str, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.topic = topic


def flag(
    topic: str, usage: str, text: str, parse: Function | None = None, **settings: Any
) -> Decorator:
    """Declare a flag as it is typed: "--strip", "--seed N", or "--dim NAME=N ..." to repeat it.

    `field` names the parameter, where that differs from the flag.
    """
    name, *operands = usage.split()
    declarations = [name, settings.pop("field")] if "field" in settings else [name]
    if operands:
        settings |= {"metavar": operands[0], "multiple": operands[-1] == "..."}
    else:
        settings["is_flag"] = True
    if settings.get("multiple"):
        text += " Repeatable."
    if parse:
        settings |= {"type": str, "callback": _callback(parse)}
    return click.option(*declarations, cls=Flag, topic=topic, help=text, **settings)


def together(*decorators: Decorator) -> Decorator:
    def apply(function: Function) -> Function:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def _callback(parse: Function) -> Function:
    def callback(_context: click.Context, _parameter: click.Parameter, text: Any) -> Any:
        try:
            return None if text is None else parse(text)
        except ValueError as error:
            raise click.BadParameter(str(error)) from error

    return callback


def budget(topic: str) -> Decorator:
    limits = {
        "--max-error E": "The largest relative L2 error of any example.",
        "--min-top1 SHARE": "The least share of equal labels, tokens, lines, pixels or detections.",
        "--min-cosine X": "The least cosine of any embedding.",
        "--min-order SHARE": "The least share of pairs of scores that keep their order.",
    }
    return together(
        *(flag(topic, usage, text, values.positive) for usage, text in limits.items()),
        flag(
            topic,
            "--output-kind NAME=KIND ...",
            "What an output holds, where the model does not show it: classes[:AXIS], "
            "thresholds[:NUMBER], labels, embedding[:AXIS], score, numbers or unused.",
            values.kinds,
            field="output_kinds",
        ),
    )


target = together(
    flag(
        RULES,
        "--runtime NAME[:VERSION] ...",
        f"Where the output must run, from that version on: {', '.join(RUNTIMES)}. "
        "By default, onnxruntime from 1.18 on.",
        field="runtimes",
    ),
    flag(
        RULES,
        f"--target {'|'.join(TARGETS)}",
        "fused: fused nodes, with functions that onnxruntime runs. ort: only onnxruntime's "
        "kernels. onnx: only standard ops. By default fused, or onnx for a runtime that needs it.",
        type=click.Choice(TARGETS),
    ),
)
patterns = flag(RULES, "--patterns FILE.toml ...", "Your own chains and custom ops.", type=FILE)
provider = flag(
    RUNNING,
    "--provider NAME",
    f"onnxruntime's execution provider, such as {', '.join(PROVIDERS[1:])}; "
    f"{Options.provider} by default.",
    default=Options.provider,
)
dims = flag(
    RUNNING, "--dim NAME=N ...", "The length of a dynamic dimension.", values.lengths, field="dims"
)
_images = together(
    flag(RUNNING, "--image-size HxW", "The size that images are stretched to.", values.sides),
    flag(
        RUNNING,
        "--image-scale X",
        "What pixels from 0 to 255 are multiplied by, such as 1/255 or 1.",
        values.fraction,
    ),
    flag(RUNNING, "--image-mean A,B,C", "Subtracted from the scaled pixels.", values.numbers),
    flag(RUNNING, "--image-std A,B,C", "What the pixels are then divided by.", values.numbers),
    flag(
        RUNNING,
        f"--channel-order {'|'.join(CHANNEL_ORDERS)}",
        "The order of the colours that the model takes; rgb by default.",
        type=click.Choice(CHANNEL_ORDERS, case_sensitive=False),
    ),
)
running = together(
    flag(
        RUNNING,
        "--inputs SOURCE ...",
        "Real inputs: a .npz, .npy, .csv, .tsv, .jsonl or .txt file, NAME=FILE.npy, or a folder of "
        "images, arrays or test data sets.",
        type=FILE,
    ),
    flag(
        RUNNING,
        "--columns [INPUT=]A,B ...",
        "The columns of a table to use, where their names and contents do not tell.",
        values.columns,
    ),
    flag(
        RUNNING, "--tokenizer FILE", "The tokenizer.json, if it is not beside the model.", type=FILE
    ),
    flag(
        RUNNING,
        "--preprocessor FILE",
        "The preprocessor_config.json for images, if it is not beside the model.",
        type=FILE,
    ),
    _images,
    dims,
    flag(
        RUNNING,
        "--range NAME=LO:HI ...",
        "The range of an invented input's values.",
        values.ranges,
        field="ranges",
    ),
    flag(
        RUNNING,
        "--seed N",
        "The seed of invented inputs and random ops.",
        type=click.IntRange(min=0),
        default=Options.seed,
    ),
    provider,
    flag(
        RUNNING,
        "--runtime-python PATH ...",
        "The interpreter of your deployment environment; the models also run in its runtime.",
        type=FILE,
        field="runtime_pythons",
    ),
    flag(
        RUNNING,
        "--custom-op-library FILE ...",
        "A shared library with kernels for custom ops.",
        type=FILE,
        field="custom_op_libraries",
    ),
    flag(
        RUNNING,
        "--timeout SECONDS",
        f"How long to wait for the runtime; {Options.timeout:g} by default.",
        values.positive,
        default=str(Options.timeout),
    ),
)
program = together(
    flag(
        PROGRAM,
        "--run COMMAND",
        "Your program, whose calls of the model become the inputs, and whose printed results "
        "judge. It runs without a shell and several times, so it writes its files several times "
        "too. {model} stands for the path of the model or the folder.",
    ),
    flag(PROGRAM, "--save-inputs DIR", "Keep the recorded calls, for --inputs.", type=FILE),
)
program_budget = together(
    flag(
        PROGRAM,
        "--min-same SHARE",
        "The least share of its printed results that stay the same; 0.95 by default for a lossy "
        "model.",
        values.positive,
    ),
    flag(
        PROGRAM, "--max-drop X", "How far the last number that it prints may fall.", values.amount
    ),
    flag(PROGRAM, "--max-rise X", "How far that number may rise, as an error rate.", values.amount),
)
comparing = together(
    flag(
        PARITY,
        "--expect SOURCE ...",
        "The outputs that the source framework gave for --inputs: FILE.npz, NAME=FILE.npy, or a "
        "test_data_set folder, which needs no --inputs.",
        type=FILE,
    ),
    flag(PARITY, "--rtol [NAME=]X ...", "Relative tolerance of outputs.", values.tolerances),
    flag(PARITY, "--atol [NAME=]X ...", "Absolute tolerance of outputs.", values.tolerances),
    flag(PARITY, "--save-failing FILE.npz", "Keep the input that shows a mismatch.", type=FILE),
)
reporting = together(
    flag(
        REPORTING,
        "--report FILE ...",
        "Write a .json, .md or .html report, whatever the exit code.",
        type=FILE,
        field="reports",
    ),
    flag(REPORTING, "--quiet", "Print nothing but errors."),
)
