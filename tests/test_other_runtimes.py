"""The outputs in runtimes other than onnxruntime. Each is skipped where it is not installed."""

from pathlib import Path

import numpy as np
import pytest

import onnxfuse
from onnxfuse.options import RunOptions
from onnxfuse.verify import Reference

MODELS = sorted((Path(__file__).parents[1] / "models").glob("*.onnx"))
each_model = pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)


def assert_same_results(path, run):
    with Reference(path, RunOptions()) as reference:
        feeds = [case.feed for case in reference.cases]
        expected = reference.runner.run(path, feeds)
    assert len(feeds) > 2
    for feed, wanted in zip(feeds, expected, strict=True):
        for got, want in zip(run(dict(feed)), wanted.values(), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4)


@each_model
def test_standard_output_in_openvino(path, tmp_path):
    openvino = pytest.importorskip("openvino")
    onnxfuse.optimize(path, tmp_path / "out.onnx", target="onnx", opset=20, verify=False)
    settings = {"INFERENCE_PRECISION_HINT": "f32"}
    compiled = openvino.Core().compile_model(tmp_path / "out.onnx", "CPU", settings)
    assert_same_results(path, lambda feed: compiled(feed).to_tuple())


@each_model
def test_default_output_in_nxrt(path, tmp_path):
    nxrt = pytest.importorskip("nxrt")
    # nxrt cannot run a node whose shape depends on the data.
    onnxfuse.optimize(path, tmp_path / "out.onnx", disable=["padding"], verify=False)
    session = nxrt.InferenceSession(str(tmp_path / "out.onnx"))
    assert_same_results(path, lambda feed: session.run(None, feed))
