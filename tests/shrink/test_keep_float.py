import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import onnxfuse
from onnxfuse.cli import main
from onnxfuse.errors import InputError
from tests.shrink.models import normal, ops_at_load, parse, stored_types


def layers(dtype=np.float32):
    """The first product is fused with its bias, and the second takes a factor into its weight."""
    name = {np.float32: "float", np.float16: "float16"}[dtype]
    weights = {
        "up.weight": normal(32, 48, scale=0.2),
        "up.bias": normal(48),
        "down.weight": normal(48, 40, seed=1, scale=0.2),
        "factors": 1 + normal(40, scale=0.1),
        "head[0]": normal(32, 40, seed=2, scale=0.2),
    }
    text = f"""g ({name}[N, 32] x) => ({name}[N, 32] y) {{
        ["/up/MatMul"] a = MatMul(x, "up.weight")  ["/up/Add"] b = Add(a, "up.bias")  h = Relu(b)
        ["/down/MatMul"] c = MatMul(h, "down.weight")  d = Mul(c, factors)  t = Tanh(d)
        y = Gemm<transB = 1>(t, "head[0]") }}"""
    return parse(text, **{key: each.astype(dtype) for key, each in weights.items()})


def sizes_in(model, dtype=onnx.TensorProto.FLOAT):
    sizes = (np.prod(each.dims) for each in model.graph.initializer if each.data_type == dtype)
    return sorted(size for size in sizes if size >= 1024)


@pytest.mark.parametrize(
    ("patterns", "kept"),
    [
        ("/up/MatMul", [32 * 48]),
        ("/up/Add", [32 * 48]),
        ("/down/*", [48 * 40]),
        ("down.weight", [48 * 40]),
        ("c", [48 * 40]),
        ("head[0]", [32 * 40]),
        (["Gemm", "*up*"], [32 * 40, 32 * 48]),
    ],
)
def test_a_layer_is_found_by_its_names_in_the_input(patterns, kept):
    options = {"precision": "int8-dynamic", "keep_float": patterns, "verify": False}
    model, report = onnxfuse.optimize(layers(), **options)
    assert sizes_in(model) == kept and stored_types(model)["int8"] == 3 - len(kept)
    assert sum("--keep-float" in each for each in report.shrink.kept_wide.values()) == len(kept)


@pytest.mark.parametrize("precision", ["fp16", "int8", "int4", "mixed-fp16"])
def test_every_mode_spares_it(precision):
    options = {"precision": precision, "keep_float": "/up/*", "verify": False}
    assert sizes_in(onnxfuse.optimize(layers(), **options).model) == [32 * 48]


def test_a_float16_layer_stays_float16():
    options = {"precision": "int8-dynamic", "keep_float": "Gemm", "verify": False}
    model = onnxfuse.optimize(layers(np.float16), **options).model
    assert sizes_in(model, onnx.TensorProto.FLOAT16) == [32 * 40] and not sizes_in(model)


def test_a_convolution_and_an_activation_stay_in_float_among_integer_ones(tmp_path):
    text = """g (float[N, 16, 9, 9] x) => (float[N, 16, 1, 1] y) {
        a = Conv(x, w0)  [gate] s = Sigmoid(a)  b = Mul(a, s)  c = Conv(b, w1)
        p = MaxPool<kernel_shape = [1, 1]>(c)  [spared] d = Conv(p, w2)  f = Conv(d, w3)
        y = Conv(f, w4) }"""
    weights = {
        f"w{i}": normal(16, 16, *[3 if i < 4 else 1] * 2, seed=i, scale=0.1) for i in range(5)
    }
    model = onnxfuse.optimize(
        parse(text, **weights),
        precision="int8-static",
        keep_float=["gate", "spared"],
        max_error=1,
        inputs=[{"x": normal(4, 16, 9, 9)}],
    ).model
    loaded = ops_at_load(model, tmp_path)
    assert (loaded["QLinearConv"], loaded["Conv"], loaded["QuickGelu"]) == (3, 2, 1)
    assert weights["w2"].tobytes() in {each.raw_data for each in model.graph.initializer}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"keep_float": "down", "precision": "int8"}, r"did you mean '\*down\*'"),
        ({"keep_float": "up.wieght", "precision": "int8"}, "did you mean 'up.weight'"),
        ({"keep_float": "Gemm"}, "--precision or --prune; give one"),
    ],
)
def test_a_pattern_that_can_do_nothing_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        onnxfuse.optimize(layers(), **options)


def test_in_a_folder_one_model_must_match(tmp_path):
    (folder := tmp_path / "in").mkdir()
    onnx.save(layers(), folder / "a.onnx")
    other = parse("g (float[N, 32] x) => (float[N, 32] y) { y = MatMul(x, w) }", w=normal(32, 32))
    onnx.save(other, folder / "b.onnx")
    command = ["optimize", str(folder), str(tmp_path / "out"), "--precision", "int8", "--no-verify"]
    assert CliRunner().invoke(main, [*command, "--keep-float", "nothing"]).exit_code == 2
    assert CliRunner().invoke(main, [*command, "--keep-float", "/up/*"]).exit_code == 0
    found = [sizes_in(onnx.load(tmp_path / "out" / name)) for name in ("a.onnx", "b.onnx")]
    assert found == [[32 * 48], []]


@pytest.mark.parametrize("target", ["fused", "onnx"])
def test_a_bias_stands_for_its_layer(target):
    text = """g (float[N, S, 32] x) => (float[N, S, 40] y) {
        a = MatMul(x, first)  b = Add(bias, a)  h = Sin(b)  y = MatMul(h, second) }"""
    model = parse(text, first=normal(32, 48), bias=normal(48), second=normal(48, 40))
    options = {"precision": "int8-dynamic", "keep_float": "bias", "verify": False}
    assert sizes_in(onnxfuse.optimize(model, target=target, **options)[0]) == [32 * 48]
