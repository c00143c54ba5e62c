"""Turns image files into inputs, as a preprocessor_config.json says."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from onnxfuse.data.case import Case
from onnxfuse.data.files.common import Recipient, in_batches, named_or_beside, need_extra
from onnxfuse.errors import InputError
from onnxfuse.run.values import Array, is_float
from onnxfuse.signature.config import find_beside, read_json
from onnxfuse.signature.inputs import Input

SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif"})
MOST_IMAGES, MOST_BYTES, LONGEST_SIDE = 10_000, 4e9, 16_384
CONFIG = "preprocessor_config.json"
_BILINEAR = 2
_UNCROPPED_FROM = 384  # `crop_pct` holds only below this size

Size = tuple[int, int]  # width and height, as pillow has them


def find_images(source: Path) -> list[Path]:
    """Hidden files are left out: some systems put one beside each image."""
    if not source.is_dir():
        return [source] if source.suffix.lower() in SUFFIXES else []
    found = (path for path in source.rglob("*") if path.suffix.lower() in SUFFIXES)
    shown = (p for p in found if not any(n.startswith(".") for n in p.relative_to(source).parts))
    return sorted(shown)


def image_cases(source: Path, recipient: Recipient) -> Iterator[Case]:
    inputs, preprocessor, home = recipient.inputs, recipient.preprocessor, recipient.home
    paths = find_images(source)
    if len(paths) > MOST_IMAGES:
        raise InputError(f"{source} is over the limit of {MOST_IMAGES:,} images; give a sample")
    item = next((each for each in inputs if _channel_axis(each) is not None), None)
    if item is None:
        raise InputError(
            f"{source} holds images, but no input has 1 or 3 channels and two more axes"
        )
    # Whole numbers are pixels as they are stored, so they need no configuration.
    config = find_beside(home, CONFIG)
    if preprocessor or item.port.dtype != np.uint8:
        config = named_or_beside(preprocessor, home, CONFIG, "--preprocessor", source)
    settings, images, held = read_json(config) if config else {}, [], 0
    for path in paths:
        image = _open(path, item)
        try:
            images.append((path, pixels := _prepared(image, settings, item)))
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise InputError(f"{config} holds a setting that cannot be used: {error}") from error
        if (held := held + pixels.nbytes) > MOST_BYTES:
            raise InputError(
                f"{source} is over the limit of {MOST_BYTES / 1e9:g} GB; give a sample"
            )
    has_batch = len(item.shape or ()) == 4
    for _, alike in groupby(images, lambda each: each[1].shape):
        for batch in in_batches(
            list(alike), item.shape if has_batch else None, can_batch=has_batch
        ):
            stacked, files = np.stack([each for _, each in batch]), tuple(map(str, dict(batch)))
            feed = {item.name: stacked if has_batch else stacked[0]}
            feed |= {
                each.name: _all_pixels(each, stacked, item)
                for each in inputs
                if _masks_pixels(each)
            }
            label = f"{files[0]} and {len(files) - 1} more" if files[1:] else files[0]
            yield Case(label, feed, origins=files)


def _channel_axis(item: Input) -> int | None:
    shape, dtype = item.shape or (), item.port.dtype
    if len(shape) not in (3, 4) or dtype is None or not (is_float(dtype) or dtype == np.uint8):
        return None
    return next((axis for axis in (-3, -1) if shape[axis] in (1, 3) and not item.is_mask), None)


def _masks_pixels(item: Input) -> bool:
    return item.role.kind == "mask" and len(item.shape or ()) == 3


def _all_pixels(mask: Input, stacked: Array, image: Input) -> Array:
    own = (len(stacked), *np.delete(stacked.shape[1:], _channel_axis(image) or 0))
    sizes = (
        dim if isinstance(dim, int) else n for dim, n in zip(mask.shape or (), own, strict=True)
    )
    return np.ones(tuple(sizes), mask.port.dtype)


def _open(path: Path, item: Input) -> Any:
    pillow, upright = (need_extra(f"PIL.{name}", "images") for name in ("Image", "ImageOps"))
    try:
        with pillow.open(path) as image:
            is_grey = (item.shape or ())[_channel_axis(item) or 0] == 1
            return upright.exif_transpose(image).convert("L" if is_grey else "RGB")
    except (OSError, ValueError, pillow.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as an image: {error}") from error


def _prepared(image: Any, settings: dict[str, Any], item: Input) -> Array:
    resample, channel_axis = settings.get("resample", _BILINEAR), _channel_axis(item)
    resized, cropped = _sizes(image.size, settings)
    if max(*resized, *cropped) > LONGEST_SIDE:
        raise ValueError(f"it gives a side of over {LONGEST_SIDE:,} pixels")
    image = image.resize(resized, resample)
    left, top = ((whole - part) // 2 for whole, part in zip(resized, cropped, strict=True))
    image = image.crop((left, top, left + cropped[0], top + cropped[1]))
    sides = (item.shape or ())[-2:] if channel_axis == -3 else (item.shape or ())[-3:-1]
    fixed = (
        dim if isinstance(dim, int) else n for dim, n in zip(sides[::-1], cropped, strict=True)
    )
    pixels = np.atleast_3d(np.asarray(image.resize(tuple(fixed), resample), np.float32))
    if settings.get("do_flip_channel_order"):
        pixels = pixels[..., ::-1]
    if item.port.dtype != np.uint8:
        if settings.get("do_rescale", True):
            pixels = pixels * np.float32(settings.get("rescale_factor", 1 / 255))
        if settings.get("do_normalize", True):
            mean, deviation = (settings.get("image_mean", 0), settings.get("image_std", 1))
            with np.errstate(all="raise"):
                pixels = (pixels - np.float32(mean)) / np.float32(deviation)
    return np.ascontiguousarray(np.moveaxis(pixels, -1, channel_axis or 0), item.port.dtype)


def _sizes(own: Size, settings: dict[str, Any]) -> tuple[Size, Size]:
    """The size to scale an image to, and that of its middle, which is kept."""
    size = settings.get("size") if settings.get("do_resize", True) else None
    crop = settings.get("crop_size") if settings.get("do_center_crop") else None
    share = settings.get("crop_pct")
    if isinstance(size, int) and (share or crop or "max_size" in settings):
        size = {"shortest_edge": size, "longest_edge": settings.get("max_size")}
    if (
        isinstance(size, dict)
        and size.keys() & {"shortest_edge", "longest_edge"}
        and "height" not in size
    ):
        shortest, longest = size.get("shortest_edge", 0), size.get("longest_edge")
        if share and shortest >= _UNCROPPED_FROM:
            return _both(shortest), _both(shortest)
        if share:
            crop, shortest = shortest, int(shortest / share)
        factors = ((shortest, min(own)), (longest, max(own)))
        wanted, have = min(((w, h) for w, h in factors if w), key=lambda each: each[0] / each[1])
        resized = max(own[0] * wanted // have, 1), max(own[1] * wanted // have, 1)
    else:
        resized = own if size is None else _both(size)
    return resized, resized if crop is None else _both(crop)


def _both(size: Any) -> Size:
    if isinstance(size, dict):
        return int(size["width"]), int(size["height"])
    height, width = size if isinstance(size, list) else (size, size)
    return int(width), int(height)
