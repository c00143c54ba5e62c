"""What `--runtime` and the default allow, judged by the files alone."""

from dataclasses import replace
from pathlib import Path

import onnx
import pytest
from click.testing import CliRunner

import onnxfuse
from onnxfuse.cli import main
from onnxfuse.graph.nodes import kind_of
from onnxfuse.ops import FUNCTIONS
from onnxfuse.options import RUNTIMES, TARGETS
from onnxfuse.pipeline import phases
from onnxfuse.runtimes.deployment import Deployment
from onnxfuse.runtimes.provider import provider_named
from tests.ops.draws import WITHOUT_CPU_KERNELS
from tests.runtimes.forms import FORMS, form
from tests.support.judge import NEWEST, Original

MODELS = Path(__file__).parents[2] / "models"
BERT, DECODER = MODELS / "tiny_bert.onnx", MODELS / "tiny_decoder.onnx"


def optimized(model, **options):
    return onnxfuse.optimize(model, verify=False, **options)


def opset_of(model):
    return next(each.version for each in model.opset_import if not each.domain)


def nodes_of(model):
    return [node for body in (model.graph, *model.functions) for node in body.node]


def ops_of(model):
    return {kind_of(node.domain, node.op_type) for node in nodes_of(model)}


def cli(*words):
    done = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    return done.exit_code, " ".join(done.output.split())


@pytest.mark.slow
def test_the_forms_hold_every_function_and_every_kernel_that_a_lowering_names():
    written = set()
    for name in FORMS:
        for options in ({}, *({"runtimes": NEWEST, "target": each} for each in TARGETS)):
            written |= ops_of(optimized(form(name)[0], **options).model)
    # The profile for CUDA lists what the lowerings can choose from, FusedGemm aside.
    kernels = set(provider_named("cuda").ops) | {"ms.FusedGemm"}
    kernels -= set(WITHOUT_CPU_KERNELS)
    assert (FUNCTIONS | kernels) - written == set()


@pytest.mark.parametrize("target", [None, "ort"])
@pytest.mark.parametrize("name", FORMS)
def test_the_default_holds_nothing_that_1_18_lacks(name, target):
    model, report = optimized(form(name)[0], target=target)
    assert opset_of(model) <= 20 and model.ir_version <= 10
    assert not any(each.overload for each in (*nodes_of(model), *model.functions))
    assert [(each.runtime, each.since) for each in report.runs_on] == [("onnxruntime", "1.18")]


@pytest.mark.parametrize("name", ["convolutions", "epilogues_of_rows"])
def test_the_default_holds_no_form_that_cuda_refuses(name):
    model, _ = optimized(form(name)[0])
    activations = {
        each.s for node in nodes_of(model) for each in node.attribute if each.name == "activation"
    }
    assert "ms.FusedGemm" not in ops_of(model) and activations <= {b"Relu"}


@pytest.mark.parametrize("name", FORMS)
def test_the_default_counts_every_fusion_that_the_newest_release_gets(name):
    model = form(name)[0]
    default, newest = (optimized(model, runtimes=each).report.fusions for each in ((), NEWEST))
    assert set(newest) - {"row-attention"} <= set(default)  # Its Loop is for the CPU alone.


@pytest.mark.parametrize(
    ("runtime", "opset", "ir_version"),
    [("onnxruntime:1.16", 19, 9), ("onnxruntime:1.20", 21, 10), ("openvino:2024.6", 21, 14)],
)
def test_a_newer_model_is_lowered_to_what_the_runtime_reads(runtime, opset, ir_version):
    newer = optimized(DECODER, target="onnx").model
    assert opset_of(newer) == 23
    model, report = onnxfuse.optimize(newer, runtimes=runtime)
    assert report.parity.status == "passed"
    assert opset_of(model) <= opset and model.ir_version <= ir_version
    assert not {"Attention", "RMSNormalization", "RotaryEmbedding"} & ops_of(model)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_each_runtime_gets_a_fitting_target_and_the_same_results(runtime):
    model, feed = form("encoder")
    result, report = Original(model, [feed]).optimize(runtimes=runtime)
    standard = runtime in ("openvino", "opencv", "tensorrt")
    assert report.target == ("onnx" if standard else "fused")
    assert standard == all(not node.domain for node in nodes_of(result))
    assert [each.runtime for each in report.runs_on] == [runtime]


def test_a_target_that_the_runtime_cannot_run_gives_way_and_says_so():
    _, report = optimized(BERT, runtimes="openvino", target="fused")
    assert report.target == "onnx" and any("--target fused" in note for note in report.notes)


def test_several_runtimes_get_what_all_of_them_run():
    model, report = optimized(DECODER, runtimes=[NEWEST, "openvino:2024.6"])
    assert opset_of(model) <= 21 and all(not node.domain for node in nodes_of(model))
    assert [each.runtime for each in report.runs_on] == ["onnxruntime", "openvino"]


def test_a_node_that_cannot_fit_is_named(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        g (float[2,2] x) => (float y) { [determinant] y = Det(x) }""")
    onnx.save(model, tmp_path / "in.onnx")
    code, text = cli("optimize", tmp_path / "in.onnx", tmp_path / "o.onnx", "--runtime", "openvino")
    assert (code, "Det 'determinant'" in text) == (2, True), text
    assert not (tmp_path / "o.onnx").exists()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("onxruntime", "did you mean onnxruntime"),
        ("onnxruntime:new", "not a version"),
        ("onnxruntime:1.10", "from 1.16 on"),
    ],
)
def test_a_bad_runtime_is_exit_2(given, cause):
    code, text = cli("optimize", BERT, "--dry-run", "--runtime", given)
    assert (code, cause in text) == (2, True), text


def test_the_summary_says_where_the_file_runs_and_where_that_was_checked():
    _, text = cli("optimize", BERT, "--dry-run")
    assert "Runs on onnxruntime 1.18 and later (checked on 1." in text
    _, text = cli("optimize", BERT, "--dry-run", "--runtime", "tensorrt")
    assert "tensorrt 8.6 and later (by its documented ops; not run)" in text


def test_inspect_names_the_node_that_sets_the_limit(tmp_path):
    optimized(DECODER, output=tmp_path / "newer.onnx", target="onnx")
    _, text = cli("inspect", tmp_path / "newer.onnx")
    assert "onnxruntime 1.23 and later" in text and "node RMSNormalization_1" in text


def test_an_older_installed_onnxruntime_gets_only_what_it_can_check(monkeypatch):
    monkeypatch.setattr(phases, "installed_version", lambda: "1.20.1")
    model, report = onnxfuse.optimize(DECODER, target="onnx")
    assert opset_of(model) <= 21 and any("installed" in note for note in report.notes)
    assert opset_of(optimized(DECODER, target="onnx").model) == 23


def test_the_installed_onnxruntime_is_no_claim():
    deployment = replace(Deployment.of(["openvino"], None, "cpu", None), checker="1.20.1")
    assert [each.runtime.name for each in deployment.target_for(17).deployed] == ["openvino"]
