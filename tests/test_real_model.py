"""A published BERT, optimized for real."""

import os
from collections import Counter
from itertools import zip_longest
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

import onnxfuse
from tests.support.runtime import run

pytestmark = pytest.mark.skipif(
    not os.environ.get("ONNXFUSE_DOWNLOAD_MODELS"), reason="set ONNXFUSE_DOWNLOAD_MODELS=1"
)

# Eight topics of thirty lines each, written for this test and model-labelled.
REQUESTS = Path(__file__).parent / "support" / "requests.tsv"
POOLING = """<ir_version: 6, opset_import: ["" : 11]>
    pooling (float[N, S, 384] last_hidden_state, int64[N, S] attention_mask)
        => (float[N, 384] embedding) {
        real = Cast<to = 1>(attention_mask)
        weights = Unsqueeze<axes = [2]>(real)
        kept = Mul(last_hidden_state, weights)
        total = ReduceSum<axes = [1], keepdims = 0>(kept)
        embedding = LpNormalization(total) }"""


def download(file):
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", file)


def count(model):
    return Counter(f"{node.domain}::{node.op_type}" for node in model.graph.node)


def test_every_block_is_fused_and_parity_holds(tmp_path):
    model, report = onnxfuse.optimize(download("onnx/model.onnx"), tmp_path / "out.onnx")
    ops = count(model)
    assert ops["com.microsoft::LayerNormalization"] == 13
    assert ops["com.microsoft::FusedAttention"] == 6
    assert ops["onnxfuse::MatMulBiasGelu"] == 6
    assert report.parity.status == "passed"
    assert report.rewrite_checks.checked == report.rewrite_checks.total
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)


def test_gelu_stands_alone_without_its_epilogue():
    model, _ = onnxfuse.optimize(
        download("onnx/model.onnx"), disable=["gemm-bias-gelu"], verify=False
    )
    assert count(model)["com.microsoft::Gelu"] == 6


def test_a_wrong_rule_is_named_where_rounding_is_amplified(tanh_for_erf):
    with pytest.raises(onnxfuse.ParityError, match="--disable gelu"):
        onnxfuse.optimize(download("onnx/model_quantized.onnx"))


def embedder():
    """With the mean pooling that its model card prescribes."""
    model = onnx.load(download("onnx/model.onnx"))
    pooling = onnx.parser.parse_model(POOLING).graph
    model.graph.node.extend(pooling.node)
    model.graph.output[0].CopyFrom(pooling.output[0])
    return model


def embed(path, lines):
    from tokenizers import Tokenizer

    tokenizer, feeds = Tokenizer.from_file(download("tokenizer.json")), []
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0 on
        tokenizer = tokenizer.compile()
    tokens = [tokenizer.encode(line) for line in lines]
    for start in range(0, len(lines), 16):
        rows = [each.ids[: sum(each.attention_mask)] for each in tokens[start : start + 16]]
        ids = np.int64([*zip_longest(*rows, fillvalue=0)]).T
        feeds.append({"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids})
    results = run(onnx.load(path), feeds, optimised=True)
    return np.concatenate([each["embedding"] for each in results])


def precision_at_r(embeddings, topics):
    """Each line searches the others. Of as many hits as its topic has, this share is of it."""
    similar, alike = embeddings @ embeddings.T, np.equal.outer(topics, topics)
    np.fill_diagonal(similar, -np.inf)
    hits = np.argsort(-similar)[:, : alike[0].sum() - 1]
    return np.take_along_axis(alike, hits, 1).mean()


@pytest.mark.slow
def test_auto_keeps_the_score_of_a_search_on_unseen_lines(tmp_path, speeds):
    speeds(1, 2)  # A busy machine would keep the exact output, and leave nothing to judge.
    rows = [line.split("\t") for line in REQUESTS.read_text("utf-8").splitlines()]
    (given := tmp_path / "given.txt").write_text("\n".join(line for _, line in rows[::2]), "utf-8")
    topics, unseen = map(list, zip(*rows[1::2], strict=True))
    onnx.save(embedder(), source := tmp_path / "in.onnx")
    output, tokenizer = tmp_path / "out.onnx", download("tokenizer.json")

    onnxfuse.optimize(source, output, precision="auto", inputs=given, tokenizer=tokenizer)

    assert output.stat().st_size < source.stat().st_size / 2
    assert count(onnx.load(output))["::MatMulInteger"] >= 18  # of 36 weight products
    before, after = embed(source, unseen), embed(output, unseen)
    score = precision_at_r(before, topics)
    assert score > 0.45  # Chance gives 0.12.
    assert precision_at_r(after, topics) > score - 0.01
    # The score shrugs off much noise, so the default budget is held to its word as well.
    cosines = np.sum(before * after, 1)
    assert np.mean(cosines >= 0.99) >= 0.95 and cosines.min() > 0.98
