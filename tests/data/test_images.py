"""`--inputs` with images, against what transformers gave for them."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from onnxfuse import InputError
from onnxfuse.data.files.images.processors import PROCESSORS
from tests.support.feeds import read_feeds
from tests.support.networks import invented_cases, parse
from tests.support.pictures import figures, pictures

LINES = Path(__file__).with_name("image_processors.jsonl").read_text("utf-8").splitlines()
RECORDS = [json.loads(line) for line in LINES]
HALVES = {"size": {"height": 4, "width": 6}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def viewer(signature="float[B,3,H,W]"):
    return parse(f"({signature} x) => ({signature} y) {{ y = Identity(x) }}")


def configure(config, name="preprocessor_config.json"):
    Path(name).write_text(json.dumps(config))


def prepared(image, signature="float[B,3,H,W]", name="a.png", **options):
    image.save(name)
    return read_feeds(viewer(signature), name, **options)[0]["x"]


def class_of(record):
    return record["config"]["image_processor_type"].removesuffix("ImageProcessor")


@pytest.mark.parametrize("record", RECORDS, ids=class_of)
def test_a_processor_gives_what_transformers_gave(record):
    model = parse("""(float[B,3,H,W] pixel_values, int64[B,H,W] pixel_mask) => (float[B,3,H,W] y) {
        y = Identity(pixel_values) }""")
    configure(record["config"])
    for number, image in enumerate(pictures()):
        image.save("a.png")
        (feed,) = read_feeds(model, "a.png")
        for name in record.keys() - {"config"}:
            assert figures(feed[name]) == pytest.approx(record[name][number], abs=1e-3)


def test_every_processor_has_a_record():
    assert {class_of(record).lower() for record in RECORDS} == set(PROCESSORS)


@pytest.mark.parametrize(
    ("signature", "shape", "pixel"),
    [
        ("float[B,3,H,W]", (2, 3, 4, 6), [1, -1, -1]),
        ("float[B,8,8,3]", (2, 8, 8, 3), [1, -1, -1]),
        ("uint8[B,H,W,3]", (2, 4, 6, 3), [255, 0, 0]),
    ],
)
def test_a_folder_goes_through_the_configuration_one_folder_up(signature, shape, pixel, tmp_path):
    configure(HALVES)
    (photos := tmp_path / "onnx" / "photos").mkdir(parents=True)
    Image.new("RGB", (30, 20), "red").save(photos / "a.png")
    Image.new("L", (9, 50)).save(photos / "b.JPG")
    (photos / "._a.png").write_bytes(b"what macOS puts beside it")
    (case,) = invented_cases(viewer(signature), photos.parent, inputs=photos)
    assert case.feed["x"].shape == shape
    first = case.feed["x"][0]
    assert (first[:, 0, 0] if shape[1] == 3 else first[0, 0]) == pytest.approx(pixel)


def test_the_joint_configuration_wins_if_it_has_an_image_processor():
    red = Image.new("RGB", (9, 9), "red")
    configure({"size": 5})
    configure({"processor_class": "Any"}, "processor_config.json")
    assert prepared(red).shape == (1, 3, 5, 5)
    configure({"image_processor": HALVES}, "processor_config.json")
    assert prepared(red).shape == (1, 3, 4, 6)
    assert prepared(red, preprocessor="processor_config.json").shape == (1, 3, 4, 6)
    assert prepared(red, preprocessor="preprocessor_config.json").shape == (1, 3, 5, 5)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize(
    ("signature", "config", "top"),
    [
        ("float[B,1,H,W]", {}, 1),
        ("float[B,3,H,W]", {"rescale_factor": 1 / 65535}, 1),
        ("float[B,1,H,W]", {"do_rescale": False, "size": [2, 2]}, 255),
        ("uint16[B,1,H,W]", {}, 65535),
    ],
)
def test_16_bits_keep_their_values(signature, config, top, name):
    configure(config)
    stored = np.uint16([[1000, 1001], [30000, 65535]])
    pixels = prepared(Image.fromarray(stored), signature, name)
    assert pixels[0, -1] == pytest.approx(stored / 65535 * top, rel=1e-5)


def test_flags_stand_in_for_a_configuration_and_override_one():
    colour = Image.new("RGB", (9, 9), (10, 20, 30))
    with pytest.raises(InputError, match=r"--preprocessor.*--image-scale.*--run"):
        prepared(colour)
    flags = {"image_size": (2, 5), "image_scale": 1, "channel_order": "bgr"}
    pixels = prepared(colour, image_mean=[1, 2, 3], image_std=2, **flags)
    assert (pixels.shape, pixels[0, :, 0, 0].tolist()) == ((1, 3, 2, 5), [14.5, 9, 3.5])
    configure({"image_processor_type": "DeiTImageProcessor"})
    pixels = prepared(colour, **flags)
    assert (pixels.shape, pixels[0, :, 0, 0].tolist()) == ((1, 3, 2, 5), [59, 39, 19])


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"image_processor_type": "PixtralImageProcessor"}, "PixtralImageProcessor"),
        ({"feature_extractor_type": "ViTFeatureExtractor", "do_tile": True}, "do_tile"),
        ({"size": 8, "do_pad": True}, "do_pad"),
        ({"size": 8, "size_divisor": 32}, "size_divisor"),
        ({"size": {"min_pixels": 4, "max_pixels": 9}}, "size"),
        ({"size": 8, "do_pad": True, "pad_size": 4}, "pad_size"),
        ({"do_center_crop": True}, "crop_size"),
        ({"image_mean": [1, 2]}, "image_mean"),
        ({"image_std": 0}, "image_std"),
        ({"size": 100_000}, "16,384 pixels"),
    ],
)
def test_a_setting_that_is_not_followed_is_named(config, named):
    configure(config)
    with pytest.raises(InputError, match=f"{named}.*--run"):
        prepared(Image.new("RGB", (9, 9)))


def test_a_bad_image_is_named():
    configure({})
    Path("cut.png").write_bytes(b"\x89PNG")
    with pytest.raises(InputError, match=r"cut\.png cannot be read"):
        read_feeds(viewer(), "cut.png")
    with pytest.raises(InputError, match=r"a\.tif has pixels of 32 bits.*--run"):
        prepared(Image.new("F", (4, 4), 0.5), name="a.tif")
