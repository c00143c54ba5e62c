"""Files for a provider that is not installed: what they hold, and what the summary says."""

import sys

import numpy as np
import onnx
import onnx.inliner
import onnxruntime as ort
import pytest

import onnxfuse
from onnxfuse.inspection import inspect
from onnxfuse.options import PROVIDERS, provider_name
from tests.runtimes.forms import FORMS, form
from tests.runtimes.test_deployment import BERT, DECODER, cli, nodes_of, ops_of, opset_of, optimized
from tests.support import runtime
from tests.support.networks import parse

INSTALLED = {provider_name(each) for each in ort.get_available_providers()}
ABSENT = [each for each in PROVIDERS if each not in INSTALLED]
STANDARD_ONLY = ["tensorrt", "openvino", "coreml"]
ATTENTIONS = [name for name in FORMS if "attention" in name or name == "encoder"]
MICROSOFT = ', "com.microsoft" : 1'

without_cuda = pytest.mark.skipif("cuda" in INSTALLED, reason="has CUDA")


def covered(model, **options):
    record = inspect(model, **options).runs_on[0]
    return {each.provider for each in record.providers if each.since}


def attention_operands(model, feed):
    """The shapes of the query, the keys and the mask of each MultiHeadAttention, as it runs."""
    model = onnx.inliner.inline_local_functions(model)
    nodes = [each for each in model.graph.node if each.op_type == "MultiHeadAttention"]
    names = [[*node.input, "", "", ""] for node in nodes]
    wanted = {each[i] for each in names for i in (0, 1, 5)} - {"", *feed}
    wanted -= {each.name for each in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted)
    values = feed | runtime.run(model, [feed])[0]
    for node, own in zip(nodes, names, strict=True):
        heads = next(each.i for each in node.attribute if each.name == "num_heads")
        yield heads, *(values[own[i]].shape if own[i] else None for i in (0, 1, 5))


@pytest.mark.parametrize("provider", ABSENT)
def test_a_file_is_written_and_the_summary_says_where_it_was_checked(provider):
    model, report = onnxfuse.optimize(DECODER, provider=provider)
    assert report.parity.status == "passed" and report.parity.runtimes == [
        f"onnxruntime {ort.__version__}"
    ]
    assert any(provider in note and "ran on the CPU" in note for note in report.parity.notes)
    (record,) = report.runs_on
    assert [each.provider for each in record.providers] == [provider] and not record.checked_on
    assert provider in covered(model)
    assert optimized(model, provider=provider).model == model


@pytest.mark.parametrize("given", ["DirectML", "DmlExecutionProvider", "DML"])
def test_other_spellings_of_a_name(given):
    assert optimized(BERT, provider=given).report.runs_on[0].providers[0].provider == "dml"


@pytest.mark.parametrize("provider", STANDARD_ONLY)
@pytest.mark.parametrize(
    ("target", "earlier"),
    [("fused", None), ("onnx", None), ("ort", {}), (None, {"target": "onnx"})],
    ids=str,
)
def test_a_provider_that_compiles_gets_old_standard_ops(provider, target, earlier):
    source = DECODER if earlier is None else optimized(DECODER, **earlier).model
    model, report = optimized(source, provider=provider, target=target)
    assert report.target == "onnx" and not model.functions
    assert not any(node.domain for node in nodes_of(model))
    if earlier != {"target": "onnx"}:
        assert opset_of(model) <= 20
    assert not {"Attention", "RMSNormalization", "RotaryEmbedding"} & ops_of(model)


@pytest.mark.parametrize("name", ATTENTIONS)
@pytest.mark.parametrize(
    "options",
    [
        {"provider": "dml"},
        {"provider": "dml", "runtimes": "onnxruntime:1.24"},
        {"runtimes": "onnxruntime-web:1.31"},
    ],
    ids=str,
)
def test_a_kernel_that_broadcasts_no_mask_gets_it_whole(name, options):
    source, feed = form(name)
    model, report = optimized(source, **options)
    assert report.fusions["attention"]
    for heads, query, keys, mask in attention_operands(model, feed):
        assert mask in (None, (query[0], heads, query[1], keys[-2]))
        assert len(keys) == 3 or "provider" not in options


