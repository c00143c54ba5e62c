import numpy as np
import onnx
import onnxruntime
import pytest

from onnxfuse import CustomOp, FusionPattern, InputError, optimize
from onnxfuse.files.spans import InputFile
from onnxfuse.inspection import inspect
from onnxfuse.report.inspection import Cost, TensorInfo
from tests.patterns.models import EXAMPLES, model, scaled_tanh


def with_weights(proto, **shapes):
    for name, shape in shapes.items():
        weight = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return proto


def perceptron():
    text = """g (float[batch,64] x) => (float[batch,10] y) {
        a = MatMul(x, w1)  b = Add(a, b1)  c = Relu(b)  y = MatMul(c, w2) }"""
    return with_weights(model(text), w1=(64, 32), b1=(32,), w2=(32, 10))


def test_the_figures_of_a_perceptron():
    found = inspect(perceptron(), dims={"batch": 3})
    assert found.inputs == [TensorInfo("x", "float32", ["batch", 64])]
    assert found.outputs == [TensorInfo("y", "float32", ["batch", 10])]
    assert found.opsets == {"": 17}
    assert found.stats.ops == {"MatMul": 2, "Add": 1, "Relu": 1}
    assert [(w.name, w.bytes) for w in found.largest_weights] == [
        ("w1", 8192),
        ("w2", 1280),
        ("b1", 128),
    ]
    assert found.cost == Cost(
        dims={"batch": 3},
        assumed_dims=[],
        flops=2 * 3 * 64 * 32 + 96 + 96 + 2 * 3 * 32 * 10,
        weight_bytes=8192 + 1280 + 128,
        input_bytes=3 * 64 * 4,
        peak_activation_bytes=2 * 96 * 4,
        unsized_values=0,
    )
    assert found.fusions == {"gemm-bias-relu": 1}


@pytest.mark.parametrize(
    ("inputs", "nodes", "expected"),
    [
        ("float[4,3] a, float[4,5] b, float[5] c", "y = Gemm<transA=1>(a, b, c)", 2 * 15 * 4 + 15),
        ("float[7,2,3] a, float[3] b", "y = MatMul(a, b)", 2 * 14 * 3),
        (
            "float[1,4,8,8] x, float[6,2,3,3] w, float[6] b",
            "y = Conv<group=2, strides=[2,2], pads=[1,1,1,1]>(x, w, b)",
            6 * 4 * 4 * (2 * 2 * 9 + 1),
        ),
        ("float[1,4,5] x, float[4,2,3] w", "y = ConvTranspose<strides=[2]>(x, w)", 2 * 20 * 6),
        (
            "float[1,1,5,5] x",
            "y = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)",
            3 * 3 * 4,
        ),
        (
            "float[1,1,3,3] x",
            "s = Constant<value=float[4] {1,1,2,2}>()  r = Resize(x, , s)  y = Neg(r)",
            36,
        ),
        (
            "float[7,2,3] a, float[7,3,5] b",
            'y = Einsum<equation="...ij,...jk->...ik">(a, b)',
            2 * 7 * 2 * 3 * 5,
        ),
        (
            "float[5,2,3] x, float[1,16,3] w, float[1,16,4] r",
            "y = LSTM<hidden_size=4>(x, w, r)",
            2 * 10 * 16 * (3 + 4),
        ),
        (
            "float[2,4,3,8] q, float[2,2,5,8] k, float[2,2,5,6] v",
            "y = Attention(q, k, v)",
            2 * (2 * 4 * 3 * 5) * (8 + 6),
        ),
        ("float[2,3] x", "t = Transpose(x)  s = Shape(t)  y = Add(s, s)", 0),
        (
            "float[6] x, bool c",
            """y = If(c) <then_branch = t () => (float[6] u) { a = Neg(x)  u = Exp(a) },
                          else_branch = e () => (float[6] v) { v = Neg(x) }>""",
            12,
        ),
        (
            "float[6] x",
            """n = Constant<value = int64 {5}>()
            y = Loop(n, , x) <body = b (int64 i, bool c, float[6] s) => (bool d, float[6] t) {
                d = Identity(c)  t = Sin(s) }>""",
            30,
        ),
    ],
)
def test_flops(inputs, nodes, expected):
    proto = model(f"g ({inputs}) => (y) {{ {nodes} }}", opset=23)
    assert inspect(proto).cost.flops == expected


