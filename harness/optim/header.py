"""What the ranks must tell each other along with gradients, in a form that survives a sum.

It is an array of small whole numbers: two flags per parameter, which the sum turns into counts,
and one record per rank, which all other ranks leave at zero.
"""

import struct
from collections.abc import Collection
from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np
import torch
from torch import Tensor

_RECORD = struct.Struct("<dqH")  # weight, digest of the calls made, votes
_WORDS = _RECORD.size // 2  # 16 bits to an element, so that float32 holds them exactly


@dataclass(slots=True)
class Tally:
    """The sum of all ranks' headers."""

    present: np.ndarray
    """Per parameter: some rank with weight has a gradient for it."""
    pending: np.ndarray
    """Per parameter: some rank's gradient is not yet the global one."""
    weight: float
    same_calls: bool
    votes: int


def length(parameters: int, ranks: int) -> int:
    return 2 * parameters + ranks * _WORDS


def write(
    tail: Tensor,
    parameters: int,
    rank: int,
    *,
    present: Collection[int],
    pending: Collection[int],
    record: tuple[float, int, int],
) -> None:
    header = np.zeros(len(tail), np.float32)
    header[list(present)] = 1
    header[parameters:][list(pending)] = 1
    start = 2 * parameters + rank * _WORDS
    header[start : start + _WORDS] = np.frombuffer(_RECORD.pack(*record), "<u2")
    tail.copy_(torch.from_numpy(header))


def read(tail: Tensor, parameters: int) -> Tally:
    header = tail.clone().numpy()  # memory that numpy has seen can never be released
    flags = header[: 2 * parameters] > 0
    records = header[2 * parameters :].astype("<u2").tobytes()
    weights, digests, votes = zip(*_RECORD.iter_unpack(records), strict=True)
    return Tally(
        present=flags[:parameters],
        pending=flags[parameters:],
        weight=sum(weights),
        same_calls=len(set(digests)) == 1,
        votes=reduce(or_, votes),
    )
