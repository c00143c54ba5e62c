"""Pictures that are the same everywhere, and a few figures that stand for a prepared one."""

import numpy as np
from PIL import Image

# Wide, tall with transparency, and smaller than the sizes that it is brought to.
SHAPES = ((45, 71, 3), (83, 38, 4), (13, 17, 3))


def pictures():
    for shape in SHAPES:
        rows, columns, channels = np.indices(shape)
        values = rows * 5 + columns * (3 + channels) + (rows * columns) % 7 * 9 + channels * 60
        yield Image.fromarray((values % 256).astype(np.uint8))


def figures(pixels):
    """The shape, and weighted means that change if any part moves."""
    flat = np.asarray(pixels, float).ravel()
    flat = flat[:: 1 if flat.size < 10_000 else 101]
    weights = (np.cos(np.arange(flat.size) * pace) for pace in (0, 0.013, 0.7, 2.1))
    return [*np.shape(pixels), *(round(float(flat @ each) / flat.size**0.5, 4) for each in weights)]
