"""`--outputs` with inner tensors, `--start-at`, `--rename` and `--io-type`."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

import onnxfuse
from onnxfuse.pipeline.surgery import cutting, ports
from tests.support import runtime
from tests.support.blocks import cases
from tests.support.networks import parse

BERT = Path(__file__).parents[2] / "models" / "tiny_bert.onnx"
MODEL = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17]>
    g (float[N,4] x, int64[N] ids, bool flag) => (float[N,4] y, int64[N] best)
    <float[3,4] table = {1,2,3,4,5,6,7,8,9,1,2,3}> {
        [lookup] rows = Gather (table, ids)
        a = Tanh (x)
        b = Mul (a, rows)
        y = If (flag) <then_branch = t () => (float[N,4] p) { p = Sin (b) },
                       else_branch = e () => (float[N,4] q) { q = Cos (b) }>
        best = ArgMax <axis = 1, keepdims = 0> (b)
    }""")
SUBTRACTING = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17]>
    g (float[N] x) => (float[N] y) { a = Sin (x) b = Cos (x) y = Sub (a, b) }""")
FEED = {"x": np.float32([[1, -2, 0.5, 3]]), "ids": np.array([2]), "flag": np.array(True)}
ROWS = np.float32([[9, 1, 2, 3]])
B = np.tanh(FEED["x"]) * ROWS


def names(values):
    return [value.name for value in values]


def test_inner_tensors_become_the_outputs():
    result, report = onnxfuse.optimize(MODEL, outputs=["b", "a"])
    assert (names(result.graph.input), names(result.graph.output)) == (["x", "ids"], ["b", "a"])
    onnx.checker.check_model(result, full_check=True)
    (found,) = runtime.run(result, [{name: FEED[name] for name in ("x", "ids")}])
    np.testing.assert_allclose(found["b"], B, rtol=1e-6)
    assert [each.name for each in report.parity.outputs] == ["b", "a"]


@cases(
    one=(["a"], ["ids", "flag", "a"]),
    two=(["a", "rows"], ["flag", "a", "rows"]),
    read_in_branches=(["b"], ["flag", "b"]),
)
def test_inner_tensors_become_the_inputs(case):
    result, report = onnxfuse.optimize(MODEL, start_at=case[0])
    assert names(result.graph.input) == case[1] and report.parity.status == "passed"
    onnx.checker.check_model(result, full_check=True)
    values = FEED | {"a": np.tanh(FEED["x"]), "rows": ROWS, "b": B}
    (found,) = runtime.run(result, [{name: values[name] for name in case[1]}])
    np.testing.assert_allclose(found["y"], np.sin(B), rtol=1e-5)


@cases(for_the_whole=FEED, for_the_part={"b": B, "flag": FEED["flag"]})
def test_inputs_and_expected_outputs_may_be_those_of_either_model(case):
    flags = {"start_at": "b", "inputs": case, "outputs": "y"}
    assert (
        onnxfuse.optimize(MODEL, expect={"y": np.sin(B)}, **flags).report.expected.status
        == "passed"
    )
    with pytest.raises(onnxfuse.ParityError, match="--expect"):
        onnxfuse.optimize(MODEL, expect={"y": np.cos(B)}, **flags)


def test_a_new_input_takes_a_shape():
    result, _ = onnxfuse.optimize(MODEL, start_at="b", input_shapes={"b": [3, 4]})
    assert [dim.dim_value for dim in result.graph.input[1].type.tensor_type.shape.dim] == [3, 4]
    assert result.graph.output[1].type.tensor_type.shape.dim[0].dim_value == 3


def test_a_tensor_of_unknown_rank_needs_a_shape():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        g (float[N,3] x) => (float y) { u = Squeeze (x) y = ReduceSum <keepdims = 0> (u) }""")
    for flags in ({"outputs": "u"}, {"start_at": "u"}):
        with pytest.raises(onnxfuse.InputError, match="'u', whose number of axes"):
            onnxfuse.optimize(model, **flags)
    result, _ = onnxfuse.optimize(model, start_at="u", input_shapes={"u": ["N", 3]})
    onnx.checker.check_model(result, full_check=True)


