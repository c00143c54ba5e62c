"""Record what transformers' image processors give, for the tests of images as `--inputs`.

    python scripts/image_processors.py

It needs transformers, torch and scipy. Each processor runs with its defaults, and some with other
settings too, which include the forms that older releases wrote.
"""

import json
import sys
import tempfile
from pathlib import Path

import transformers

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from tests.support.pictures import figures, pictures  # noqa: E402

RECORD = ROOT / "tests" / "data" / "image_processors.jsonl"
WIDE, TALL = {"height": 20, "width": 28}, {"height": 32, "width": 24}
# For each class, the settings beside its defaults.
SETTINGS = {
    "Beit": [{"size": 24, "do_center_crop": True, "crop_size": 20, "reduce_labels": True}],
    "Bit": [{"size": {"shortest_edge": 26}, "crop_size": WIDE, "do_convert_rgb": False}],
    "Blip": [],
    "ChineseCLIP": [],
    "CLIP": [{"size": 24, "crop_size": 24}],
    "ConditionalDetr": [],
    "ConvNext": [{"size": 28, "crop_pct": 0.875, "resample": 2}],
    "DeformableDetr": [],
    "DeiT": [{"size": 28, "crop_size": 24}],
    "Detr": [
        {"size": 24, "max_size": 35},
        {"size": {"max_height": 30, "max_width": 26}, "pad_size": {"height": 32, "width": 32}},
    ],
    "Donut": [
        {"size": [24, 32]},
        {"size": TALL, "do_align_long_axis": True},
        {"size": WIDE, "do_pad": False, "do_resize": False},
    ],
    "DPT": [
        {"size": 28, "keep_aspect_ratio": True, "ensure_multiple_of": 14},
        {"do_resize": False, "do_pad": True, "size_divisor": 14},
    ],
    "EfficientNet": [
        {"size": WIDE, "resample": 0, "image_std": [0.4, 0.5, 0.6]},
        {"size": WIDE, "rescale_offset": True, "rescale_factor": 1 / 127.5, "include_top": False},
    ],
    "GroundingDino": [],
    "Levit": [{"size": 21, "crop_size": 21}, {"size": TALL, "crop_size": 22}],
    "MobileNetV1": [],
    "MobileNetV2": [],
    "MobileViT": [
        {"size": 27, "crop_size": 24, "do_flip_channels": True},
        {"size": 19, "crop_size": 24, "do_flip_channel_order": False, "image_mean": [9, 9, 9]},
    ],
    "Owlv2": [{"size": {"height": 24, "width": 24}}, {"size": WIDE, "do_pad": False}],
    "OwlViT": [],
    "PoolFormer": [{"size": WIDE, "crop_size": 20}],
    "Pvt": [],
    "RTDetr": [],
    "Sam": [{"size": {"longest_edge": 32}, "pad_size": {"height": 32, "width": 32}}],
    "Segformer": [],
    "Siglip": [],
    "ViT": [{"size": WIDE, "do_rescale": False, "do_normalize": False}, {"size": [20, 28]}],
    "Yolos": [{"size": 40, "max_size": 70}],
}


def record(name, settings):
    config = {"image_processor_type": f"{name}ImageProcessor", **settings}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "preprocessor_config.json").write_text(json.dumps(config), encoding="utf-8")
        processor = getattr(transformers, f"{name}ImageProcessorPil").from_pretrained(folder)
    # A processor that does not convert them takes no picture with transparency.
    images = (each if processor.do_convert_rgb else each.convert("RGB") for each in pictures())
    results = [processor(image, return_tensors="np") for image in images]
    kept = [name for name in ("pixel_values", "pixel_mask") if name in results[0]]
    return {"config": config, **{name: [figures(r[name]) for r in results] for name in kept}}


if __name__ == "__main__":
    records = [record(name, each) for name, own in SETTINGS.items() for each in ({}, *own)]
    RECORD.write_text("".join(f"{json.dumps(each)}\n" for each in records), encoding="utf-8")
    print(f"{len(records)} records from transformers {transformers.__version__}")
