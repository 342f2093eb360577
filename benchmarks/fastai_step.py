"""The step of each fastai recipe against fastai's own, on many small tensors.

    python benchmarks/fastai_step.py [--tensors 400] [--size 1024] [--device cuda]

The two alternate within one run, on equal gradients, and their final weights are compared.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from fastai import optimizer as fastai

import registry

CHAINS: list[tuple[str, dict[str, Any]]] = [
    ("Adam", {}),
    ("Adam", {"decouple_wd": False}),
    ("SGD", {}),
    ("SGD", {"mom": 0.9}),
    ("RMSProp", {"mom": 0.9}),
    ("RAdam", {}),
    ("QHAdam", {}),
    ("Larc", {}),
    ("Lamb", {}),
    ("ranger", {}),
]
STEPS_PER_ROUND = 6  # One whole cycle of ranger's Lookahead.


def make_parameters(count: int, size: int, device: str) -> list[torch.nn.Parameter]:
    torch.manual_seed(0)
    parameters = [torch.nn.Parameter(torch.randn(size, device=device)) for _ in range(count)]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


def milliseconds_per_step(step: Callable[[], Any], device: str) -> float:
    # One thread's CPU time is what a step costs, however busy the machine is.
    clock = time.thread_time if device == "cpu" else time.perf_counter
    start = clock()
    for _ in range(STEPS_PER_ROUND):
        step()
    if device != "cpu":
        torch.cuda.synchronize(device)
    return (clock() - start) * 1000 / STEPS_PER_ROUND


def compare(name: str, extra: dict[str, Any], options: argparse.Namespace) -> str:
    args = {"lr": 1e-3, "wd": 0.01, **extra}
    theirs, ours = (make_parameters(options.tensors, options.size, options.device) for _ in "ab")
    optimizers = (
        getattr(fastai, name)(theirs, **args),
        registry.build(f"fastai.{name}", ours, **args),
    )
    rounds = [
        [milliseconds_per_step(optimizer.step, options.device) for optimizer in optimizers]
        for _ in range(options.rounds + 1)
    ][1:]
    slow, fast = map(statistics.median, zip(*rounds, strict=True))
    ratios = [first / second for first, second in rounds]
    gap = max((a - b).abs().max().item() for a, b in zip(theirs, ours, strict=True))
    label = " ".join([name, *(f"{key}={value}" for key, value in extra.items())])
    spread = f"{min(ratios):.1f}-{max(ratios):.1f}"
    return f"{label:<24}{slow:>10.2f}{fast:>10.2f}{slow / fast:>8.1f}x{spread:>12}{gap:>12.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tensors", type=int, default=400)
    parser.add_argument("--size", type=int, default=1024, help="elements in each tensor")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{options.tensors} float32 tensors of {options.size} elements on {options.device}")
    print(f"{'':<24}{'fastai ms':>10}{'recipe ms':>10}{'ratio':>9}{'range':>12}{'weight gap':>12}")
    for name, extra in CHAINS:
        print(compare(name, extra, options), flush=True)


if __name__ == "__main__":
    main()
