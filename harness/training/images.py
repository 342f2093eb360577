"""Turns what people call an image into a PNG file: tensors, arrays, PIL images and figures."""

import io
import math
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

_MOST_PIXELS = 4096 * 4096

_CHANNELS = 1, 3, 4
_GAP = 2  # pixels between the images of a grid
_OVERSHOOT = 0.1  # of a model's output beyond its range, which is clipped


def to_png(image: Any) -> bytes:
    """Raises ValueError or TypeError, with a sentence that lacks only its subject."""
    file = io.BytesIO()
    if figure := _figure_of(image):
        _check_size(*figure.bbox.size)
        figure.savefig(file, format="png", dpi="figure")
    else:
        Image.fromarray(_pixels(image)).save(file, "PNG")
    return file.getvalue()


def _figure_of(value: Any) -> Any:
    """The matplotlib figure that it is or is drawn on, as are axes and seaborn's grids; or None."""
    figure = getattr(value, "figure", None)
    return figure if hasattr(figure, "savefig") else None


def _pixels(image: Any) -> np.ndarray:
    """Bytes, as height x width for grey, or with a last axis of colours."""
    if isinstance(image, list | tuple):
        _check_size(len(image), 1)
        grid = _grid([_scaled(batch) for batch in map(_as_batch, image)])
    else:
        grid = _grid([_scaled(_as_batch(image))])
    return grid[..., 0] if grid.shape[-1] == 1 else grid


def _as_batch(image: Any) -> np.ndarray:
    """As images x height x width x channels."""
    if isinstance(image, Image.Image):
        _check_size(*image.size)
        is_plain = image.mode in ("L", "RGB", "RGBA", "F") or image.mode.startswith("I")
        image = np.asarray(image if is_plain else image.convert("RGBA"))
    if not isinstance(image, Tensor | np.ndarray):
        raise TypeError(
            "takes a tensor, an array, a PIL image, a list of those or a matplotlib figure, but "
            f"got a {type(image).__name__}"
        )
    shape = tuple(image.shape)
    axes = _axes(shape, prefers_channels_first=isinstance(image, Tensor))
    sizes = dict(zip(axes, shape, strict=True))
    _check_size(sizes.get("N", 1) * sizes["W"], sizes["H"])
    if isinstance(image, Tensor):
        image = image.detach().cpu()
        image = (image.float() if image.is_floating_point() else image).numpy()
    if image.dtype.kind not in "biuf":
        raise TypeError(f"takes real numbers, but got {image.dtype}")
    ordered = np.asarray(image).transpose([axes.index(axis) for axis in "NHWC" if axis in axes])
    return ordered.reshape([sizes.get(axis, 1) for axis in "NHWC"])


def _axes(shape: tuple[int, ...], prefers_channels_first: bool) -> str:
    fitting = []
    for axes in ("CHW", "HWC") if prefers_channels_first else ("HWC", "CHW"):
        if len(shape) in (3, 4) and shape[-3:][axes.index("C")] in _CHANNELS:
            fitting.append(axes if len(shape) == 3 else f"N{axes}")
    fitting += {2: ["HW"], 3: ["NHW"]}.get(len(shape), [])
    if not fitting:
        raise ValueError(
            f"got the shape {list(shape)}. Give height x width, with 1, 3 or 4 channels first or "
            "last if it has any, or a batch of such images"
        )
    return fitting[0]


def _scaled(batch: np.ndarray) -> np.ndarray:
    if batch.dtype == np.uint8:
        return batch
    values = batch.astype(np.float64)
    finite = values[np.isfinite(values)]
    black, white = _range(finite.min(), finite.max()) if finite.size else (0, 1)
    fractions = np.nan_to_num((values.clip(black, white) - black) / (white - black))
    return (fractions * 255).round().astype(np.uint8)


def _range(least: float, most: float) -> tuple[float, float]:
    """The values that stand for black and white: a usual range, or else the image's own."""
    for black in 0, -1:
        if black - _OVERSHOOT <= least and most <= 1 + _OVERSHOOT:
            return black, 1
    # Smaller numbers, such as a mask's classes, would look black.
    if least >= 0 and 32 <= most <= 255:
        return 0, 255
    return (least, most) if least < most else (min(least, 0), max(most, 0))


def _grid(batches: list[np.ndarray]) -> np.ndarray:
    images = [image for batch in batches for image in batch]
    if len(images) == 1:
        return images[0]
    height, width, channels = np.max([image.shape for image in images], axis=0).tolist()
    columns = len(images) if len(images) <= 8 else max(8, math.isqrt(len(images)))
    rows = math.ceil(len(images) / columns)
    size = rows * (height + _GAP) - _GAP, columns * (width + _GAP) - _GAP
    _check_size(*size)
    grid = np.zeros((*size, channels), np.uint8)
    for number, image in enumerate(images):
        top, left = number // columns * (height + _GAP), number % columns * (width + _GAP)
        cell = grid[top : top + image.shape[0], left : left + image.shape[1]]
        cell[...] = 255  # opaque, if only others have an alpha channel
        cell[..., : max(image.shape[2], 3)] = image
    return grid


def _check_size(width: float, height: float) -> None:
    if not (pixels := round(width * height)):
        raise ValueError("got an empty image")
    if pixels > _MOST_PIXELS:
        raise ValueError(
            f"got {pixels:,} pixels, and the limit is {_MOST_PIXELS:,} (4096 x 4096). Scale the "
            "image down, or log fewer at once"
        )