def test_a_value_lives_until_its_last_reader_and_an_output_to_the_end():
    def peak(outputs, last):
        text = f"g (float[100] x) => ({outputs}) {{ a = Sin(x)  b = Cos(a)  c = Tan(b)  {last} }}"
        return inspect(model(text)).cost.peak_activation_bytes

    assert peak("float[100] y", "y = Neg(c)") == 2 * 400
    assert peak("float[100] y", "y = Add(a, c)") == 3 * 400
    assert peak("float[100] y, float[100] a, float[100] b", "y = Neg(c)") == 4 * 400


def test_what_weights_alone_give_is_no_activation():
    text = "g (float[1,64] x) => (float[1,32] y) { t = Transpose(w)  y = MatMul(x, t) }"
    assert inspect(with_weights(model(text), w=(32, 64))).cost.peak_activation_bytes == 32 * 4


def test_a_branch_keeps_alive_what_it_reads():
    proto = model("""g (float[100] x, bool c) => (float[100] y) {
        a = Sin(x)
        y = If(c) <then_branch = t () => (float[100] u) { b = Neg(a)  u = Exp(b) },
                   else_branch = e () => (float[100] v) { v = Neg(x) }> }""")
    assert inspect(proto).cost.peak_activation_bytes == 3 * 400


def test_it_sees_through_local_functions():
    pattern = FusionPattern("squash", ["Mul", "Tanh", "Sub"], "Squash")
    fused = optimize(scaled_tanh(), patterns=[pattern], verify=False).model
    found = inspect(fused, dims={"n": 5})
    assert found.stats.ops == {"onnxfuse::Squash": 1}
    assert (found.cost.flops, found.cost.peak_activation_bytes) == (3 * 20, 2 * 80)


def test_sizes_that_depend_on_data_are_counted_apart():
    proto = model("g (float[8] x) => (int64[1,?] y) { a = Neg(x)  y = NonZero(a) }")
    cost = inspect(proto).cost
    assert (cost.peak_activation_bytes, cost.unsized_values) == (32, 1)


def test_a_declared_custom_op_is_sized():
    proto = model("g (float[n] x) => (float[?,?] y) { t = my.Op(x)  y = Neg(t) }", domains=["my"])
    declared = CustomOp("my::Op", ["float[n]"], ["float[n,16]"])
    assert inspect(proto, dims={"n": 2}).cost.unsized_values == 2
    cost = inspect(proto, dims={"n": 2}, patterns=[declared]).cost
    assert (cost.flops, cost.unsized_values) == (32, 0)


def test_dimensions_without_a_size_are_taken_as_one():
    proto = model("g (float[n,?] x) => (float[n,?] y) { y = Neg(x) }")
    assert inspect(proto).cost.assumed_dims == ["n", "x:1"]
    assert inspect(proto, dims={"x:1": 7}).cost.input_bytes == 28


@pytest.mark.parametrize(
    ("dims", "message"), [({"bacth": 2}, "no input has .*'bacth'.*batch"), ({"batch": -1}, "-1")]
)
def test_a_wrong_dimension_is_refused(dims, message):
    with pytest.raises(InputError, match=message):
        inspect(perceptron(), dims=dims)


@pytest.mark.parametrize("target", ["fused", "onnx"])
def test_it_foretells_what_optimize_does(target):
    path = EXAMPLES / "tiny_decoder.onnx"
    found, report = inspect(path, target=target), optimize(path, target=target, verify=False).report
    assert found.fusions == report.fusions != {}
    assert found.declines == report.declines


def test_it_neither_runs_the_model_nor_reads_its_weights(tmp_path, monkeypatch):
    text = "g (float[n,512] x) => (float[n,256] y) { a = Gemm<transB=1>(x, w, b)  y = Relu(a) }"
    proto, path = with_weights(model(text), w=(256, 512), b=(256,)), tmp_path / "m.onnx"
    onnx.save(proto, path, save_as_external_data=True)
    sizes, read_into = [], InputFile.read_into

    def counting(file, buffer, offset):
        sizes.append(len(buffer))
        read_into(file, buffer, offset)

    monkeypatch.setattr(onnxruntime, "InferenceSession", None)
    monkeypatch.setattr(InputFile, "read_into", counting)
    assert inspect(path).fusions == {"gemm-bias-relu": 1}
    assert 0 < sum(sizes) < 256 * 512 * 4 / 10