def test_in_place_with_external_weights(tmp_path):
    path = tmp_path / "model.onnx"
    onnxfuse.optimize(BERT, path, external_data=True, verify=False)
    report = onnxfuse.optimize(path, path, renames={"input_ids": "ids"}, min_speedup=0.01).report
    assert report.written and names(onnx.load(path).graph.input)[0] == "ids"
    assert len(list(tmp_path.iterdir())) == 2


def test_names_and_types_change():
    renames = {"x": "y", "y": "x", "best": "b"}
    types = {"*": "int32", "y": "float16", "x": "float16"}
    result, _ = onnxfuse.optimize(MODEL, renames=renames, io_types=types, atol={"y": 0.1})
    onnx.checker.check_model(result, full_check=True)
    feed = {"y": FEED["x"].astype(np.float16), "ids": np.int32([2]), "flag": FEED["flag"]}
    (found,) = runtime.run(result, [feed])
    assert {name: each.dtype for name, each in found.items()} == {"x": np.float16, "b": np.int32}
    np.testing.assert_allclose(found["x"], np.sin(B), atol=1e-3)
    assert onnxfuse.optimize(result).model == result


def test_a_transformer_still_fuses_with_int32_inputs():
    result, report = onnxfuse.optimize(BERT, io_types={"*": "int32"}, renames={"input_ids": "ids"})
    assert report.fusions["attention"] == 2 and report.parity.coverage.longest_length > 100
    assert {value.type.tensor_type.elem_type for value in result.graph.input} == {6}


