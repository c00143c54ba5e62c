"""`--expect`: a model against the outputs of the framework that it came from."""

import numpy as np
import onnx
import pytest

import onnxfuse
from onnxfuse import InputError, ParityError, verify
from tests.support.networks import parse

X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
RIGHT = {"y": np.tanh(X), "z": np.abs(X)}


def model():
    return parse("(float[N,4] x) => (float[N,4] y, float[N,4] z) { y = Tanh(x) z = Abs(x) }")


def data_folder(root, outputs):
    folder = root / "test_data_set_0"
    folder.mkdir()
    named = {"input_0": X} | {f"output_{n}": value for n, value in enumerate(outputs)}
    for name, value in named.items():
        onnx.save_tensor(onnx.numpy_helper.from_array(value), folder / f"{name}.pb")
    return folder


@pytest.mark.parametrize(
    ("arrays", "named", "status"),
    [
        ((), RIGHT, "passed"),
        (tuple(RIGHT.values()), {}, "passed"),
        ((), {name: value.astype(np.float64) for name, value in RIGHT.items()}, "passed"),
        ((), {name: value.astype(np.float16) for name, value in RIGHT.items()}, "passed"),
        ((), RIGHT | {"z": np.abs(X) * 1.001}, "failed"),
        ((), RIGHT | {"z": np.abs(X)[:2]}, "failed"),
    ],
)
def test_an_archive_of_outputs(arrays, named, status, tmp_path):
    np.savez(tmp_path / "out.npz", *arrays, **named)
    assert verify(model(), inputs={"x": X}, expect=tmp_path / "out.npz").status == status


def test_outputs_that_are_not_given_are_named(tmp_path):
    np.save(tmp_path / "y.npy", RIGHT["y"])
    parity = verify(model(), inputs={"x": X}, expect=f"y={tmp_path / 'y.npy'}")
    assert parity.status == "passed"
    assert any("does not hold z" in note for note in parity.notes)


@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (2, "failed")])
def test_a_test_data_folder_needs_no_inputs(factor, status, tmp_path):
    folder = data_folder(tmp_path, [RIGHT["y"] * factor, RIGHT["z"]])
    assert verify(model(), expect=folder).status == status
    assert verify(model(), model(), expect=tmp_path).status == status


def test_a_folder_of_inputs_gets_a_note_that_its_outputs_were_not_used(tmp_path):
    parity = verify(model(), model(), inputs=data_folder(tmp_path, [X, X]))
    assert any("were not used" in note for note in parity.notes)


def test_optimize_saves_nothing_that_misses_the_expected_outputs(tmp_path):
    _, report = onnxfuse.optimize(model(), inputs={"x": X}, expect=[RIGHT])
    assert report.expected.status == "passed"
    with pytest.raises(ParityError, match="--expect"):
        onnxfuse.optimize(model(), tmp_path / "out.onnx", expect=data_folder(tmp_path, [X, X]))
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize(
    ("function", "status"),
    [
        (lambda feed: (np.tanh(feed["x"]), np.abs(feed["x"])), "passed"),
        (lambda feed: {"z": np.abs(feed["x"]), "hidden": None}, "passed"),
        (lambda feed: np.tanh(feed["x"], out=feed["x"]), "passed"),
        (lambda feed: (np.tanh(feed["x"]), np.abs(feed["x"]).clip(max=6)), "failed"),
    ],
)
def test_a_function_gets_the_invented_inputs(function, status):
    assert verify(model(), expect=function).status == status


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "nothing to compare with"),
        ({"expect": [RIGHT]}, "needs the --inputs"),
        ({"expect": [RIGHT, RIGHT], "inputs": {"x": X}}, "2 sets of outputs for 1"),
        ({"expect": [{"logits": X}], "inputs": {"x": X}}, "no output 'logits'"),
        ({"expect": "absent.npz", "inputs": {"x": X}}, "no such file"),
        ({"expect": lambda feed: feed["ids"]}, "raised KeyError"),
        ({"expect": lambda feed: None}, "holds 0 outputs"),
    ],
)
def test_a_bad_expectation_names_its_cause(options, cause):
    with pytest.raises(InputError, match=f"(?i){cause}"):
        verify(model(), **options)
