import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from onnxfuse.cli import main

MODELS = Path(__file__).parents[2] / "models"


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command line in a folder that holds a small model, in.onnx."""
    shutil.copy(MODELS / "tiny_convnet.onnx", tmp_path / "in.onnx")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ONNXFUSE_TRACEBACK", raising=False)
    return lambda line: CliRunner().invoke(main, line, catch_exceptions=False)


@pytest.fixture
def use_pipeline(monkeypatch):
    """Puts a function in place of the pipeline, for endings that a real model cannot cause."""

    def use(function):
        pipeline = SimpleNamespace(optimize_file=function)
        monkeypatch.setitem(sys.modules, "onnxfuse.pipeline.optimize", pipeline)

    return use
