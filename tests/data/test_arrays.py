"""`--inputs` with arrays as people save them."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxfuse
from onnxfuse import InputError
from onnxfuse.options import Options
from onnxfuse.parity.folder_flags import flags_by_model
from tests.support.feeds import read_feeds
from tests.support.networks import parse

ROWS = np.arange(24, dtype=np.float32).reshape(6, 4) + 0.25


def doubler(shape="N,4", op="Add"):
    return parse(f"(float[{shape}] x) => (float[{shape}] y) {{ y = {op}(x, x) }}")


def masked(batch="N"):
    return parse(f"""(float[{batch},4] x, int64[{batch},4] mask) => (float[{batch},4] y) {{
        kept = Cast <to = 1> (mask)  y = Mul(x, kept) }}""")


def save(name, *unnamed, **arrays):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    (np.save if name.endswith(".npy") else np.savez)(name, *unnamed, **arrays)


def save_every_form():
    for number, row in enumerate(ROWS):
        save(f"archives/{number}.npz", x=row[None])
        save(f"singles/{number}.npy", row)
        save(f"nested/{number}/x.npy", row.astype(float))
        save(f"nested/{number}/label.npy", number)
    Path("archives/._0.npz").write_bytes(b"what macOS puts beside it")
    Path("archives/preview.png").write_bytes(b"")
    save("float64.npz", x=ROWS.astype(float))
    save("float16.npz", x=ROWS.astype(np.float16))
    save("labels.npz", x=ROWS, labels=np.arange(6))
    save("unnamed.npz", ROWS)
    save("stacked.npz", x=ROWS[:, None])
    save("bare.npy", ROWS)


@pytest.mark.parametrize("batch", ["N", "1"])
def test_every_form_gives_the_same_rows(batch):
    save_every_form()
    for source in sorted(Path().iterdir()):
        fed = np.concatenate([feed["x"] for feed in read_feeds(doubler(f"{batch},4"), source)])
        assert fed.dtype == np.float32 and np.array_equal(fed, ROWS), source


def test_a_fault_on_one_row_of_many_is_found_and_named():
    save("rows.npz", x=np.float64([[0] * 4, [2] * 4, [3] * 4]), labels=[0, 1, 2])
    parity = onnxfuse.verify(doubler("1,4"), doubler("1,4", "Mul"), inputs="rows.npz")
    assert (parity.status, parity.failing_case) == ("failed", "rows.npz, row 2")
    assert any("no input for labels" in note for note in parity.notes)


@pytest.mark.parametrize(
    ("shape", "saved", "fed"),
    [
        ("N,4", ROWS[0], [ROWS[:1]]),
        ("2,4", ROWS[0], [ROWS[[0, 0]]]),
        ("4,4", ROWS, [ROWS[:4], ROWS[[4, 5, 4, 5]]]),
        ("4", ROWS[:2], [ROWS[0], ROWS[1]]),
        ("N,1", ROWS[0], [ROWS[0][:, None]]),
        ("N,C,W", ROWS, [ROWS[None]]),
    ],
)
def test_rows_are_batched_as_the_model_takes_them(shape, saved, fed):
    save("x.npy", saved)
    assert [each["x"].tolist() for each in read_feeds(doubler(shape), "x.npy")] == [
        each.tolist() for each in fed
    ]


@pytest.mark.parametrize("sources", [["set"], ["set/x.npy", "set/mask.npy"]])
def test_files_that_are_named_after_inputs_go_together(sources):
    save("set/x.npy", ROWS)
    save("set/mask.npy", np.eye(6, 4))
    feeds = read_feeds(masked(1), *sources)
    assert [(each["x"][0, 0], each["mask"].sum()) for each in feeds[3:5]] == [
        (12.25, 1),
        (16.25, 0),
    ]


@pytest.mark.parametrize(
    ("model", "arrays", "cause"),
    [
        (doubler(), {"x": ROWS.astype(float) * 1e39}, "too large for the model's float32"),
        (doubler(), {"x": ROWS.astype(np.uint8)}, "x is uint8"),
        (doubler("3,H,W"), {"x": np.ones((8, 8, 3), "f")}, r"x is float32\[8, 8, 3\]"),
        (doubler("4"), {"x": ROWS[:, 0]}, r"x is float32\[6\]"),
        (doubler("1,4"), {"x": ROWS[:0]}, r"x is float32\[0, 4\]"),
        (masked(), {"x": ROWS, "masks": ROWS > 0}, "no input 'masks'"),
        (masked(), {"x": ROWS, "mask": ROWS}, "mask is float32"),
        (masked(1), {"x": ROWS, "mask": np.ones((5, 4), int)}, r"x is float32\[6, 4\]"),
    ],
)
def test_what_would_be_misread_is_refused(model, arrays, cause):
    save("odd.npz", **arrays)
    with pytest.raises(InputError, match=cause):
        read_feeds(model, "odd.npz")


@pytest.mark.parametrize("batch", [1, 4])
def test_expected_rows_are_divided_like_the_inputs(batch):
    save("x.npy", ROWS)
    save("right.npy", ROWS * 2)
    save("wrong.npy", ROWS * [[2], [2], [2], [2], [2], [3]])
    model = doubler(f"{batch},4")
    found = [onnxfuse.verify(model, inputs="x.npy", expect=f"{n}.npy") for n in ("right", "wrong")]
    assert [each.status for each in found] == ["passed", "failed"]


def test_audio_is_pointed_to_run():
    Path("clips").mkdir()
    Path("clips/a.wav").touch()
    with pytest.raises(InputError, match=r"holds audio.*--run"):
        read_feeds(doubler(), "clips")


def shares(sources, **models):
    paths = [Path("in", *name.split("__")).with_suffix(".onnx") for name in models]
    for path, model in zip(paths, models.values(), strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        onnx.save(model, path)
    flags = flags_by_model(paths, Options(inputs=sources))
    return [[Path(each).as_posix() for each in flags[path].inputs] for path in paths]


def test_each_model_of_a_folder_gets_its_own_subfolder():
    save("saved/a.onnx/0001.npz", x=ROWS)
    save("saved/onnx/a.onnx/0001.npz", x=-ROWS)
    found = shares("saved", onnx__a=doubler(), a=doubler(), b=doubler())
    assert found == [["saved/onnx/a.onnx"], ["saved/a.onnx"], []]
    assert read_feeds(doubler(), "saved/onnx")[0]["x"].max() < 0
    with pytest.raises(InputError, match="the inputs of several models"):
        read_feeds(doubler(), "saved")
    with pytest.raises(InputError, match=r"has no model onnx/a\.onnx"):
        shares("saved", a=doubler())


def test_arrays_go_to_the_model_that_uses_them_all():
    save("both.npz", x=ROWS, mask=np.ones((6, 4), int))
    assert shares("both.npz", a=doubler(), b=masked()) == [[], ["both.npz"]]


def test_labels_are_left_out_beside_rows_and_as_objects():
    for number, row in enumerate(ROWS):
        save(f"singles/{number}.npy", row)
    save("singles/labels.npy", np.arange(6))
    save("objects.npz", x=ROWS, labels=np.array(["a", None] * 3, object))
    for source in ("singles", "objects.npz"):
        assert np.array_equal(np.vstack([f["x"] for f in read_feeds(doubler(), source)]), ROWS)


def test_bytes_are_read_as_utf8():
    model = parse("(string[N] x) => (string[N] y) { y = Identity(x) }")
    save("good.npz", x=np.array(["café".encode()]))
    save("bad.npz", x=np.array(["café".encode("latin-1")]))
    assert read_feeds(model, "good.npz")[0]["x"].tolist() == ["café"]
    with pytest.raises(InputError, match="not UTF-8"):
        read_feeds(model, "bad.npz")


def test_an_archive_with_a_password_is_refused():
    save("locked.npz", x=ROWS)
    data = bytearray(Path("locked.npz").read_bytes())
    data[data.rindex(b"PK\x01\x02") + 8] |= 1
    Path("locked.npz").write_bytes(data)
    with pytest.raises(InputError, match="cannot be unpacked"):
        read_feeds(doubler(), "locked.npz")
