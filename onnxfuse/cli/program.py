"""The outermost layer: whatever happens, the process ends with a code and no traceback."""

from __future__ import annotations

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