def test_attention_of_an_earlier_run_is_made_to_fit():
    source, feed = form("grouped_attention_with_cache")
    earlier = optimized(source, runtimes="onnxruntime:1.32", target="ort").model
    assert [len(each[2]) for each in attention_operands(earlier, feed)] == [4]
    assert "dml" not in covered(earlier)
    model = onnxfuse.optimize(earlier, provider="dml").model
    assert all(len(each[2]) == 3 for each in attention_operands(model, feed))


@pytest.mark.parametrize("runtimes", [(), "onnxruntime-web"])
def test_webgpu_gets_no_attention_kernel(runtimes):
    model, report = optimized(BERT, provider="webgpu", runtimes=runtimes)
    assert "ms.MultiHeadAttention" not in ops_of(model) and report.fusions["layernorm"]
    assert [each.runtime for each in report.runs_on] == [runtimes or "onnxruntime"]


def test_a_provider_is_not_dropped_beside_a_runtime_that_has_none():
    report = optimized(BERT, provider="cuda", runtimes="opencv").report
    assert [(each.runtime, len(each.providers)) for each in report.runs_on] == [
        ("opencv", 0),
        ("onnxruntime", 1),
    ]


def test_cuda_gets_no_shape_that_follows_the_data_and_the_default_tells_of_its_own():
    source = form("encoder_of_first_token")[0]
    assert "NonZero" not in ops_of(optimized(source, provider="cuda").model)
    model, report = optimized(source)
    assert "NonZero" in ops_of(model)
    assert [each.uncapturable for each in report.runs_on[0].providers] == [None, "NonZero"]


@pytest.mark.parametrize("name", ["wide_layers", "wide_convolutions"])
@pytest.mark.parametrize("options", [{"provider": "tensorrt"}, {"runtimes": "tensorrt"}], ids=str)
def test_tensorrt_gets_int8_around_zero(name, options):
    source, feed = form(name)
    given = {"inputs": [feed, {key: -x for key, x in feed.items()}], "max_error": 0.2}
    model, report = onnxfuse.optimize(source, precision="int8-static", **given, **options)
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    zeros = [stored[n.input[2]] for n in model.graph.node if n.op_type.endswith("uantizeLinear")]
    assert zeros and all(each.dtype == np.int8 and not each.any() for each in zeros)
    if "provider" in options:
        assert report.shrink.speedup is None
    else:
        assert any("Nothing was timed in tensorrt" in note for note in report.notes)


@pytest.mark.parametrize(
    ("zero", "runs"),
    [(np.int8(0), True), (np.int8(3), False), (np.uint8(0), False), (np.uint8(128), False)],
    ids=repr,
)
def test_inspect_claims_tensorrt_only_around_zero(zero, runs):
    text = """(float[4] x) => (float[4] y) {
        q = QuantizeLinear(x, step, zero)  y = DequantizeLinear(q, step, zero) }"""
    model = parse(text, step=0.1, zero=zero)
    assert (inspect(model, runtimes="tensorrt").runs_on[0].since is not None) == runs
    assert covered(model) == set(PROVIDERS) - (set() if runs else {"tensorrt"})


def test_runs_on_names_the_providers(tmp_path):
    _, text = cli("optimize", BERT, tmp_path / "out.onnx")
    assert "with providers CPU, CUDA (not run)" in text and "OpenVINO" not in text
    assert "ms.LayerNormalization" in ops_of(onnx.load(tmp_path / "out.onnx"))
    _, text = cli("inspect", tmp_path / "out.onnx")
    assert "OpenVINO" in text.partition("Not on")[2]
    assert covered(BERT) == set(PROVIDERS)
    standard, report = optimized(BERT, target="onnx")
    assert "openvino" not in covered(standard)
    assert any("on OpenVINO" in each for each in report.suggestions)


