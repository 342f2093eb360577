"""Which parts of a model are compiled as one graph."""

import math

from torch import nn

from harness.training.compiling import compile_in_place


def pieces(model, piece_bytes):
    compile_in_place(model, piece_bytes)
    return [name for name, module in model.named_modules() if module._compiled_call_impl]


def mlp():
    return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))


def transformer():
    blocks = [nn.Sequential(nn.MultiheadAttention(8, 2), mlp(), mlp()) for _ in range(2)]
    return nn.Sequential(*blocks)


def test_a_model_that_fits_one_piece_is_whole():
    assert pieces(transformer(), math.inf) == [""]


def test_blocks_that_are_wider_than_a_piece_are_not_cut_into_layers():
    assert pieces(transformer(), 100) == ["0.0", "0.1", "0.2", "1.0", "1.1", "1.2"]


def test_a_wide_model_of_few_layers_is_still_cut_so_that_its_gradients_leave_early():
    assert pieces(mlp(), 100) == ["0", "1", "2"]
