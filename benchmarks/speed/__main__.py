"""Prints Markdown tables of medians, spread and ratios.

python -m benchmarks.speed [SECTION ...] [--rounds 3] [--device cuda] [--only TEXT]
"""

import argparse
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch

from benchmarks.speed.contenders import CONTENDERS, DDP, HOROVOD, LIMIT, OURS_HOROVOD, OURS_TORCH
from benchmarks.speed.ranks import LOOPBACK, Link, measure, slow_link
from benchmarks.speed.workloads import Case

Options = argparse.Namespace
OURS = (OURS_HOROVOD, OURS_TORCH)


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def race(options: Options, case: Case, names: Sequence[str], link: Link) -> dict[str, list[float]]:
    """The contenders take turns, so that a slow minute of the machine's is shared."""
    times: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(options.rounds):
        for name in names:
            times[name].append(measure(name, case, link).milliseconds)
    return times


def compare(
    options: Options,
    title: str,
    cases: dict[str, Case],
    names: Sequence[str],
    rivals: Sequence[str],
    link: Link = LOOPBACK,
) -> None:
    pairs = [(ours, rival) for rival in rivals for ours in OURS if ours in names]
    pairs = [pair for pair in pairs if pair != (OURS_TORCH, HOROVOD)]

    def row(label: str, case: Case) -> list[str]:
        times = race(options, replace(case, device=options.device), names, link)
        medians = {name: statistics.median(each) for name, each in times.items()}
        spread = {name: (max(each) - min(each)) / 2 / medians[name] for name, each in times.items()}
        return [
            label,
            *(f"{medians[name]:.4g} ±{spread[name]:.0%}" for name in names),
            *(f"{medians[rival] / medians[ours]:.2f}x" for ours, rival in pairs),
        ]

    header = ["Model", *names, *(f"{rival} / ({ours})" for ours, rival in pairs)]
    rows = (row(label, case) for label, case in cases.items() if options.only in label)
    table(f"{title}: milliseconds per batch", header, rows)


def models(options: Options) -> list[str]:
    large = ["large transformer", "ResNet-50"] if options.device == "cuda" else ["transformer"]
    return ["tiny MLP", "400 tensors", *large]


def steps(options: Options, names: Sequence[str] = tuple(CONTENDERS)) -> None:
    cases = {
        f"{model}{', accumulation 4' * (k > 1)}": Case(model, k)
        for k in (1, 4)
        for model in models(options)
    }
    cases["400 tensors, default AdamW"] = Case("400 tensors", default_optimizer=True)
    shared = options.device == "cuda" and torch.cuda.device_count() < 2
    compare(options, f"Two ranks{', sharing one GPU' * shared}", cases, names, (HOROVOD, DDP))


def alone(options: Options) -> None:
    cases = {model: Case(model, ranks=1) for model in models(options)}
    compare(options, "One rank", cases, (OURS_TORCH, LIMIT), (LIMIT,))


def overlap(options: Options) -> None:
    whole = (("tensor_fusion_threshold", 1000),)
    pieces = (("tensor_fusion_threshold", 2),)
    cases = {
        "transformer": Case("transformer", batches=12),
        "transformer, one bucket": Case("transformer", batches=12, settings=whole),
        "transformer, 2 MB buckets": Case("transformer", batches=12, settings=pieces),
        "transformer, accumulation 4": Case("transformer", 4, batches=12),
    }
    with slow_link("2gbit") as link:
        compare(options, "A 2 Gbit/s link", cases, (*OURS, DDP, LIMIT), (DDP,), link)


def memory(options: Options) -> None:
    case = Case("50M parameters", device=options.device, batches=4, weighs_memory=True)
    sharded = replace(case, settings=(("shard_optimizer", True),))

    def row(label: str, case: Case) -> list[str]:
        peaks = [measure(name, case).peak_megabytes for name in (*OURS, DDP)]
        return [label, *(f"{peak:.0f}" for peak in peaks), f"{peaks[1] / peaks[2]:.2f}"]

    cases = {"plain": case, "accumulation 4": replace(case, accumulation=4), "sharded": sharded}
    header = ["50M parameters (193 MB)", *OURS, DDP, "harness / DDP"]
    table("Peak megabytes per rank", header, (row(*item) for item in cases.items()))
    long = Case("tiny MLP", device=options.device, batches=10_000)
    growth = [f"{measure(name, long).growth_megabytes:.1f}" for name in (*OURS, DDP)]
    table("Megabytes gained from step 1,000 to step 10,000", [*OURS, DDP], [growth])


def scaling(options: Options) -> None:
    pairs = {
        "parameters": (Case("5M parameters"), Case("50M parameters")),
        "tensors": (Case("400 tensors"), Case("4,000 tensors")),
        "samples": tuple(Case("tiny MLP", batches_of_data=size) for size in (500, 5000)),
    }

    def growth(name: str, cases: Sequence[Case]) -> str:
        small, large = (measure(name, replace(case, device=options.device)) for case in cases)
        time, size = (
            large.milliseconds / small.milliseconds,
            large.peak_megabytes / small.peak_megabytes,
        )
        return f"{time:.1f}x time, {size:.1f}x memory"

    names = (OURS_TORCH, LIMIT)
    rows = ([what, *(growth(name, cases) for name in names)] for what, cases in pairs.items())
    table("Ten times as many", ["", *names], rows)


SECTIONS: dict[str, Callable[[Options], None]] = {
    "steps": steps,
    "alone": alone,
    "memory": memory,
    "scaling": scaling,
}
ON_REQUEST = {"overlap": overlap, "quick": partial(steps, names=(*OURS, HOROVOD, DDP, LIMIT))}


def main() -> None:
    sections = SECTIONS | ON_REQUEST
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"{', '.join(sections)}; overlap needs root")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cuda" if torch.cuda.device_count() else "cpu")
    parser.add_argument("--only", default="", help="time only the rows with this in their name")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"no section {unknown.pop()!r}; choose from {', '.join(sections)}")
    for name in options.sections or SECTIONS:
        sections[name](options)


if __name__ == "__main__":
    main()
