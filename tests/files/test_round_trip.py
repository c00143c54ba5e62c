"""What goes in comes out, including all that onnx_ir alone would drop or reject."""

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnxfuse.files import FileTensor, load_model, model_stats, tensor_head, to_bytes
from tests.files.models import parse, round_trip, run, save, saved, weighted

FUNCTION = '<domain: "local", opset_import: ["" : 18]> f (x) => (y) { t = Abs(x) y = Neg(t) }'


def sparse(name):
    values = numpy_helper.from_array(np.float32([5]), name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64([1])), [3])


def test_loose_dimensions_and_the_argument_are_kept():
    model = parse("g (float[-1,?,N,3] x, float s) => (float[?,?,N,3] y) { y = Mul(x, s) }")
    assert round_trip(model).graph.input == model.graph.input
    assert round_trip(model).graph.output == model.graph.output
    model = weighted()
    load_model(model).model.graph.initializers["a"].name = "renamed"
    assert model == weighted()


def test_a_sparse_initializer_can_be_renamed():
    model = parse("g (float[3] x) => (float[3] y) { y = Add(x, w) }")
    model.graph.sparse_initializer.append(sparse("w"))
    loaded = load_model(model).model
    assert model_stats(loaded, 0).ops == {"Add": 1}
    loaded.graph[0].outputs[0].name = "v"
    result = saved(loaded)
    assert list(result.graph.sparse_initializer) == [sparse("v")]
    assert result.opset_import == model.opset_import
    assert run(result, x=np.ones(3, np.float32)).tolist() == [1, 6, 1]
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [3]))
    assert round_trip(model).graph.sparse_initializer == model.graph.sparse_initializer


@pytest.mark.parametrize("op_type", ["Custom", "f"])
@pytest.mark.parametrize("value", [sparse("s"), [sparse("s")], b"\xff", [b"\xff"]])
def test_attributes_that_onnx_ir_rejects(op_type, value):
    model = parse(f"g (float[3] x) => (float[3] y) {{ y = local.{op_type}(x) }} {FUNCTION}")
    model.graph.node[0].attribute.append(helper.make_attribute("odd", value))
    result = round_trip(model)
    assert result.graph.node == model.graph.node
    assert result.opset_import == model.opset_import
    assert [function.name for function in result.functions] == ["f"]


def test_a_function_that_takes_a_graph_by_reference():
    model = parse("""g (bool c) => (float y) {
            y = local.f<b = t () => (float z) { z = Constant<value = float {1}>() }>(c) }
        <domain: "local", opset_import: ["" : 18]>
        f <b> (c) => (y) { y = If<then_branch: graph = @b, else_branch: graph = @b>(c) }""")
    assert round_trip(model).functions == model.functions


def test_map_types():
    model = parse("g (float[1,2] x) => (seq(map(int64, float)) y) { y = local.ZipMap(x) }")
    assert round_trip(model).graph.output == model.graph.output


def test_fields_from_a_newer_onnx():
    model, field = weighted(), b"\xfa\x07\x05newer"
    for message in model, model.graph, model.graph.node[0]:
        message.MergeFromString(field)
    assert to_bytes(load_model(model).model).count(field) == 3


def test_values_named_by_training_and_annotations_survive_cleanup():
    model = weighted()
    for name in "rate", "scale":
        model.graph.initializer.append(numpy_helper.from_array(np.float32(1), name))
    step = onnx.parser.parse_graph("step () => (float[32,32] new_a) { new_a = Mul(a, rate) }")
    model.training_info.add(algorithm=step).update_binding.add(key="a", value="new_a")
    annotation = model.graph.quantization_annotation.add(tensor_name="h")
    annotation.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="scale")
    loaded = load_model(model).model
    RemoveUnusedNodesPass()(loaded)
    assert loaded.graph.initializers["a"].is_graph_input()
    result = saved(loaded)
    assert result.training_info == model.training_info
    for field in "input", "output", "initializer", "quantization_annotation":
        assert getattr(result.graph, field) == getattr(model.graph, field)


def test_ir3_initializers_are_constants_and_are_listed_again():
    model = weighted()
    model.ir_version = 3
    model.graph.input.extend(helper.make_tensor_value_info(n, 1, [32, 32]) for n in "ab")
    loaded = load_model(model).model
    assert [value.name for value in loaded.graph.inputs] == ["x"]
    assert saved(loaded).graph.input == model.graph.input
    loaded.ir_version = 8
    assert len(saved(loaded).graph.input) == 1


def test_equal_names_are_made_unique():
    model = parse("g (float[1,32] x) => (float[1,32] y) { a = Neg(x) b = Exp(a) y = Add(a, b) }")
    loaded = load_model(model).model
    for node in loaded.graph:
        node.name, node.outputs[0].name = "same", "y"
    assert np.array_equal(run(saved(loaded)), run(model))
    assert saved(loaded).graph.output == model.graph.output


def test_a_long_chain_in_reverse_is_sorted():
    model = parse("g (float v0) => (float v10000) {}")
    model.graph.node.extend(
        helper.make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in reversed(range(10_000))
    )
    nodes = round_trip(model).graph.node
    assert [node.input[0] for node in nodes] == [f"v{i}" for i in range(10_000)]


@pytest.mark.parametrize("dtype", [np.float32, np.int64, ml_dtypes.bfloat16, ml_dtypes.int4])
def test_inline_weights_stay_on_disk(tmp_path, dtype):
    array = (np.arange(3001) % 7).astype(dtype)
    tensor = numpy_helper.from_array(array, "w")
    tensor.metadata_props.add(key="from", value="test")
    model = parse("g () => (float[1] y) { y = local.Use(w, c) }")
    model.graph.initializer.append(tensor)
    model.graph.node.append(helper.make_node("Constant", [], ["c"], value=tensor))
    loaded = load_model(save(model, tmp_path / "m.onnx")).model
    for held in (
        loaded.graph.initializers["w"].const_value,
        loaded.graph[0].attributes["value"].value,
    ):
        assert isinstance(held, FileTensor)
        assert np.array_equal(held.numpy(), array)
        assert tensor_head(held, 11) == tensor_head(ir.tensor(array), 11) == tensor.raw_data[:11]
    result = saved(loaded)
    assert result.graph.initializer[0] == result.graph.node[0].attribute[0].t == tensor


def test_lazy_and_strided_tensors_are_written():
    loaded = load_model(weighted()).model
    a, b = loaded.graph.initializers.values()
    array = a.const_value.numpy().T
    a.const_value = ir.Tensor(array)
    b.const_value = ir.LazyTensor(lambda: ir.Tensor(array * 2), b.dtype, b.shape)
    written = [numpy_helper.to_array(tensor) for tensor in saved(loaded).graph.initializer]
    assert np.array_equal(written, [array, array * 2])


def test_stats_count_through_functions():
    body = "a = local.f(x) b = local.f(a) c = Constant <value = float {1}> () y = Add(b, c)"
    stats = model_stats(
        load_model(parse(f"g (float x) => (float y) {{{body}}} {FUNCTION}")).model, 7
    )
    assert (stats.nodes, stats.inlined_nodes, stats.bytes, stats.opset) == (3, 5, 7, 18)
    assert (stats.ops, stats.weight_bytes) == ({"local::f": 2, "Add": 1}, {"float32": 4})
