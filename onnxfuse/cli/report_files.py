"""The files that `--report` asks for."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from onnxfuse.cli.outcome import Outcome
from onnxfuse.cli.values import is_folder
from onnxfuse.errors import InputError
from onnxfuse.report.optimization import SCHEMA_VERSION
from onnxfuse.version import __version__

EXTENSIONS = (".json", ".md", ".html")
_SIGNATURE = re.compile(rb'\A## onnxfuse: |<title>onnxfuse: |"onnxfuse_version": ')
_HEAD_BYTES = 512


def check_destination(path: Path, other_files: Sequence[str]) -> None:
    """Refuse now what would otherwise fail, or destroy a file, after minutes of work."""
    if path.suffix.lower() not in EXTENSIONS:
        raise InputError(f"--report {path}: the name must end in .json, .md or .html")
    for other in other_files:
        if os.path.realpath(path) == os.path.realpath(other):
            raise InputError(f"--report {path} would overwrite {other}, which this command uses")
    try:
        _require_no_file_of_a_folder(path, other_files)
        if path.is_dir():
            raise InputError(f"--report {path} is a folder")
        folder = next(parent for parent in _real(path).parents if parent.exists())
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise _unwritable(path, error) from error


def _require_no_file_of_a_folder(path: Path, other_files: Sequence[str]) -> None:
    """Within the input or the output folder, only an earlier report may be replaced."""
    tops = (_real(Path(each)) for each in other_files if each)
    names = [_real(path).relative_to(top) for top in tops if top in _real(path).parents]
    for file in (Path(folder, name) for folder in filter(is_folder, other_files) for name in names):
        if file.is_file():
            with file.open("rb") as opened:
                if not _SIGNATURE.search(opened.read(_HEAD_BYTES)):
                    raise InputError(f"--report {path} would take the place of {file}")


def write_report(path: Path, command: str, outcome: Outcome) -> None:
    text = _render(path.suffix.lower(), command, outcome)
    final = _real(path)
    partial = final.with_name(f".onnxfuse-{os.getpid()}.tmp")
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_text(text, encoding="utf-8")
            partial.replace(final)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(path, error) from error


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike Path.resolve, it survives a symlink loop


def _unwritable(path: Path, error: OSError) -> InputError:
    return InputError(f"--report {path} cannot be written: {error.strerror}")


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
