"""What the ranks must tell each other along with gradients, in a form that survives a sum.

It is an array of small whole numbers: two flags per parameter, which the sum turns into counts,
and one record per rank, which all other ranks leave at zero.
"""

import struct
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_RECORD = struct.Struct("<dqH")  # the weight, and the two parts of an `Agreement` ballot
_WORDS = _RECORD.size // 2  # 16 bits to an element, so that float32 holds them exactly


@dataclass(slots=True)
class Tally:
    """The sum of all ranks' headers."""

    present: np.ndarray
    """Per parameter: some rank with weight has a gradient for it."""
    pending: np.ndarray
    """Per parameter: some rank's gradient is not yet the global one."""
    weight: float
    ballots: list[tuple[int, int]]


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
    by_rank = list(_RECORD.iter_unpack(records))
    return Tally(
        present=flags[:parameters],
        pending=flags[parameters:],
        weight=sum(record[0] for record in by_rank),
        ballots=[record[1:] for record in by_rank],
    )
