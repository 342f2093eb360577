"""Generated images of unequal size. Each has one or two triangles, whose corners are keypoints."""

import random

import torch
from PIL import Image, ImageDraw
from torch.utils.data import Dataset
from torchvision.transforms.functional import to_tensor

CORNER_COLOURS = ["red", "lime", "blue"]


class Triangles(Dataset):
    def __init__(self, length, seed):
        self.length, self.seed = length, seed

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        rng = random.Random(f"{self.seed} {index}")
        image = Image.new("RGB", (64, rng.randint(40, 64)))
        lefts = rng.sample([0, 32], k=rng.randint(1, 2))
        corners = torch.Tensor([draw_triangle(image, left, rng) for left in lefts])
        return to_tensor(image), {
            "boxes": torch.cat([corners.amin(1) - 3, corners.amax(1) + 3], dim=1),
            "labels": torch.ones(len(corners), dtype=torch.int64),
            "keypoints": torch.cat([corners, torch.ones(len(corners), 3, 1)], dim=2),  # x, y, seen
        }


def draw_triangle(image, left, rng):
    top = rng.randint(0, image.height - 32)
    corners = [
        (left + rng.randint(4, 28), top + rng.randint(4, 8)),
        (left + rng.randint(4, 9), top + rng.randint(20, 28)),
        (left + rng.randint(23, 28), top + rng.randint(20, 28)),
    ]
    draw = ImageDraw.Draw(image)
    draw.polygon(corners, fill="grey")
    for (x, y), colour in zip(corners, CORNER_COLOURS, strict=True):
        draw.ellipse([x - 2, y - 2, x + 2, y + 2], fill=colour)
    return corners
