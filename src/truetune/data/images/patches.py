"""What a sample's images cost the vision tower, counted from their patch grids."""

import zlib
from typing import Any

import numpy as np

from truetune.data.images.vision_processor import Tensors
from truetune.data.samples import ImageSizes


def count(inputs: Tensors, config: Any, image_tokens: int, image_bytes: int) -> ImageSizes:
    """Each frame or tile is a sequence of its own. `config` is the tower's."""
    grids = _grids(inputs, config)
    side = getattr(config, "window_size", None)
    side = side // config.patch_size if isinstance(side, int) and hasattr(config, "fullatt_block_indexes") else None

    def squares(length: int) -> int:
        return length**2 if side is None else length // side * side**2 + (length % side) ** 2

    shapes = repr({key: tuple(value.shape[1:]) for key, value in inputs.items()})
    return ImageSizes(
        patches=sum(frames * rows * columns for frames, rows, columns in grids),
        pairs=sum(frames * (rows * columns) ** 2 for frames, rows, columns in grids),
        window_pairs=sum(frames * squares(rows) * squares(columns) for frames, rows, columns in grids),
        image_tokens=image_tokens,
        image_bytes=image_bytes,
        shape=zlib.crc32(shapes.encode()),
    )


def _grids(inputs: Tensors, config: Any) -> list[list[int]]:
    """Empty where the inputs have neither form."""
    if "image_grid_thw" in inputs:
        return inputs["image_grid_thw"].tolist()
    pixels, patch = inputs.get("pixel_values"), getattr(config, "patch_size", None)
    if pixels is None or pixels.ndim < 4 or not isinstance(patch, int | list | tuple):
        return []
    frames = pixels.flatten(0, -4).flatten(1).any(1)  # a blank one is padding
    return [[int(frames.sum()), *(np.array(pixels.shape[-2:]) // patch).tolist()]]
