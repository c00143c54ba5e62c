"""Each version of each standard op is accounted for, and carried nodes keep their results."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxfuse
from onnxfuse.engine.workspace import Workspace
from onnxfuse.ops.inference import infer_model
from onnxfuse.runtimes.target import Target
from onnxfuse.targets import history, opset
from tests.ops.edge_sizes import parse, session


def test_every_version_change_is_listed_once():
    ops = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    last = onnx.defs.onnx_opset_version()
    changes = [(op, version) for op in ops for version in history.versions(op, 7, last)]
    assert sorted(changes) == sorted([*history.HARMLESS, *history.RESPELLED, *history.BARRIERS])


def test_a_harmless_version_only_adds():
    for op, version in history.HARMLESS:
        old, new = (onnx.defs.get_schema(op, each) for each in (version - 1, version))
        assert len(old.inputs) <= len(new.inputs), (op, version)
        assert new.min_input <= old.min_input, (op, version)
        for name, before in old.attributes.items():
            assert new.attributes[name].default_value == before.default_value, (op, version)
        assert not any(new.attributes[n].required for n in {*new.attributes} - {*old.attributes})


WINDOWS = [
    f"{op} <kernel_shape = [3], strides = [2] {more}> (x)"
    for op in ("AveragePool", "MaxPool", "LpPool")
    for more in ("", ", pads = [1, 0]", ', auto_pad = "SAME_UPPER"', ', auto_pad = "SAME_LOWER"')
]
WINDOWS += [text.replace(">", ", count_include_pad = 1>") for text in WINDOWS[:4]]
CEILINGS = [text.replace(">", ", ceil_mode = 1>") for text in WINDOWS if "Lp" not in text]
SOFTMAXES = [f"{op} <axis = {a}> (x)" for op in ("Softmax", "LogSoftmax", "Hardmax") for a in "012"]
REDUCED = [f"Reduce{op} <axes = [2]> (x)" for op in ("Sum", "Mean", "Max", "Prod", "LogSumExp")]
MOVES = [
    *((7, new, text) for new in (14, 23) for text in [*WINDOWS, *SOFTMAXES, *REDUCED]),
    *((11, 23, text) for text in [*CEILINGS, *SOFTMAXES]),
    (7, 23, 'Upsample <scales = [1.0, 1.0, 1.5], mode = "nearest"> (x)'),
    (8, 23, "Pad <pads = [0, 0, 1, 0, 0, -1]> (x)"),
    (8, 23, "ImageScaler <scale = 2.0, bias = [1.0]> (x)"),
    *((22, 13, text) for text in [*WINDOWS, *CEILINGS, *SOFTMAXES, "ReduceMax (x)"]),
]


@pytest.mark.parametrize(("old", "new", "text"), MOVES)
def test_a_carried_node_keeps_its_results(old, new, text):
    proto = parse("float[A,B,C] x", f"y = {text}", old)
    model = ir.serde.deserialize_model(proto)
    workspace = Workspace(model, Target())
    infer_model(model.graph, workspace.facts)
    opset.hold(workspace)
    if new > old:
        new = min(new, workspace.target.ceiling)
    if "ImageScaler" in text:
        assert new == 9
    try:
        opset.change(workspace, new)
    except onnxfuse.InputError:
        assert new < old
        assert "AveragePool" in text
        return
    before, after = session(proto), session(ir.serde.serialize_model(model))
    for shape in itertools.product((0, 2), (0, 1), (0, 1, 2, 3, 6)):
        feed = {"x": np.random.default_rng(0).normal(size=shape).astype("f")}
        if "Pool" in text and 0 in shape[1:]:
            continue
        if (wanted := before(feed)) is not None:
            found = after(feed)
            assert found is not None, shape
            np.testing.assert_allclose(found["y"], wanted["y"], atol=1e-5, strict=True)


@pytest.mark.parametrize("size", [0, 2])
@pytest.mark.parametrize("lower", [22, 24])
def test_a_window_is_not_dropped(size, lower):
    proto = parse("float[1,2,5,4] x", f"y = Attention <left_window_size = {size}> (x, x, x)", 25)
    proto.graph.output[0].type.CopyFrom(proto.graph.input[0].type)
    with pytest.raises(onnxfuse.InputError):
        onnxfuse.optimize(proto, opset=lower, verify=False)
