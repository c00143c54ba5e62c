"""Reads how images are prepared, from a configuration and the flags. No setting is passed over."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxfuse.data.files.common import Recipient, named_file
from onnxfuse.data.files.images.processors import PROCESSORS, Processor, unnamed_processor
from onnxfuse.data.files.images.steps import Picture, Settings, Step, flip_channels, resize
from onnxfuse.errors import InputError
from onnxfuse.graph.interface import list_names
from onnxfuse.options import CHANNEL_ORDERS, ImageOptions
from onnxfuse.signature.config import read_json

CONFIG, JOINT_CONFIG = "preprocessor_config.json", "processor_config.json"
_TO_RUN = "let your own program prepare the images, with --run"
_CLASS_KEYS = ("image_processor_type", "feature_extractor_type")
_CLASS_ENDING = re.compile("(ImageProcessor(Fast|Pil)?|FeatureExtractor)$")
_OLD_NAMES = {
    "pad_and_return_pixel_mask": "do_pad",
    "rescale": "do_rescale",
    "do_flip_channels": "do_flip_channel_order",
}
_SIZE_KEYS = (
    *({"height", "width"}, {"max_height", "max_width"}),
    *({"shortest_edge"}, {"longest_edge"}, {"shortest_edge", "longest_edge"}),
)
# A processor ignores those of these that it has no step for, as it does in transformers.
_FOLLOWED = {
    *(name for each in PROCESSORS.values() for name in (*each.steps, *each.defaults)),
    *("keep_aspect_ratio", "ensure_multiple_of", "size_divisor", "rescale_offset"),
}
# These are for labels and masks, or say where and in which form the result is returned.
_NOT_FOR_PIXELS = {
    *(*_CLASS_KEYS, "processor_class", "auto_map", "transformers_version", "model_input_names"),
    *("do_reduce_labels", "reduce_labels", "format", "do_convert_annotations", "mask_size"),
    *("mask_pad_size", "return_segmentation_masks", "return_tensors", "data_format", "device"),
    *("input_data_format", "disable_grouping"),
}
# Where no class is named, nothing tells what these would do.
_NEEDING_A_CLASS = {
    *("do_thumbnail", "do_align_long_axis", "include_top"),
    *("keep_aspect_ratio", "ensure_multiple_of", "size_divisor"),
}


@dataclass(frozen=True)
class Preparation:
    source: str  # of its settings
    settings: Settings
    steps: tuple[Step, ...]

    def __call__(self, picture: Picture, path: Path) -> Picture:
        try:
            for step in self.steps:
                picture = step(picture, self.settings)
        except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InputError(
                f"{self.source} holds a setting that cannot be used on {path}: {cause}; {_TO_RUN}"
            ) from error
        return picture


def read_preparation(source: Path, recipient: Recipient, *, as_stored: bool) -> Preparation:
    """Pixels that are fed `as_stored` are not scaled, so they need no configuration."""
    flags, (path, config) = _flag_settings(recipient.options), _find_config(recipient)
    if not (path or as_stored or ImageOptions.given_in(recipient.options)):
        raise InputError(
            f"{source} needs a {CONFIG}, and there is none beside the model or one folder up; "
            "name one with --preprocessor, give --image-scale and --image-size, or use --run"
        )
    given = {_OLD_NAMES.get(k, k): value for k, value in config.items() if value is not None}
    processor = _processor(given, path)
    if "size" in flags:  # It takes the place of all that changes the size.
        kept = ("do_rescale", "do_normalize", "include_top")
        others = {name: step for name, step in processor.steps.items() if name in kept}
        processor = replace(processor, steps={"do_resize": resize, **others})
    settings = {**processor.defaults, **given, **flags}
    if "do_normalize" in flags and "do_normalize" not in processor.steps:
        raise InputError(f"--image-mean and --image-std do not go with {path}, which has neither")
    if as_stored:
        settings |= dict.fromkeys(("do_rescale", "do_normalize", "include_top"), False)
    for name in settings.keys() & {"size", "crop_size", "pad_size"}:
        settings[name] = _size(name, settings, path)
    # First, so that a mean and a deviation are in the order of the model's channels.
    order = {"do_flip_channel_order": flip_channels, **processor.steps}
    steps = tuple(step for name, step in order.items() if settings.get(name))
    return Preparation(str(path or "An --image flag"), settings, steps)


def _find_config(recipient: Recipient) -> tuple[Path | None, Settings]:
    """As in transformers, an `image_processor` in the joint file wins over the file of its own."""
    named, home = recipient.options.preprocessor, recipient.home
    if named and not Path(named).is_dir():
        found = read_json(path := named_file(Path(named), "--preprocessor"))
        return path, _image_part(found, path) or found
    for folder in [Path(named)] if named else (home, home.parent) if home else ():
        if (path := folder / JOINT_CONFIG).is_file() and (
            own := _image_part(read_json(path), path)
        ):
            return path, own
        if (path := folder / CONFIG).is_file() or named:
            return path, read_json(named_file(path, "--preprocessor"))
    return None, {}


def _image_part(config: Settings, path: Path) -> Settings:
    if not isinstance(part := config.get("image_processor") or {}, dict):
        raise InputError(f"{path}: image_processor does not hold a JSON object")
    return part


def _processor(given: Settings, path: Path | None) -> Processor:
    name = next((str(given[key]) for key in _CLASS_KEYS if key in given), "")
    known = (_FOLLOWED if name else _FOLLOWED - _NEEDING_A_CLASS) | _NOT_FOR_PIXELS
    if not name and "pad_size" not in given:
        known -= {"do_pad"}
    unknown = [k for k, v in given.items() if k not in known and v is not False and k[:1] != "_"]
    found = (
        PROCESSORS.get(_CLASS_ENDING.sub("", name).lower()) if name else unnamed_processor(given)
    )
    if unknown or not found:
        refused = [*([] if found else [name]), *unknown]
        raise InputError(f"{path}: onnxfuse cannot follow {list_names(refused)}; {_TO_RUN}")
    return found


def _size(name: str, settings: Settings, path: Path | None) -> dict[str, int]:
    """From any of the forms that releases of transformers have written."""
    size = given = settings[name]
    if isinstance(size, int):
        by_edge = name == "size" and not settings.get("default_to_square", True)
        edges = {"shortest_edge": size, "longest_edge": settings.get("max_size")}
        size = edges if by_edge else {"height": size, "width": size}
    elif isinstance(size, list) and len(size) == 2:
        # Donut alone has the width first.
        is_turned = name == "size" and any("Donut" in str(settings.get(k)) for k in _CLASS_KEYS)
        size = dict(zip(("height", "width"), size[:: -1 if is_turned else 1], strict=True))
    sides = (
        {k: side for k, side in size.items() if side is not None} if isinstance(size, dict) else {}
    )
    if set(sides) not in _SIZE_KEYS or not all(map(_is_length, sides.values())):
        raise InputError(f"{path}: onnxfuse cannot follow {name} {given}; {_TO_RUN}")
    return sides


def _is_length(side: Any) -> bool:
    return isinstance(side, int) and side > 0


def _flag_settings(options: ImageOptions) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if options.image_size is not None:
        sides = np.ravel(options.image_size).tolist()
        if len(sides) not in (1, 2) or not all(map(_is_length, sides)):
            raise InputError("--image-size takes one side, or a height and a width, above 0")
        found |= {"do_resize": True, "size": {"height": sides[0], "width": sides[-1]}}
    if (scale := options.image_scale) is not None:
        if not 0 < scale < math.inf:
            raise InputError("--image-scale must be above 0")
        found |= {"do_rescale": True, "rescale_factor": scale}
    for name, values in (("image_mean", options.image_mean), ("image_std", options.image_std)):
        found |= {} if values is None else {"do_normalize": True, name: values}
    if order := options.channel_order:
        if order not in CHANNEL_ORDERS:
            raise InputError(
                f"--channel-order must be {' or '.join(CHANNEL_ORDERS)}, not {order!r}"
            )
        found["do_flip_channel_order"] = order == "bgr"
    return found