def test_an_op_that_only_some_providers_have():
    text = (
        "(float[1, 2, 2560] x) => (float[1, 2, 1280] y) { y = com.microsoft.BiasSplitGelu(x, b) }"
    )
    model = parse(text, imports=MICROSOFT, b=np.linspace(-1, 1, 2560))
    assert covered(model) == {"cuda", "dml", "webgpu"}
    kept, report = onnxfuse.optimize(model, provider="dml")
    assert "ms.BiasSplitGelu" in ops_of(kept) and report.parity.status == "passed"
    assert any("BiasSplitGelu" in note and "expansion" in note for note in report.parity.notes)
    with pytest.raises(onnxfuse.UnverifiableError):
        onnxfuse.optimize(model)


@without_cuda
@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize(
    ("node", "formula"),
    [
        ("BiasAdd(x, b, x)", lambda x, b: x + b + x),
        (
            "SwiGLU<activation_alpha = 0.5>(x)",
            lambda x, b: x[..., :2] / (1 + np.exp(-x[..., :2] / 2)) * x[..., 2:],
        ),
    ],
    ids=["BiasAdd", "SwiGLU"],
)
def test_an_expansion_is_the_formula_and_can_fail(node, formula, opset):
    b, x = np.float32([1, 2, 3, 4]), np.float32([[[0.5, -1, 2, 3]]])
    text = f"(float[1, 1, 4] x) => (float[1, 1, W] y) {{ y = com.microsoft.{node} }}"
    model = parse(text, opset, MICROSOFT, b=b)
    options = {"provider": "cuda", "inputs": {"x": x}}
    assert onnxfuse.optimize(model, expect={"y": formula(x, b)}, **options).report.expected
    with pytest.raises(onnxfuse.ParityError):
        onnxfuse.optimize(model, expect={"y": formula(x, b) * 1.01}, **options)


@without_cuda
@pytest.mark.parametrize("more", [[], ["--runtime-python", sys.executable]], ids=["here", "there"])
@pytest.mark.parametrize(
    "words",
    [
        ["verify", BERT, BERT],
        ["bench", BERT],
        ["optimize", BERT, "--dry-run", "--tune"],
        ["optimize", BERT, "--dry-run", "--min-speedup", "1", "--no-verify"],
    ],
    ids=["verify", "bench", "tune", "min-speedup"],
)
def test_the_cpu_stands_in_for_no_timing_and_no_verify(words, more):
    code, text = cli(*words, "--provider", "cuda", *more)
    assert (code, "not installed" in text, "onnxruntime-gpu" in text) == (2, True, True), text


@without_cuda
def test_an_environment_without_the_provider_runs_on_its_cpu():
    report = onnxfuse.optimize(BERT, provider="cuda", runtime_pythons=sys.executable).report
    assert len(report.parity.runtimes) == 2 and not report.runs_on[0].checked_on
    assert any("ran on the CPU" in note for note in report.parity.notes)


@without_cuda
def test_mixed_precision_for_a_missing_gpu_is_measured_with_its_rounding():
    errors = [
        onnxfuse.optimize(
            form("wide_layers")[0], precision="mixed-fp16", provider=each
        ).report.shrink.error
        for each in ("cpu", "cuda")
    ]
    assert errors[1] > errors[0] / 2


@pytest.mark.parametrize(
    ("given", "cause"), [("cudda", "did you mean cuda"), ("qnn", "profiles only of")]
)
def test_a_provider_without_a_profile_must_be_there(given, cause):
    code, text = cli("optimize", BERT, "--dry-run", "--provider", given)
    assert (code, cause in text) == (2, True), text
