import json

import onnx
import onnx_ir as ir
import pytest
from click.testing import CliRunner

from onnxfuse import CustomOp, FusionPattern, InputError, optimize
from onnxfuse.cli import main
from onnxfuse.graph.facts import Facts
from onnxfuse.ops.inference import infer_model
from onnxfuse.patterns import load_extensions
from tests.patterns.models import NORM, model, ops


def output_shapes(inputs, outputs):
    names = ", ".join(f"y{index}" for index in range(len(outputs)))
    proto = model(
        f"g (float[batch,5,8] x) => (float[] z) {{ {names} = my.Op(x)  z = Identity(y0) }}",
        domains=["my"],
    )
    graph, facts = ir.from_proto(proto).graph, Facts(17)
    facts.custom_ops = load_extensions([CustomOp("my::Op", inputs, outputs)]).shape_functions
    infer_model(graph, facts)
    shapes = [facts.shape(value) for value in graph[0].outputs]
    return [shape if shape is None else ",".join(map(str, shape)) for shape in shapes]


@pytest.mark.parametrize(
    ("inputs", "outputs", "expected"),
    [
        (["float[b,n,8]"], ["int64[n, b, 64]", "bool[]"], ["5,batch,64", ""]),
        (["float32[...,w]"], ["float[...,2,w]"], ["batch,5,2,8"]),
        (["float[b,?,?]", "float[...]"], ["float[...]", "float[b]"], [None, "batch"]),
    ],
)
def test_sizes_flow_from_inputs_to_outputs(inputs, outputs, expected):
    assert output_shapes(inputs, outputs) == expected


def test_a_name_that_no_input_binds_is_one_unknown_size():
    a, b, c = output_shapes(["float[...]"], ["float[k]", "float[k]", "float[?]"])
    assert a == b != c


@pytest.mark.parametrize("declared", ["int64[b,n,8]", "float[b,n]", "float[b,n,9]", "float[b,n,n]"])
def test_a_declaration_that_the_model_contradicts_is_an_error(declared):
    with pytest.raises(InputError, match=r"declared to read .*, but 'x' is float\[batch,5,8\]"):
        output_shapes([declared], ["float[b]"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("Op", [], ["float[]"]), "needs a custom domain"),
        (("my::Op", [], []), "'outputs' is empty"),
        (("my::Op", ["flaot[n]"], ["float[]"]), "did you mean 'float'"),
        (("my::Op", ["float"], ["float[]"]), "a type and a shape"),
        (("my::Op", ["float[-1]"], ["float[]"]), "the axis '-1'"),
        (("my::Op", ["float[...,...]"], ["float[]"]), "only once"),
    ],
)
def test_a_wrong_declaration_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        CustomOp(*arguments)


def test_a_declaration_lets_the_graph_behind_the_op_fuse():
    proto = model(f"g (float[n,4] x) => (float[n,8] y) {{ t = my.Op(x) {NORM} }}", domains=["my"])
    declared = CustomOp("my::Op", ["float[n,4]"], ["float[n,8]"])
    assert not optimize(proto, verify=False).report.fusions
    result = optimize(proto, patterns=[declared], runtimes="onnxruntime:1.26", verify=False)
    assert ops(result.model) == ["Op", "LayerNormalization"]


@pytest.fixture
def library():
    return pytest.importorskip("onnxruntime_extensions").get_library_path()


def signs():
    return model(
        f"""g (float[n,8] x) => (float[n,8] y) {{
            a = Tanh(x)  neg, pos = ai.onnx.contrib.NegPos(a)  t = Sub(pos, neg) {NORM} }}""",
        domains=["ai.onnx.contrib"],
    )


def test_a_real_library_runs_the_op_for_parity(library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(signs(), tmp_path / "in.onnx")
    (tmp_path / "ops.toml").write_text("""
        [[op]]
        id = "ai.onnx.contrib::NegPos"
        inputs = ["float[...]"]
        outputs = ["float[...]", "float[...]"]
    """)
    command = "optimize in.onnx out.onnx --patterns ops.toml --report r.json --custom-op-library"
    assert CliRunner().invoke(main, [*command.split(), library]).exit_code == 0
    report = json.loads((tmp_path / "r.json").read_text(encoding="utf-8"))
    assert report["parity"]["status"] == "passed"
    assert report["fusions"] == {"layernorm": 1}


@pytest.mark.parametrize("tail", [[], ["Sub"]])
def test_a_real_custom_op_runs_inside_a_chain(library, tail):
    chain = FusionPattern("spread", ["Tanh", "ai.onnx.contrib::NegPos", *tail], "Spread")
    patterns = [chain, CustomOp("ai.onnx.contrib::NegPos", ["float[...]"], ["float[...]"] * 2)]
    fused, report = optimize(signs(), patterns=patterns, custom_op_libraries=[library])
    assert ops(fused)[0] == "Spread"
    assert report.parity.status == "passed"
    assert optimize(fused, patterns=patterns, verify=False).model == fused


def test_a_chain_with_an_undeclared_custom_op_is_declined():
    chain = FusionPattern("spread", ["Tanh", "ai.onnx.contrib::NegPos"], "Spread")
    declines = optimize(signs(), patterns=[chain], verify=False).report.declines
    assert "types are not declared" in {each.rule: each.reason for each in declines}["spread"]
