import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxfuse.errors import InputError
from onnxfuse.parity.entry import verify
from tests.support.networks import invented_cases, parse

X = np.arange(6, dtype=np.float32).reshape(3, 2)


def difference():
    return parse("(float[N,2] x, float[N,2] z) => (float[N,2] y) { y = Sub(x, z) }")


def test_each_form_of_input_file(tmp_path):
    np.savez(tmp_path / "both.npz", x=X, z=X + 1)
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "z.npy", X + 4)
    data_set = tmp_path / "suite" / "test_data_set_0"
    data_set.mkdir(parents=True)
    for index, array in enumerate((X, X + 2)):
        onnx.save_tensor(numpy_helper.from_array(array), data_set / f"input_{index}.pb")
    inputs = [
        tmp_path / "both.npz",
        data_set.parent,
        {"x": X.tolist(), "z": X + 3},
        f"x={tmp_path / 'x.npy'}",
        f"z={tmp_path / 'z.npy'}",
    ]
    cases = invented_cases(difference(), tmp_path, inputs=inputs)
    assert [(case.feed["z"] - case.feed["x"]).mean() for case in cases] == [1, 2, 3, 4]


def test_missing_inputs_are_invented_to_fit(tmp_path):
    (case,) = invented_cases(difference(), tmp_path, inputs=[{"x": X}])
    assert np.array_equal(case.feed["x"], X)
    assert case.feed["z"].shape == X.shape
    assert "the other inputs invented" in case.label


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": [{"w": X}]}, "no input 'w'; it has x float32[N, 2], z float32[N, 2]"),
        ({"inputs": [{"x": X.T}]}, "x is float32[2, 3], but the model expects float32[N, 2]"),
        ({"inputs": [{"x": X.astype(int)}]}, "x is int64[3, 2], but the model expects float32"),
        ({"inputs": [{"x": [[1], [2, 3]]}]}, "x is not a tensor of that type"),
        ({"inputs": ["absent.npz"]}, "absent.npz: No such file"),
        ({"inputs": ["x=absent.npy"]}, "absent.npy: No such file"),
        ({"inputs": ["text.npz"]}, "text.npz is not an .npz file"),
        ({"inputs": ["x=text.npz"]}, "text.npz is not a .npy file"),
        ({"inputs": ["bare.npy"]}, "give it as NAME=bare.npy"),
        ({"inputs": ["pickled.npz"]}, "holds pickled objects"),
        ({"inputs": ["x=bare.npy", "x=bare.npy"]}, "x is given twice"),
        ({"inputs": ["empty"]}, "holds no input_0.pb"),
        ({"dims": {"M": 1}}, "--dim M: the model's dynamic dimensions are: N"),
        ({"dims": {"N": -1}}, "cannot be negative"),
        ({"dims": {"N": 10**12}}, "too large"),
        ({"ranges": {"w": (0, 1)}}, "no input 'w'"),
        ({"ranges": {"x": (1, 0)}}, "the low one first"),
        ({"atol": {"w": 1}}, "--atol: the model has no output 'w'; it has y"),
        ({"rtol": -1}, "--rtol must be a finite number"),
        ({"timeout": 0}, "--timeout must be above 0"),
        ({"provider": "abacus"}, "provider 'abacus' is unknown"),
        ({"custom_op_libraries": ["absent.so"]}, "absent.so does not exist"),
        ({"custom_op_libraries": ["text.npz"]}, "text.npz is not a custom op library"),
    ],
)
def test_bad_input_is_named(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.npz").write_text("not an archive")
    (tmp_path / "empty").mkdir()
    np.save("bare.npy", X)
    np.savez("pickled.npz", x=np.array([{}]))
    with pytest.raises(InputError) as raised:
        verify(difference(), difference(), **options)
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


def test_a_bad_candidate_file_is_bad_input(tmp_path):
    with pytest.raises(InputError, match=r"absent\.onnx"):
        verify(difference(), tmp_path / "absent.onnx")


def test_a_saved_failing_input_fails_again(tmp_path):
    text = """(seq(float[N]) file, string[N] words, bfloat16[2] narrow) => (float[?] y) {
        t = ConcatFromSequence<axis=0>(file) y = %s(t) }"""
    first = verify(parse(text % "Abs"), parse(text % "Relu"), save_failing=tmp_path / "bad.npz")
    again = verify(parse(text % "Abs"), parse(text % "Relu"), inputs=[tmp_path / "bad.npz"])
    assert (first.status, again.status) == ("failed", "failed")
    assert again.failing_case == str(tmp_path / "bad.npz")


def test_an_input_that_the_original_refuses_is_reported():
    fine, clashing = {"x": X, "z": X * 2}, {"x": X, "z": X[:2]}
    partly = verify(difference(), difference(), inputs=[fine, clashing])
    assert (partly.status, partly.cases) == ("passed", ["input 1"])
    assert partly.notes[0].startswith("The original does not run on input 2")
    assert verify(difference(), difference(), inputs=[clashing]).status == "unchecked"
