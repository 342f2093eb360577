"""Each usual layout and range of an image gives the same pixels."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from matplotlib.figure import Figure
from PIL import Image

from harness.training.images import to_png

COLOUR = np.random.default_rng(0).integers(0, 256, (6, 7, 3), dtype=np.uint8)
COLOUR[0, 0] = 0, 255, 0
GREY = COLOUR[..., 0]
CHW = torch.from_numpy(COLOUR).permute(2, 0, 1)


def pixels(image):
    return np.asarray(Image.open(io.BytesIO(to_png(image))))


@pytest.mark.parametrize(
    "image",
    [
        COLOUR,
        CHW,
        CHW.numpy(),
        torch.from_numpy(COLOUR),
        CHW[None],
        [CHW],
        CHW.long(),
        CHW.float(),
        CHW.half() / 255,
        (CHW / 255).requires_grad_(),
        CHW / 127.5 - 1,
        (CHW / 255 - 0.45) / 0.22,
        Image.fromarray(COLOUR),
    ],
)
def test_layouts_and_ranges(image):
    assert pixels(image).tolist() == COLOUR.tolist()


@pytest.mark.parametrize("image", [GREY, GREY[None], GREY[..., None] / 255, Image.fromarray(GREY)])
def test_grey_stays_grey(image):
    assert pixels(image).tolist() == GREY.tolist()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([True, False], [255, 0]),
        ([0.2, 0.4], [51, 102]),
        ([-0.02, 0.2, 1.03], [0, 51, 255]),
        ([0, 1, 5], [0, 51, 255]),
        ([float("nan"), float("inf"), 0.2], [0, 255, 51]),
        ([1000.0, 1000.0], [255, 255]),
    ],
)
def test_what_is_black_and_white(values, expected):
    assert pixels(torch.tensor([values])).tolist() == [expected]


def test_a_palette_and_sixteen_bits():
    palette = Image.fromarray(COLOUR).quantize()
    assert pixels(palette)[..., :3].tolist() == COLOUR.tolist()
    deep = Image.fromarray(np.array([[0, 13107, 65535]], np.uint16))
    assert pixels(deep).tolist() == [[0, 51, 255]]


def test_a_batch_or_a_list_is_a_grid():
    grid = pixels(torch.stack([CHW] * 9 + [CHW.flip(2)]))
    assert grid.shape == (6 + 2 + 6, 8 * 7 + 7 * 2, 3)
    assert grid[8:, 9:16].tolist() == COLOUR[:, ::-1].tolist()
    mixed = pixels([COLOUR, GREY[:2]])
    assert mixed[:2, 9:].tolist() == GREY[:2, :, None].repeat(3, 2).tolist()


def test_a_figure_or_its_axes():
    figure = Figure((2, 1), dpi=50, facecolor="red")
    axes = figure.add_subplot()
    assert pixels(figure).shape[:2] == (50, 100)
    assert pixels(axes)[0, 0].tolist() == [255, 0, 0, 255]


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("cat.png", "but got a str"),
        (torch.zeros(5), r"the shape \[5\]"),
        (torch.zeros(2, 5, 8, 8), "1, 3 or 4 channels"),
        (torch.zeros(0, 3, 8, 8), "empty"),
        ([], "empty"),
        (torch.zeros(2, 2, dtype=torch.cfloat), "real numbers"),
        (torch.zeros(1).expand(10**5, 10**5), "the limit is 16,777,216"),
        (Figure((1000, 1000)), "the limit is"),
    ],
)
def test_what_is_refused(image, message):
    with pytest.raises((TypeError, ValueError), match=message):
        to_png(image)


@given(arrays(st.sampled_from("?bBlef"), array_shapes(min_dims=2, max_dims=3, max_side=5)))
@pytest.mark.filterwarnings("error")
def test_any_array_of_two_or_three_axes_is_a_picture(array):
    assert pixels(array).size >= array.size
