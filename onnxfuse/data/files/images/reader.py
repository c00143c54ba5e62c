"""Opens image files, and gives each to the model in its layout."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxfuse.data.case import Case
from onnxfuse.data.files.batches import Example, batched_cases
from onnxfuse.data.files.common import Allowance, Recipient, find_files, need_extra
from onnxfuse.data.files.images.config import read_preparation
from onnxfuse.data.files.images.steps import NEAREST, Picture, resized
from onnxfuse.errors import InputError
from onnxfuse.run.values import Array, is_float
from onnxfuse.signature.inputs import Input

SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif"})
_BYTE_IN_16_BITS = 257  # 255 times this is 65,535
_FOR_16_BITS = 1e-3  # A scale below this is not meant for bytes.


def find_images(source: Path) -> list[Path]:
    return find_files(source, SUFFIXES)


def image_cases(source: Path, recipient: Recipient) -> Iterator[Case]:
    if (item := image_input(recipient.inputs)) is None:
        raise InputError(
            f"{source} holds images, but no input has 1 or 3 channels and two more axes"
        )
    paths = find_images(source)
    reader = ImageReader(source, len(paths), item, recipient)
    examples = (Example(str(path), reader.arrays(path)) for path in paths)
    return batched_cases(examples, recipient.inputs)


def image_input(inputs: Sequence[Input]) -> Input | None:
    return next((item for item in inputs if _channel_axis(item) is not None), None)


def _channel_axis(item: Input) -> int | None:
    shape, dtype = item.shape or (), item.port.dtype
    if len(shape) not in (3, 4) or dtype is None or not (is_float(dtype) or dtype in ("u1", "u2")):
        return None
    return next((axis for axis in (-3, -1) if shape[axis] in (1, 3) and not item.is_mask), None)


class ImageReader:
    def __init__(self, source: Path, count: int, item: Input, recipient: Recipient) -> None:
        self._allowance = Allowance(source, count, "images")
        self._item, self._sides = item, list(item.shape or ())[-3:]
        self._axis = _channel_axis(item) or 0
        self._is_grey = self._sides.pop(self._axis) == 1
        self._masks = [
            i for i in recipient.inputs if i.role.kind == "mask" and len(i.shape or ()) == 3
        ]
        self._is_whole = not is_float(np.dtype(item.port.dtype))
        self._prepare = read_preparation(source, recipient, as_stored=self._is_whole)
        settings = self._prepare.settings
        scale = settings["rescale_factor"] if settings["do_rescale"] else 1
        is_fine = isinstance(scale, float) and scale < _FOR_16_BITS
        self._wants_16_bits = is_fine or item.port.dtype == np.uint16

    def arrays(self, path: Path) -> dict[str, Array]:
        """The pixels and their masks, without the axis of the batch."""
        picture, dtype = self._prepare(Picture(self._open(path)), path), self._item.port.dtype
        pixels = _to_fixed_sides(picture.pixels, self._sides, self._prepare.settings["resample"])
        if self._is_whole:
            pixels = np.clip(np.rint(pixels), 0, 65_535 if self._wants_16_bits else 255)
        found = {self._item.name: np.ascontiguousarray(np.moveaxis(pixels, -1, self._axis), dtype)}
        for mask in self._masks:
            real, (height, width) = (
                np.zeros(picture.size, np.uint8),
                picture.unpadded or picture.size,
            )
            real[:height, :width] = 1
            real = _to_fixed_sides(real[..., None], pixels.shape[:2], NEAREST)
            real = _to_fixed_sides(real, (mask.shape or ())[1:], NEAREST)
            found[mask.name] = real[..., 0].astype(mask.port.dtype)
        self._allowance.spend(found.values())
        return found

    def _open(self, path: Path) -> Array:
        """In the range of bytes or of 16 bits, whichever the model or its scale is made for."""
        pillow, upright = (need_extra(f"PIL.{name}", "images") for name in ("Image", "ImageOps"))
        try:
            with pillow.open(path) as stored:
                # Older releases of pillow open a PNG of 16 bits as one of 32.
                has_16_bits = "I;16" in stored.mode or (stored.mode, stored.format) == ("I", "PNG")
                if stored.mode in ("I", "F") and not has_16_bits:
                    raise InputError(
                        f"{path} has pixels of 32 bits or with a sign, whose range is unknown; "
                        "let your own program prepare the images, with --run"
                    )
                image = upright.exif_transpose(stored)
                pixels = np.atleast_3d(image if has_16_bits else self._as_bytes(image, pillow))
        except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
            raise InputError(f"{path} cannot be read as an image: {error}") from error
        if has_16_bits:
            pixels = pixels.astype(np.float32).repeat(1 if self._is_grey else 3, axis=-1)
            return pixels if self._wants_16_bits else pixels / np.float32(_BYTE_IN_16_BITS)
        return pixels * np.float32(_BYTE_IN_16_BITS) if self._wants_16_bits else pixels

    def _as_bytes(self, image: Any, pillow: Any) -> Any:
        is_clear = "A" in image.getbands() or "transparency" in image.info
        image = image.convert("RGBA") if is_clear else image
        if is_clear and self._prepare.settings.get("do_convert_rgb"):
            image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image)
        return image.convert("L" if self._is_grey else "RGB")


def _to_fixed_sides(pixels: Array, sides: Sequence[Any], resample: int) -> Array:
    """A model that fixes another size than the configuration's gets its own."""
    pairs = zip(sides, pixels.shape, strict=False)
    height, width = (side if isinstance(side, int) else own for side, own in pairs)
    is_right = (height, width) == pixels.shape[:2]
    return pixels if is_right else resized(pixels, (height, width), resample)
