"""A published BERT, optimized for real."""

import os
from collections import Counter

import onnx
import pytest

import onnxfuse

pytestmark = pytest.mark.skipif(
    not os.environ.get("ONNXFUSE_DOWNLOAD_MODELS"), reason="set ONNXFUSE_DOWNLOAD_MODELS=1"
)


def download(file):
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")


def count(model):
    return Counter(f"{node.domain}::{node.op_type}" for node in model.graph.node)


def test_every_block_is_fused_and_parity_holds(tmp_path):
    model, report = onnxfuse.optimize(download("model.onnx"), tmp_path / "out.onnx")
    ops = count(model)
    assert ops["com.microsoft::LayerNormalization"] == 13
    assert ops["com.microsoft::FusedAttention"] == 6
    assert ops["onnxfuse::MatMulBiasGelu"] == 6
    assert report.parity.status == "passed"
    assert report.rewrite_checks.checked == report.rewrite_checks.total
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)


def test_gelu_stands_alone_without_its_epilogue():
    model, _ = onnxfuse.optimize(download("model.onnx"), disable=["gemm-bias-gelu"], verify=False)
    assert count(model)["com.microsoft::Gelu"] == 6


def test_a_wrong_rule_is_named_where_rounding_is_amplified(tanh_for_erf):
    with pytest.raises(onnxfuse.ParityError, match="--disable gelu"):
        onnxfuse.optimize(download("model_quantized.onnx"))
