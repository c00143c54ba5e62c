"""The steps that prepare an image. Each reads its own settings, under transformers' names."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxfuse.data.files.common import need_extra
from onnxfuse.run.values import Array

LONGEST_SIDE = 16_384
NEAREST, BILINEAR, BICUBIC = 0, 2, 3
_UNCROPPED_FROM = 384  # ConvNeXt's `crop_pct` holds only below this size

Settings = Mapping[str, Any]
Size = tuple[int, int]  # height and width


@dataclass(frozen=True)
class Picture:
    pixels: Array  # height, width and channels
    unpadded: Size | None = None  # of the top left part that a mask marks as real

    @property
    def size(self) -> Size:
        return self.pixels.shape[0], self.pixels.shape[1]


Step = Callable[[Picture, Settings], Picture]


def _within_limit(size: Size) -> Size:
    if max(size) > LONGEST_SIDE:
        raise ValueError(f"it gives a side of over {LONGEST_SIDE:,} pixels")
    return size


def resized(pixels: Array, size: Size, resample: int) -> Array:
    """Bytes are rounded to bytes again, as they are in pillow."""
    pillow, (height, width) = need_extra("PIL.Image", "images"), _within_limit(size)
    planes = (pillow.fromarray(np.ascontiguousarray(each)) for each in np.moveaxis(pixels, -1, 0))
    return np.dstack([plane.resize((max(width, 1), max(height, 1)), resample) for plane in planes])


def _scaled(picture: Picture, size: Size, settings: Settings) -> Picture:
    return Picture(resized(picture.pixels, size, settings["resample"]))


def _placed(picture: Picture, size: Size, top: int, left: int) -> Picture:
    """On a ground of zeros. What reaches over its edges is cut off."""
    ground = np.zeros((*_within_limit(size), picture.pixels.shape[2]), picture.pixels.dtype)
    part = picture.pixels[max(-top, 0) : size[0] - top, max(-left, 0) : size[1] - left]
    ground[max(top, 0) :, max(left, 0) :][: part.shape[0], : part.shape[1]] = part
    return Picture(ground)


def _middle(picture: Picture, size: Size) -> Picture:
    top, left = (-((own - new) // 2) for own, new in zip(picture.size, size, strict=True))
    return _placed(picture, size, top, left)


def _both(size: Settings) -> Size:
    return int(size["height"]), int(size["width"])


def _by_shortest(own: Size, shortest: int, longest: int | None = None) -> Size:
    short, long = sorted(own)
    exact = longest * short / long if longest and long / short * shortest > longest else shortest
    new = round(exact), long if round(exact) == short else int(exact * long / short)
    return new if own[0] <= own[1] else (new[1], new[0])


def _new_size(own: Size, size: Settings) -> Size:
    if "shortest_edge" in size:
        return _by_shortest(own, size["shortest_edge"], size.get("longest_edge"))
    if "longest_edge" in size:
        share = size["longest_edge"] / max(own)
        return int(own[0] * share + 0.5), int(own[1] * share + 0.5)
    if "max_height" in size:
        share = min(size["max_height"] / own[0], size["max_width"] / own[1])
        return int(own[0] * share), int(own[1] * share)
    return _both(size)


def resize(picture: Picture, settings: Settings) -> Picture:
    return _scaled(picture, _new_size(picture.size, settings["size"]), settings)


def resize_with_margin(picture: Picture, settings: Settings) -> Picture:
    """Larger by `crop_pct`, for a crop that follows."""
    size = {key: int(side / settings["crop_pct"]) for key, side in settings["size"].items()}
    if "height" in size and size["height"] == size["width"]:
        size = {"shortest_edge": size["height"]}
    return resize(picture, {**settings, "size": size})


def resize_like_levit(picture: Picture, settings: Settings) -> Picture:
    if shortest := settings["size"].get("shortest_edge"):
        return _scaled(picture, _by_shortest(picture.size, int(256 / 224 * shortest)), settings)
    return resize(picture, settings)


def resize_like_convnext(picture: Picture, settings: Settings) -> Picture:
    if not (side := settings["size"].get("shortest_edge")):
        return resize(picture, settings)
    if side >= _UNCROPPED_FROM:
        return _scaled(picture, (side, side), settings)
    return _middle(resize_with_margin(picture, settings), (side, side))


def resize_like_yolos(picture: Picture, settings: Settings) -> Picture:
    height, width = _new_size(picture.size, settings["size"])
    patch = 16 if "shortest_edge" in settings["size"] else 1
    return _scaled(picture, (height - height % patch, width - width % patch), settings)


def resize_to_multiple(picture: Picture, settings: Settings) -> Picture:
    shares = [new / own for new, own in zip(_both(settings["size"]), picture.size, strict=True)]
    if settings.get("keep_aspect_ratio"):
        shares = [min(shares, key=lambda share: abs(1 - share))] * 2
    step = settings.get("ensure_multiple_of", 1)
    height, width = (round(s * n / step) * step for s, n in zip(shares, picture.size, strict=True))
    return _scaled(picture, (height, width), settings)


def resize_to_shorter_side(picture: Picture, settings: Settings) -> Picture:
    return _scaled(picture, _by_shortest(picture.size, min(_both(settings["size"]))), settings)


def resize_blurred(picture: Picture, settings: Settings) -> Picture:
    """A Gaussian blur against aliasing, and then linear interpolation, as scikit-image does."""
    pixels = picture.pixels.astype(np.float32)
    for new in _within_limit(_both(settings["size"])):
        own = len(pixels)
        sigma = max((own / new - 1) / 2, 1e-3)
        offsets = np.arange(-(reach := int(4 * sigma + 0.5)), reach + 1)
        bell = np.exp(-0.5 * (offsets / sigma) ** 2)
        before, share = np.divmod((np.arange(new) + 0.5) * own / new - 0.5, 1)
        weights = np.outer(1 - share, [*bell, 0]) + np.outer(share, [0, *bell])
        mirrored = np.pad(np.arange(own), reach + 1, "reflect")
        taps = enumerate((weights / bell.sum()).astype(np.float32).T, 1)
        rows = (pixels[mirrored[before.astype(int) + at]] * w[:, None, None] for at, w in taps)
        pixels = np.swapaxes(sum(rows, np.float32(0)), 0, 1)
    return Picture(pixels)


def align_long_axis(picture: Picture, settings: Settings) -> Picture:
    (height, width), (own_height, own_width) = _both(settings["size"]), picture.size
    is_across = (height - width) * (own_height - own_width) < 0
    return Picture(np.rot90(picture.pixels, 3)) if is_across else picture


def thumbnail(picture: Picture, settings: Settings) -> Picture:
    own_height, own_width = picture.size
    height, width = map(min, picture.size, _both(settings["size"]))
    if (height, width) == picture.size:
        return picture
    if own_height > own_width:
        width = int(own_width * height / own_height)
    elif own_width > own_height:
        height = int(own_height * width / own_width)
    return Picture(resized(picture.pixels, (height, width), settings["resample"] or BICUBIC))


def crop(picture: Picture, settings: Settings) -> Picture:
    return _middle(picture, _both(settings["crop_size"]))


def rescale(picture: Picture, settings: Settings) -> Picture:
    pixels = picture.pixels * np.float64(settings["rescale_factor"])
    return Picture((pixels - bool(settings.get("rescale_offset"))).astype(np.float32))


def normalize(picture: Picture, settings: Settings) -> Picture:
    channels = picture.pixels.shape[2]

    def per_channel(name: str) -> Array:
        values = np.array(settings[name], np.float32).ravel()
        if len(values) != channels and len(set(values)) != 1:
            raise ValueError(f"{name} has {len(values)} values for {channels} channels")
        return np.resize(values, channels)

    if not (deviation := per_channel("image_std")).all():
        raise ValueError("image_std is 0")
    return Picture((picture.pixels - per_channel("image_mean")) / deviation)


def divide_again(picture: Picture, settings: Settings) -> Picture:
    return normalize(picture, {**settings, "image_mean": 0})


def flip_channels(picture: Picture, _settings: Settings) -> Picture:
    return replace(picture, pixels=picture.pixels[..., ::-1])


def pad(picture: Picture, settings: Settings) -> Picture:
    """Without a `pad_size` it is that of the batch, and only images of one size share a batch."""
    size = _both(settings["pad_size"]) if "pad_size" in settings else picture.size
    if picture.size[0] > size[0] or picture.size[1] > size[1]:
        raise ValueError(f"pad_size is smaller than the image, which is {picture.size}")
    return replace(_placed(picture, size, 0, 0), unpadded=picture.size)


def pad_to_square(picture: Picture, _settings: Settings) -> Picture:
    return _placed(picture, (max(picture.size), max(picture.size)), 0, 0)


def pad_around(picture: Picture, settings: Settings) -> Picture:
    return _padded_around(picture, _both(settings["size"]))


def pad_to_multiple(picture: Picture, settings: Settings) -> Picture:
    step, (height, width) = settings.get("size_divisor", 1), picture.size
    return _padded_around(picture, (height + -height % step, width + -width % step))


def _padded_around(picture: Picture, size: Size) -> Picture:
    top, left = ((new - own) // 2 for own, new in zip(picture.size, size, strict=True))
    return _placed(picture, size, top, left)
