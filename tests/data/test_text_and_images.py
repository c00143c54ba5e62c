"""`--inputs` as people have them: a text file, or a folder of images."""

import json
import sys

import numpy as np
import pytest
from PIL import Image

from onnxfuse import InputError
from tests.support.networks import TOKENIZER, invented_cases, parse

PREPROCESSOR = {"size": {"height": 4, "width": 6}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def reader():
    return parse(
        """(int64[B,T] input_ids, int64[B,T] attention_mask) => (float[B,T] y) {
            rows = Gather(table, input_ids)
            kept = Cast <to = 1> (attention_mask)
            y = Mul(rows, kept)
        }""",
        table=np.arange(4.0),
    )


def viewer(signature="float[B,3,H,W]"):
    return parse(f"({signature} x) => ({signature} y) {{ y = Identity(x) }}")


def text_feeds(folder, content, **options):
    (folder / "lines.txt").write_bytes(content)
    cases = invented_cases(reader(), folder, inputs=folder / "lines.txt", **options)
    return [{name: value.tolist() for name, value in case.feed.items()} for case in cases]


@pytest.fixture
def published(tmp_path):
    """A model's folder, with the configuration one folder up, as on the hub."""
    (tmp_path / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
    (tmp_path / "onnx" / "photos").mkdir(parents=True)
    return tmp_path / "onnx"


@pytest.mark.parametrize(
    "text", ["red fox\ncafé\n", "\ufeffred fox\r\ncafé", "\n red fox \r\rcafé\t\n\n"]
)
def test_lines_become_a_padded_batch(text, published):
    wanted = {"input_ids": [[1, 2], [3, 0]], "attention_mask": [[1, 1], [1, 0]]}
    assert text_feeds(published, text.encode()) == [wanted]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("red\ncafé".encode("cp1252"), "line 2: this is not UTF-8"),
        ("red".encode("utf-16-le"), "UTF-16"),
        (b" \n", "holds no text"),
        (b"red\n" * 100_001, "over the limit"),
    ],
    ids=["cp1252", "utf-16", "blank", "long"],
)
def test_a_bad_text_file_names_its_cause(content, cause, published):
    with pytest.raises(InputError, match=cause):
        text_feeds(published, content)


def test_a_tokenizer_elsewhere_is_named_by_its_flag(published):
    moved = (published.parent / "tokenizer.json").rename(published / "photos" / "words.json")
    with pytest.raises(InputError, match="--tokenizer"):
        text_feeds(published, b"fox")
    assert text_feeds(published, b"fox", tokenizer=moved)[0]["input_ids"] == [[2]]


def test_a_missing_extra_gets_the_pip_command(published, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(InputError, match=r"pip install 'onnxfuse\[text\]'"):
        text_feeds(published, b"fox")


@pytest.mark.parametrize(
    ("signature", "shape", "pixel"),
    [
        ("float[B,3,H,W]", (2, 3, 4, 6), [1, -1, -1]),
        ("float[B,8,8,3]", (2, 8, 8, 3), [1, -1, -1]),
        ("uint8[B,H,W,3]", (2, 4, 6, 3), [255, 0, 0]),
    ],
)
def test_images_go_through_the_preprocessor(signature, shape, pixel, published):
    photos = published / "photos"
    Image.new("RGB", (30, 20), "red").save(photos / "a.png")
    Image.new("L", (9, 50)).save(photos / "b.JPG")
    (photos / "._a.png").write_bytes(b"what macOS puts beside it")
    (case,) = invented_cases(viewer(signature), published, inputs=photos)
    assert case.feed["x"].shape == shape
    first = case.feed["x"][0]
    assert (first[:, 0, 0] if shape[1] == 3 else first[0, 0]) == pytest.approx(pixel)


def test_a_broken_image_is_named(published):
    (published / "photos" / "cut.png").write_bytes(b"\x89PNG")
    with pytest.raises(InputError, match=r"cut\.png cannot be read"):
        invented_cases(viewer(), published, inputs=published / "photos")
