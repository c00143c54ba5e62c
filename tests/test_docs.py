"""Runs the examples in the README and in docs/."""

import re
import shlex
import shutil
from dataclasses import fields
from pathlib import Path

import pytest
from click.testing import CliRunner

import onnxfuse
from onnxfuse.cli import main
from onnxfuse.options import Options

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# A toml block that starts with a comment such as "# patterns.toml" is saved under that name.
FILE_NAME = re.compile(r"# ([\w-]+\.toml)\n")
# Flags whose value must exist before the command runs.
READS = ("--inputs", "--patterns", "--custom-op-library")


def examples(page):
    """The language, the line and the text of each block that can run or be saved."""
    text = page.read_text(encoding="utf-8")
    for block in FENCE.finditer(text):
        language, body = block.groups()
        if language in ("python", "toml") or (language == "sh" and any(commands(body))):
            yield language, text.count("\n", 0, block.start(2)), body


def commands(script):
    for line in script.replace("\\\n", " ").splitlines():
        if line.startswith("onnxfuse "):
            yield shlex.split(line, comments=True)[1:]


def files_read(arguments):
    models = [each for each in arguments if each.endswith((".onnx", ".onnxtxt"))]
    flagged = [arguments[index + 1] for index, each in enumerate(arguments) if each in READS]
    given = [each.rpartition("=")[2] for each in flagged]
    return (models[:1] if arguments[0] == "optimize" else models) + given


@pytest.mark.parametrize("page", [p for p in PAGES if any(examples(p))], ids=lambda p: p.name)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "models", tmp_path / "models")
    monkeypatch.chdir(tmp_path)
    namespace, ran = {"__name__": "example"}, 0
    for language, line, body in examples(page):
        if language == "python":
            # The blank lines make a traceback point into the page.
            exec(compile("\n" * line + body, page, "exec"), namespace)
            ran += 1
        elif language == "toml" and (name := FILE_NAME.match(body)):
            Path(name[1]).write_text(body, encoding="utf-8")
        for arguments in commands(body) if language == "sh" else ():
            missing = [each for each in files_read(arguments) if not Path(each).exists()]
            assert not any(each.startswith("models/") for each in missing)
            if not missing:
                done = CliRunner().invoke(main, arguments, catch_exceptions=False)
                assert done.exit_code == 0, f"onnxfuse {shlex.join(arguments)}\n{done.stderr}"
                ran += 1
    if not ran:
        pytest.skip("its commands are on the reader's own files")


def test_the_api_page_lists_every_name_and_keyword():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    names = [*onnxfuse.__all__, *(each.name for each in fields(Options))]
    assert [name for name in names if f"`{name}`" not in text] == []
