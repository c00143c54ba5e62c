"""The files that `--report` asks for."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxfuse.cli.outcome import Outcome
from onnxfuse.errors import InputError
from onnxfuse.report.optimization import SCHEMA_VERSION
from onnxfuse.version import __version__

if TYPE_CHECKING:
    from onnxfuse.files import SideFile

EXTENSIONS = (".json", ".md", ".html")
_SIGNATURE = re.compile(rb'\A## onnxfuse: |<title>onnxfuse: |"onnxfuse_version": ')
_HEAD_BYTES = 512


def report_file(path: Path, models: Sequence[str], values: Mapping[str, Any]) -> SideFile:
    """Refuse now what would otherwise fail, or destroy a file, after minutes of work."""
    from onnxfuse.files import Guard, SideFile, head_of, is_same

    def is_report(file: Path) -> bool:
        return _SIGNATURE.search(head_of(file)[:_HEAD_BYTES]) is not None

    if path.suffix.lower() not in EXTENSIONS:
        raise InputError(f"--report {path}: the name must end in .json, .md or .html")
    if (failing := values.get("save_failing")) and is_same(path, failing):
        raise InputError(f"--report {path} would overwrite {failing}, which this command uses")
    guard = Guard(models, values, values.get("output"))
    file = SideFile(path, "--report", guard, is_report, follows_link=True)
    with _naming(file):
        file.try_out()
    return file


def write_report(file: SideFile, command: str, outcome: Outcome) -> None:
    text = _render(file.path.suffix.lower(), command, outcome)
    with _naming(file):
        # A file name that is not UTF-8 arrives as surrogates.
        file.write(text.encode("utf-8", "backslashreplace"))


@contextmanager
def _naming(file: SideFile) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        cause = re.sub(r"^cannot write .*?: ", "", str(error))
        raise InputError(f"--report {file} cannot be written: {cause}") from error


def _render(extension: str, command: str, outcome: Outcome) -> str:
    from onnxfuse.render.html import to_html
    from onnxfuse.render.json import to_json
    from onnxfuse.render.markdown import to_markdown

    if extension == ".html":
        return to_html(outcome.report)
    if extension == ".md":
        return to_markdown(outcome.report)
    common = {
        "schema_version": SCHEMA_VERSION,
        "onnxfuse_version": __version__,
        "command": command,
        "exit_code": outcome.exit_code,
        "verdict": outcome.report.verdict,
    }
    return to_json(common | {k: v for k, v in outcome.fields.items() if k not in common})
