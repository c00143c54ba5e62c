"""The image processors of transformers that are followed: their steps, and their defaults.

`scripts/image_processors.py` records what transformers gives for each, and a test compares.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onnxfuse.data.files.images import steps
from onnxfuse.data.files.images.steps import BICUBIC, BILINEAR, Settings, Step


@dataclass(frozen=True)
class Processor:
    steps: Mapping[str, Step]  # in their order, each under the setting that turns it on
    defaults: Settings


_USUAL: dict[str, Step] = {
    "do_resize": steps.resize,
    "do_center_crop": steps.crop,
    "do_rescale": steps.rescale,
    "do_normalize": steps.normalize,
    "do_pad": steps.pad,
}
_ON = {"do_resize": True, "do_rescale": True, "do_normalize": True, "rescale_factor": 1 / 255}
_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_CLIP = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
    "do_convert_rgb": True,
}
_BY_EDGE = {"default_to_square": False}  # A size of one number is that of the shortest edge.
_CROPPED = {"do_center_crop": True, "crop_size": 224}


def _processor(
    size: Any, resample: int, defaults: Settings, order: Mapping[str, Step] = _USUAL
) -> Processor:
    return Processor(order, {**_ON, **_HALVES, "size": size, "resample": resample, **defaults})


def _usual(*dropped: str, **changed: Step) -> dict[str, Step]:
    return {name: step for name, step in (_USUAL | changed).items() if name not in dropped}


def _detector(resize: Step = steps.resize, size: Any = 800, **defaults: Any) -> Processor:
    own = {**_IMAGENET, **_BY_EDGE, "max_size": 1333, "do_pad": True, **defaults}
    return _processor(size, BILINEAR, own, _usual("do_center_crop", do_resize=resize))


_LIKE_CLIP = _processor(224, BICUBIC, _CLIP | _BY_EDGE | _CROPPED)
_MOBILENET = _processor(256, BILINEAR, _BY_EDGE | _CROPPED)

# By the name of the class, in small letters and without its ending.
PROCESSORS = {
    "beit": _processor(224, BICUBIC, {"crop_size": 224}, _usual("do_pad")),
    "bit": _LIKE_CLIP,
    "blip": _processor(384, BICUBIC, _CLIP),
    "chineseclip": _LIKE_CLIP,
    "clip": _LIKE_CLIP,
    "conditionaldetr": _detector(),
    "convnext": _processor(
        384,
        BICUBIC,
        {**_BY_EDGE, "crop_pct": 224 / 256},
        _usual("do_pad", do_resize=steps.resize_like_convnext),
    ),
    "deformabledetr": _detector(),
    "deit": _processor(256, BICUBIC, _CROPPED),
    "detr": _detector(),
    "donut": _processor(
        {"height": 2560, "width": 1920},
        BILINEAR,
        {"do_thumbnail": True, "do_pad": True},
        {
            "do_align_long_axis": steps.align_long_axis,
            "do_resize": steps.resize_to_shorter_side,
            "do_thumbnail": steps.thumbnail,
            "do_pad": steps.pad_around,
            **_usual("do_resize", "do_pad"),
        },
    ),
    "dpt": _processor(
        384,
        BICUBIC,
        {},
        _usual("do_center_crop", do_resize=steps.resize_to_multiple, do_pad=steps.pad_to_multiple),
    ),
    "efficientnet": _processor(
        346,
        BICUBIC,
        {"crop_size": 289, "include_top": True},
        _usual("do_pad", include_top=steps.divide_again),
    ),
    "groundingdino": _detector(),
    "levit": _processor(
        224,
        BICUBIC,
        {**_IMAGENET, **_BY_EDGE, **_CROPPED},
        _usual(do_resize=steps.resize_like_levit),
    ),
    "mobilenetv1": _MOBILENET,
    "mobilenetv2": _MOBILENET,
    "mobilevit": _processor(
        224,
        BICUBIC,
        {**_BY_EDGE, **_CROPPED, "crop_size": 256, "do_flip_channel_order": True},
        _usual("do_normalize", "do_pad"),
    ),
    "owlv2": _processor(
        960,
        BILINEAR,
        {**_CLIP, "do_pad": True},
        {
            "do_rescale": steps.rescale,
            "do_pad": steps.pad_to_square,
            "do_resize": steps.resize_blurred,
            "do_normalize": steps.normalize,
        },
    ),
    "owlvit": _processor(768, BICUBIC, {**_CLIP, "crop_size": 768}),
    "poolformer": _processor(
        224,
        BICUBIC,
        {**_IMAGENET, **_BY_EDGE, **_CROPPED, "crop_pct": 0.9},
        _usual("do_pad", do_resize=steps.resize_with_margin),
    ),
    "pvt": _processor(224, BICUBIC, _IMAGENET),
    "rtdetr": _detector(size={"height": 640, "width": 640}, do_normalize=False, do_pad=False),
    "sam": _processor(
        {"longest_edge": 1024},
        BILINEAR,
        {**_IMAGENET, "do_convert_rgb": True, "do_pad": True, "pad_size": 1024},
    ),
    "segformer": _processor(512, BILINEAR, _IMAGENET, _usual("do_center_crop", "do_pad")),
    "siglip": _processor(224, BICUBIC, {"do_convert_rgb": True}),
    "vit": _processor(224, BILINEAR, {}),
    "yolos": _detector(steps.resize_like_yolos),
}


def unnamed_processor(given: Settings) -> Processor:
    """For flags, and for a configuration that names no class: only what it sets is done."""
    has_margin = "crop_pct" in given
    by_edge = has_margin or "max_size" in given or bool(given.get("do_center_crop"))
    defaults = {
        **_ON,
        "do_resize": "size" in given,
        "default_to_square": not by_edge,
        "resample": BILINEAR,
        "image_mean": 0,
        "image_std": 1,
    }
    return Processor(
        _usual(do_resize=steps.resize_like_convnext if has_margin else steps.resize), defaults
    )
