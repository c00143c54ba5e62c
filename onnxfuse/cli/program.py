"""The outermost layer: whatever happens, the process ends with a code and no traceback."""

from __future__ import annotations

import glob
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import click

from onnxfuse.cli.failures import diagnose, unwinding_on_signals
from onnxfuse.cli.streams import print_error


class Program(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def main(self, args: Sequence[str] | None = None, *rest: Any, **extra: Any) -> NoReturn:
        extra["standalone_mode"] = False
        if args is None and sys.platform == "win32":
            args = [each for word in sys.argv[1:] for each in _expanded(word)]
        code: int | None
        try:
            with unwinding_on_signals():
                code = super().main(args, *rest, **extra)
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            code = error.exit_code
        except (Exception, KeyboardInterrupt) as error:
            code, message = diagnose(error)
            print_error(message)
        sys.exit(code or 0)


def _expanded(word: str) -> list[str]:
    """Windows leaves * to the program. click would also expand it in the names of outputs."""
    is_pattern = word.lower().endswith(".onnx") and ("*" in word or "?" in word)
    return (is_pattern and sorted(glob.glob(word))) or [word]  # noqa: PTH207
