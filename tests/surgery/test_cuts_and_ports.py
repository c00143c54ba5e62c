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
