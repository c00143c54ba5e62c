"""A `Try` line keeps what the folder's own loader reads, or says that it does not."""

import json
import shlex

import onnx
import pytest

import onnxfuse
from tests.rules.skip.test_padding import encoder, masked_mean
from tests.support.graphs import Graph
from tests.support.networks import parse

BLOCK = """t{0} = Transpose<perm = [0, 1, 3, 2]>({1})  s{0} = MatMul({1}, t{0})
    {2} = Softmax<axis = -1>(s{0})  {3} = MatMul({2}, {1})"""
SPEECH = f"""(float[B, 2, S, 4] x) => (float[B, 2, S, 4] logits,
    float[B, 2, S, S] decoder_attentions_0, float[B, 2, S, S] cross_attentions_0) {{
    {BLOCK.format(1, "x", "decoder_attentions_0", "h")}
    {BLOCK.format(2, "h", "cross_attentions_0", "logits")} }}"""
HEADS = {"alignment_heads": [[0, 1]]}
GENAI = {"model": {"decoder": {"outputs": {"output_cross_qk_names": "cross_attentions_%d"}}}}


def embedder():
    x, mask = encoder(g := Graph())
    return g.model(x, masked_mean(g, x, mask))


def advice(model, folder, files, place="model.onnx", **options):
    (path := folder / place).parent.mkdir(exist_ok=True)
    onnx.save(model, path)
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    report = onnxfuse.optimize(path, verify=False, **options).report
    return [each for each in report.suggestions if each.startswith("--outputs")]


@pytest.mark.parametrize("place", ["model.onnx", "onnx/model.onnx"])
@pytest.mark.parametrize(
    ("files", "loader"),
    [
        ({"config.json": {}}, "transformers.js"),
        ({"config.json": "{broken"}, "optimum"),
        ({"config.json": {}, "modules.json": []}, "sentence-transformers"),
        ({"genai_config.json": {}}, "onnxruntime-genai"),
    ],
)
def test_dropping_the_tokens_of_an_embedder_comes_with_its_cost(files, loader, place, tmp_path):
    model = embedder()
    (line,) = advice(model, tmp_path, files, place)
    assert f"drops {model.graph.output[0].name}," in line and loader in line


def test_without_a_loader_there_is_nothing_to_say(tmp_path):
    (line,) = advice(embedder(), tmp_path, {"notes.json": {}})
    assert "is exact" in line and "drops" not in line


def test_an_edited_model_is_still_of_its_folder(tmp_path):
    model = embedder()
    renames = {model.graph.input[0].name: "features"}
    (line,) = advice(model, tmp_path, {"config.json": {}}, renames=renames)
    assert "drops" in line


@pytest.mark.parametrize(
    "files",
    [{"generation_config.json": HEADS}, {"config.json": HEADS}, {"genai_config.json": GENAI}],
    ids=lambda files: next(iter(files)),
)
def test_maps_that_give_timestamps_are_kept_first(files, tmp_path):
    safe, other = advice(parse(SPEECH), tmp_path, files)
    assert shlex.split(safe)[1] == "logits,cross_attentions_0" and "drops" not in safe
    assert other.startswith("--outputs logits ") and "drops cross_attentions_0" in other


@pytest.mark.parametrize("settings", [{}, {"alignment_heads": None}, "[]"])
def test_maps_that_nothing_asks_for_may_go(settings, tmp_path):
    files = {"config.json": {}, "generation_config.json": settings}
    assert advice(parse(SPEECH), tmp_path, files) == [
        "--outputs logits is exact, and lets 2 more attention blocks fuse."
    ]
