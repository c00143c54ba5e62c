"""Edits that only take something away are checked against the user's own file."""

from dataclasses import replace

import onnx
import pytest

import onnxfuse
from onnxfuse.files import load_model
from onnxfuse.graph.fingerprint import fingerprint
from onnxfuse.options import Options
from onnxfuse.pipeline.phases import make_plan
from onnxfuse.pipeline.surgery import operated, operation, reopened, restrict
from tests.support.networks import parse, save

EDITS = {"outputs": ["y"], "fix_dims": {"N": 3}, "freeze_initializers": True}


@pytest.fixture
def path(tmp_path):
    model = parse(
        """(float[N,M] x, float g = {2.0}) => (float[N,M] y, float[N,M] z) {
            y = Mul(x, g)
            z = Neg(x)
        }"""
    )
    return save(model, tmp_path)


@pytest.mark.parametrize(("more", "is_copied"), [({}, False), ({"renames": {"y": "w"}}, True)])
def test_only_other_edits_need_a_copy_and_either_can_be_reopened(more, is_copied, path):
    with operated(path, load_model(path).model, make_plan(Options(**EDITS, **more))) as done:
        assert (done.source != path) == is_copied
        assert [node.op_type for node in done.model.graph] == ["Mul"]
        assert [value.shape[0] for value in done.model.graph.inputs] == [3]
        assert fingerprint(reopened(done.source, done.plan)) == fingerprint(done.model)


@pytest.mark.parametrize(
    ("asked", "made", "message"),
    [
        ({"outputs": ["y"]}, {"outputs": ["z"]}, "lacks output y"),
        ({"fix_dims": {"N": 3}}, {"fix_dims": {"N": 3, "M": 3}}, "input x was"),
        ({"fix_dims": {"N": 3}}, {"freeze_initializers": True}, "lacks input g"),
    ],
)
def test_taking_away_the_wrong_thing_fails_parity(asked, made, message, path, monkeypatch):
    monkeypatch.setattr(
        operation, "restrict", lambda graph, edits: restrict(graph, replace(edits, **made))
    )
    with pytest.raises(onnxfuse.ParityError, match=message):
        onnxfuse.optimize(path, **asked)


def test_an_output_that_is_listed_twice_stays_so_unless_outputs_are_chosen(path):
    model = onnx.load(path)
    model.graph.output.append(model.graph.output[0])
    result, _ = onnxfuse.optimize(model, fix_dims={"N": 3}, verify=False)
    assert [each.name for each in result.graph.output] == ["y", "z", "y"]
