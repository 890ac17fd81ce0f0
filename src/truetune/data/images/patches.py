"""Count the work that a sample's images cause in the vision encoder, from their patch grids."""

import zlib
from typing import Any

import numpy as np

from truetune.data.images.vision_processor import Tensors
from truetune.data.samples import ImageSizes


def count(inputs: Tensors, config: Any, image_tokens: int, image_bytes: int) -> ImageSizes:
    """Return the patches and attention pairs of a sample's images.

    `config` is the vision encoder's. Each frame or tile is a separate sequence for attention.
    """
    grids = _grids(inputs, config)
    window = getattr(config, "window_size", None)
    side = None  # of an attention window, in patches
    if isinstance(window, int) and hasattr(config, "fullatt_block_indexes"):
        side = window // config.patch_size

    def window_pairs(length: int) -> int:
        """Return how many pairs of patches share a window, along one axis of `length` patches."""
        if side is None:
            return length**2
        full_windows, remainder = divmod(length, side)
        return full_windows * side**2 + remainder**2

    shapes = repr({key: tuple(value.shape[1:]) for key, value in inputs.items()})
    return ImageSizes(
        patches=sum(frames * rows * columns for frames, rows, columns in grids),
        pairs=sum(frames * (rows * columns) ** 2 for frames, rows, columns in grids),
        window_pairs=sum(frames * window_pairs(rows) * window_pairs(columns) for frames, rows, columns in grids),
        image_tokens=image_tokens,
        image_bytes=image_bytes,
        shape=zlib.crc32(shapes.encode()),
    )


def _grids(inputs: Tensors, config: Any) -> list[list[int]]:
    """Return [frames, rows, columns] in patches, from `image_grid_thw` or else from `pixel_values`.

    The list is empty if neither says.
    """
    if "image_grid_thw" in inputs:
        return inputs["image_grid_thw"].tolist()
    pixels = inputs.get("pixel_values")
    patch_size = getattr(config, "patch_size", None)
    if pixels is None or pixels.ndim < 4 or not isinstance(patch_size, int | list | tuple):
        return []
    is_real_frame = pixels.flatten(0, -4).flatten(1).any(1)  # an all-zero frame is padding
    return [[int(is_real_frame.sum()), *(np.array(pixels.shape[-2:]) // patch_size).tolist()]]
