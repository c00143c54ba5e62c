import shlex
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from onnxfuse.cli import main

HEAD = "import os, sys, time\nimport numpy as np\nimport onnxruntime as ort\n"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    (home := tmp_path / "project" / "work").mkdir(parents=True)
    monkeypatch.chdir(home)
    monkeypatch.delenv("ONNXFUSE_TRACEBACK", raising=False)


@pytest.fixture
def cli():
    return lambda *words: CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


@pytest.fixture
def program():
    """Saves some code, and gives the command that runs it."""

    def save(code, *arguments):
        Path("program.py").write_text(HEAD + code, encoding="utf-8")
        return shlex.join([sys.executable, "program.py", *arguments])

    return save
