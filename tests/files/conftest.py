import os
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from onnxfuse.cli import main


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command line in an empty folder, under the usual umask, and checks its exit code."""

    def run(line, exit_code=0):
        done = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
        assert done.exit_code == exit_code, done.output
        assert not list(Path().rglob(".onnxfuse-*"))
        return " ".join(done.output.split())

    (tmp_path / "a" / "b").mkdir(parents=True)  # The folders above hold no other test's models.
    monkeypatch.chdir(tmp_path / "a" / "b")
    umask = os.umask(0o022)
    yield run
    os.umask(umask)