@cases(floats=("float", "1e6", "float16"), integers=("int64", "5000000000", "int32"))
def test_an_output_that_its_new_type_cannot_hold_fails(case):
    wide, number, narrow = case
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        g ({wide}[N] x) => ({wide}[N] y) <{wide} c = {{{number}}}> {{ y = Add (x, c) }}""")
    with pytest.raises(onnxfuse.ParityError, match=f"y reaches .* {narrow} cannot hold"):
        onnxfuse.optimize(model, io_types={"y": narrow})


def test_a_cut_at_the_wrong_place_is_caught(monkeypatch):
    cut = cutting.start_at

    def crossed(starts, graph):
        cut(starts, graph)
        first, second = graph.inputs[-2:]
        first.name, second.name = second.name, first.name

    monkeypatch.setattr(cutting, "start_at", crossed)
    with pytest.raises(onnxfuse.ParityError, match="differs from the whole model's"):
        onnxfuse.optimize(SUBTRACTING, start_at=["a", "b"])


def test_a_rename_of_the_wrong_output_is_caught(monkeypatch):
    rename = ports.rename
    monkeypatch.setattr(ports, "rename", lambda _names, graph: rename({"a": "q", "b": "p"}, graph))
    with pytest.raises(onnxfuse.ParityError, match="differs from the whole model's"):
        onnxfuse.optimize(SUBTRACTING, outputs=["a", "b"], renames={"a": "p", "b": "q"})


@cases(
    unknown=({"outputs": "rowz"}, "no output 'rowz'"),
    node=({"start_at": "lookup"}, "is a node; its result is the tensor rows"),
    in_a_branch=({"outputs": "p"}, "inside a subgraph"),
    weight=({"start_at": "table"}, "an input or a weight"),
    not_needed=({"start_at": "rows", "outputs": "a"}, "no output is computed from rows"),
    hidden_by_another=({"start_at": ["a", "b"]}, "no output is computed from a"),
    output=({"start_at": "y"}, "is an output too"),
    inner_rename=({"renames": {"a": "z"}}, "no input or output 'a'"),
    clash=({"renames": {"x": "y"}}, "would be called 'y'"),
    other_family=({"io_types": {"ids": "float16"}}, "'ids' is int64"),
    unknown_type=({"io_types": {"x": "half"}}, "not one of float16"),
)
def test_a_bad_request_names_its_cause(case):
    with pytest.raises(onnxfuse.InputError, match=case[1]):
        onnxfuse.optimize(MODEL, **case[0])


def test_each_model_of_a_folder_gets_the_edits_that_it_has_names_for(tmp_path):
    (tmp_path / "in").mkdir()
    onnx.save(MODEL, tmp_path / "in" / "first.onnx")
    onnx.save(onnx.load(BERT), tmp_path / "in" / "second.onnx")
    renames = {"rows": "table_rows", "input_ids": "tokens"}
    onnxfuse.optimize_folder(tmp_path / "in", tmp_path / "out", outputs="rows", renames=renames)
    first, second = (onnx.load(tmp_path / "out" / f"{n}.onnx").graph for n in ("first", "second"))
    assert (names(first.output), names(second.input)[0]) == (["table_rows"], "tokens")


def test_inputs_of_the_whole_model_lose_what_the_cut_removed():
    assert onnxfuse.optimize(MODEL, outputs="a", inputs=FEED).report.parity.status == "passed"


WAVE = parse("(float[N, 64] x) => (float[N, 64] y) { s = Mul(x, k)  y = Sin(s) }", k=np.array(9.0))


@cases(
    half_input={"x": "float16"},
    half_output={"y": "float16"},
    half={"*": "float16"},
    double={"*": "float64"},
)
@pytest.mark.parametrize("form", ["arrays", "function"])
def test_expected_outputs_are_those_before_any_rounding(case, form):
    feed = {"x": np.random.default_rng(0).standard_normal((3, 64), np.float32)}

    def check(off):
        def wave(fed):
            return {"y": np.sin(fed["x"] * np.float32(9)) + np.float32(off)}

        expect = wave if form == "function" else wave(feed)
        return onnxfuse.optimize(WAVE, io_types=case, inputs=feed, expect=expect).report

    assert check(0).expected.status == "passed"
    with pytest.raises(onnxfuse.ParityError, match="--expect"):
        check(0.003)


@cases(half="float16", double="float64")
def test_expected_outputs_may_go_with_inputs_of_the_new_type(case):
    x = np.random.default_rng(0).standard_normal((3, 64)).astype(case)
    flags = {"io_types": {"*": case}, "inputs": {"x": x}}
    report = onnxfuse.optimize(WAVE, expect={"y": np.sin(9 * np.float64(x))}, **flags).report
    assert report.expected.status == "passed"


PIXELS = np.random.default_rng(0).integers(0, 256, (2, 4, 3))


def byte_casts(model):
    casts = (node for node in runtime.nodes_in(model.graph) if node.op_type == "Cast")
    return sum(node.attribute[0].i == onnx.TensorProto.UINT8 for node in casts)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
@cases(
    cast=("f = Cast<to = 1>(x)", 0),
    moved=(
        "t = Transpose(x)  a, b = Split(t, two)  c = Concat<axis = 0>(b, a)  f = Cast<to = 1>(c)",
        0,
    ),
    measured=("s = Shape(x)  c = Cast<to = 1>(x)  f = Reshape(c, s)", 0),
    wrapping=("d = Add(x, x)  f = Cast<to = 1>(d)", 1),
)
def test_bytes_become_another_type(case, dtype):
    text = f"(uint8[N, 4, 3] x) => (float[?, ?, ?] y) {{ {case[0]}  y = Sqrt(f) }}"
    model = parse(text, two=np.array([1, 2]))
    result, _ = onnxfuse.optimize(model, io_types={"x": dtype})
    (want,) = runtime.run(model, [{"x": PIXELS.astype(np.uint8)}])
    (got,) = runtime.run(result, [{"x": PIXELS.astype(dtype)}])
    np.testing.assert_array_equal(got["y"], want["y"])
    assert byte_casts(result) == case[1]


def test_pixels_and_labels_become_bytes():
    text = """(float[N, 4, 3] x) => (float[N, 4, 3] y, int64[N, 4] best) {
        y = Sqrt(x)  best = ArgMax<axis = 2, keepdims = 0>(y) }"""
    result, _ = onnxfuse.optimize(parse(text), io_types={"x": "uint8", "best": "uint8"})
    (got,) = runtime.run(result, [{"x": PIXELS.astype(np.uint8)}])
    np.testing.assert_allclose(got["y"], np.sqrt(PIXELS), rtol=1e-6)
    assert got["best"].dtype == np.uint8 and (got["best"] == PIXELS.argmax(2)).all()
    with pytest.raises(onnxfuse.ParityError, match=r"y reaches .* uint8 cannot hold"):
        onnxfuse.optimize(parse(text), io_types={"y": "uint8"})
    with pytest.raises(onnxfuse.ParityError, match=r"input x reaches .* uint8 cannot hold"):
        onnxfuse.optimize(
            parse(text), io_types={"x": "uint8"}, inputs={"x": np.float32(PIXELS / 255)}
        )


def test_a_pattern_leaves_bytes_alone_where_it_has_other_matches():
    model = parse("(uint8[N] x) => (float[N] y) { y = Cast<to = 1>(x) }")
    graph = onnxfuse.optimize(model, io_types={"*": "float16"}).model.graph
    assert [v.type.tensor_type.elem_type for v in (*graph.input, *graph.output)] == [2, 10]


CLASSIFIER = """<ir_version: 8, opset_import: ["" : 15, "ai.onnx.ml" : 1]>
    g (float[N, 2] x) => (int64[N] label, seq(map(int64, float)) table) {
        scaled = ai.onnx.ml.Scaler<offset = [1.0, 0.0], scale = [2.0, 3.0]>(x)
        label, scores = ai.onnx.ml.LinearClassifier<classlabels_ints = [4, 5, 6],
            coefficients = [1.0, 0.0, 0.0, 1.0, 1.0, 1.0], intercepts = [0.0, 0.0, 0.0]>(scaled)
        shares = ai.onnx.ml.Normalizer<norm = "L2">(scores)
        copy = Identity(shares)
        table = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 5, 6]>(copy) }"""


@cases(
    scaled=("scaled", [[3, 4]]),
    scores=("scores", [[3, 4, 7]]),
    before_the_map=("copy", np.array([[3, 4, 7]]) / 74**0.5),
)
def test_a_model_is_cut_after_an_op_of_classical_learning(case):
    name, wanted = case
    model = onnx.parser.parse_model(CLASSIFIER)
    result, _ = onnxfuse.optimize(model, outputs=name, renames={name: "table"})
    onnx.checker.check_model(result, full_check=True)
    rows, width = result.graph.output[0].type.tensor_type.shape.dim
    assert (rows.dim_param, width.dim_value) == ("N", len(wanted[0]))
    (found,) = runtime.run(result, [{"x": np.float32([[2.5, 4 / 3]])}])
    np.testing.assert_allclose(found["table"], wanted, rtol=1e-6)


def test_a_model_starts_after_an_op_of_classical_learning():
    result, _ = onnxfuse.optimize(
        onnx.parser.parse_model(CLASSIFIER), start_at="scaled", outputs="label"
    )
    assert runtime.run(result, [{"scaled": np.float32([[3, -4]])}])[0]["label"] == [4]


@cases(
    dropped=({"outputs": ["y", "b"]}, {"y": np.sin(B), "best": np.array([0])}),
    renamed=({"renames": {"y": "z"}}, {"z": np.sin(B)}),
    rounded=({"renames": {"y": "z"}, "io_types": {"y": "float16"}}, {"z": np.float16(np.sin(B))}),
)
def test_expected_outputs_may_have_the_names_of_either_model(case):
    report = onnxfuse.optimize(MODEL, inputs=FEED, expect=case[1], **case[0]).report
    assert report.expected.status == "passed"
