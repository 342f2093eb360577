"""Small `DataLoaders` of each kind that fastai has. Nothing of ours is imported."""

import warnings

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", message=".*torch.jit.script.*")
    from fastai.callback.data import WeightedDL
    from fastai.data.all import CategoryBlock, DataBlock, DataLoaders, IndexSplitter, TfmdDL
    from fastai.data.load import SkipItemException
    from fastai.tabular.all import Categorify, Normalize, TabularDataLoaders
    from fastai.text.data import LMDataLoader, Pad_Chunk, SortedDL, TensorText
    from fastai.vision.all import ImageBlock, RandomResizedCrop, aug_transforms

import numpy as np
import pandas as pd
import torch

TRAINING, VALIDATION, BATCH_SIZE = 23, 8, 7
"""Three ranks divide no batch, and one has no sample of the last training or validation batch."""


def samples():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(TRAINING + VALIDATION, 4, dtype=torch.float64, generator=generator)
    return x, (x[:, 0] > 0).long() + (x[:, 1] > 0.3).long()


def loaders(items, kind=TfmdDL, bs=BATCH_SIZE, num_workers=0, train=(), **both):
    both |= {"bs": bs, "num_workers": num_workers}
    training = kind(items[:TRAINING], shuffle=True, **both, **dict(train))
    return DataLoaders(training, kind(items[TRAINING:], **both))


def vectors(**options):
    return loaders(list(zip(*samples(), strict=True)), **options)


def weighted(**options):
    return vectors(kind=WeightedDL, train={"wgts": np.arange(1, TRAINING + 1)}, **options)


def _unless_large(item):
    if item[0][2] > 0.6:
        raise SkipItemException
    return item


def skipping(**options):
    dls = vectors(num_workers=2, **options)
    dls.train.after_item = _unless_large
    return dls


def images(bs=BATCH_SIZE, num_workers=0):
    """Cropped at random one by one, and augmented at random a batch at a time."""
    pixels = np.random.default_rng(0).integers(0, 256, (TRAINING + VALIDATION, 12, 12, 3), np.uint8)
    block = DataBlock(
        (ImageBlock, CategoryBlock),
        get_x=pixels.__getitem__,
        get_y=lambda number: number % 3,
        splitter=IndexSplitter(range(TRAINING, len(pixels))),
        item_tfms=RandomResizedCrop(8, min_scale=0.5),
        batch_tfms=[*aug_transforms(max_warp=0), Normalize.from_stats([0.5] * 3, [0.25] * 3)],
    )
    return block.dataloaders(range(len(pixels)), bs=bs, num_workers=num_workers, drop_last=False)


def table(bs=BATCH_SIZE, columns="abd"):
    x, y = samples()
    frame = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "d": x[:, 3], "sign": x[:, 2] > 0, "y": y})
    return TabularDataLoaders.from_df(
        frame,
        procs=[Categorify, Normalize],
        cat_names=["sign"],
        cont_names=list(columns),
        y_names="y",
        y_block=CategoryBlock,
        valid_idx=list(range(TRAINING, len(frame))),
        bs=bs,
    )


def _texts():
    generator = torch.Generator().manual_seed(0)
    lengths = (2 + number % 7 for number in range(TRAINING + VALIDATION))
    return [TensorText(torch.randint(2, 10, [n], generator=generator)) for n in lengths]


def padded_texts(**options):
    items = [(text, int(text[0]) % 3) for text in _texts()]
    return loaders(items, SortedDL, before_batch=Pad_Chunk(seq_len=4), **options)


def language(**options):
    return loaders(_texts(), LMDataLoader, seq_len=4, **options)
