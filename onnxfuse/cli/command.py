"""What the commands that read models share: progress, reports, the summary and the exit code."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnxfuse.cli.flags import Flag
from onnxfuse.cli.outcome import Outcome
from onnxfuse.cli.report_files import report_file, write_report
from onnxfuse.cli.streams import print_document, print_error, progress_line, share_one_destination
from onnxfuse.errors import InputError

if TYPE_CHECKING:
    from onnxfuse.files import SideFile


class ModelCommand(click.Command):
    """Its function takes `progress` in place of `reports` and `quiet`, and returns an Outcome."""

    def invoke(self, ctx: click.Context) -> None:
        paths, quiet = map(Path, ctx.params.pop("reports")), ctx.params.pop("quiet")
        reports = [report_file(path, self._models(ctx.params), ctx.params) for path in paths]
        try:
            with progress_line(quiet=quiet) as progress:
                ctx.params["progress"] = progress
                outcome: Outcome = super().invoke(ctx)
        except (Exception, KeyboardInterrupt) as error:
            outcome = Outcome.of_failure(str(self.name), error)
        written = [self._write(file, outcome) for file in reports]
        _tell(outcome, quiet=quiet)
        ctx.exit(outcome.exit_code or (0 if all(written) else InputError.exit_code))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = list(args)  # the parser consumes its list
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            self._report_misuse(words, error)
            raise

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        topics: dict[str, list[tuple[str, str]]] = {}
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                topic = param.topic if isinstance(param, Flag) else list(topics)[-1]
                topics.setdefault(topic, []).append(record)
        for topic, records in topics.items():
            with formatter.section(topic):
                formatter.write_dl(records)

    def _report_misuse(self, words: list[str], error: click.UsageError) -> None:
        """Otherwise CI would publish the report of an earlier run as this one's."""
        lenient = self.make_context(
            self.name, words, resilient_parsing=True, ignore_unknown_options=True
        )
        outcome = Outcome.of_failure(str(self.name), error)
        for path in map(Path, lenient.params.get("reports") or ()):
            with suppress(InputError):
                # The line is not understood, so any word may be meant as a model.
                models = [*self._models(lenient.params), lenient.params.get("output") or ""]
                file = report_file(path, [*models, *lenient.args], lenient.params)
                write_report(file, str(self.name), outcome)

    def _models(self, values: Mapping[str, Any]) -> list[str]:
        files: list[str] = []
        for param in self.params:
            if isinstance(param, click.Argument) and param.name != "output":
                value = values.get(str(param.name)) or ()
                files += [value] if isinstance(value, str) else value
        return files

    def _write(self, file: SideFile, outcome: Outcome) -> bool:
        try:
            write_report(file, str(self.name), outcome)
        except InputError as error:
            print_error(str(error))
            return False
        return True


def _tell(outcome: Outcome, *, quiet: bool) -> None:
    summary = None if quiet else outcome.summary
    if summary:
        print_document(summary)
    if outcome.error and not (summary and share_one_destination()):
        print_error(outcome.error, outcome.last_words)
