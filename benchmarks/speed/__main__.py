"""Prints Markdown tables of medians, spread and ratios.

python -m benchmarks.speed [SECTION ...] [--turns 12] [--device cuda] [--only TEXT]
"""

import argparse
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from operator import truediv

import torch

from benchmarks.speed.contenders import (
    BARE,
    CONTENDERS,
    DDP,
    DROP_IN,
    HOROVOD,
    IN_PIECES,
    LIMIT,
    OURS_DEFAULT,
    OURS_HOROVOD,
    OURS_TORCH,
    OWN_LOOP,
)
from benchmarks.speed.ranks import LOOPBACK, Link, race, slow_link
from benchmarks.speed.workloads import Case

Options = argparse.Namespace
OURS = (OURS_DEFAULT, OURS_HOROVOD, OURS_TORCH)
SCRIPTS = (OWN_LOOP, DROP_IN)
ON_TWO_RANKS = tuple(name for name in CONTENDERS if name not in (BARE, IN_PIECES, *SCRIPTS))


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def summary(values: Sequence[float], digits: str) -> str:
    """The median, and half the range between the quartiles."""
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{median:{digits}} ±{(high - low) / 2 / median:.0%}"


def compare(
    options: Options,
    title: str,
    cases: dict[str, Case],
    names: Sequence[str],
    rivals: Sequence[str],
    link: Link = LOOPBACK,
) -> None:
    pairs = [(ours, rival) for rival in rivals for ours in (*OURS, *SCRIPTS) if ours in names]
    pairs = [pair for pair in pairs if pair != (OURS_TORCH, HOROVOD)]

    def row(label: str, case: Case) -> list[str]:
        readings = race(names, replace(case, device=options.device, turns=options.turns), link)
        times = {name: [each.milliseconds for each in readings[name]] for name in names}
        ratios = [list(map(truediv, times[rival], times[ours])) for ours, rival in pairs]
        return [
            label,
            *(summary(times[name], ".4g") for name in names),
            *(summary(each, ".2f") for each in ratios),
        ]

    header = ["Model", *names, *(f"{rival} / ({ours})" for ours, rival in pairs)]
    rows = (row(label, case) for label, case in cases.items() if options.only in label)
    table(f"{title}: milliseconds per batch", header, rows)


def models(options: Options) -> list[str]:
    large = ["large transformer", "ResNet-50"] if options.device == "cuda" else ["transformer"]
    return ["tiny MLP", "400 tensors", *large]


def steps(options: Options, names: Sequence[str] = ON_TWO_RANKS) -> None:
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
    compare(options, "One rank", cases, (OURS_TORCH, LIMIT, BARE), (LIMIT, BARE))


def overlap(options: Options) -> None:
    cases = {"transformer": Case("transformer"), "accumulation 4": Case("transformer", 4)}
    with slow_link("2gbit") as link:
        compare(options, "A 2 Gbit/s link", cases, (*OURS[1:], DDP, LIMIT), (DDP,), link)


def memory(options: Options) -> None:
    case = Case("50M parameters", device=options.device, weighs_memory=True)
    sharded = replace(case, settings=(("shard_optimizer", True),))

    def row(label: str, case: Case) -> list[str]:
        peaks = [race([name], case)[name][-1].peak_megabytes for name in (*OURS, DDP)]
        return [label, *(f"{peak:.0f}" for peak in peaks), f"{peaks[0] / peaks[-1]:.2f}"]

    cases = {"plain": case, "accumulation 4": replace(case, accumulation=4), "sharded": sharded}
    header = ["50M parameters (193 MB)", *OURS, DDP, "harness / DDP"]
    table("Peak megabytes per rank", header, (row(*item) for item in cases.items()))
    long = race([*OURS, DDP], Case("tiny MLP", device=options.device, turns=100))
    growth = [f"{turns[-1].megabytes - turns[9].megabytes:.1f}" for turns in long.values()]
    table("Megabytes gained from step 1,000 to step 10,000", [*OURS, DDP], [growth])


def pieces(options: Options) -> None:
    cases = {f"{model}, 4 pieces a rank": Case(model, 4) for model in models(options)}
    compare(options, "Against accumulation", cases, (OURS_DEFAULT, IN_PIECES), (IN_PIECES,))

    def row(count: int) -> list[str]:
        case = Case("50M parameters", count, device=options.device, turns=4, weighs_memory=True)
        plain, cut = (race([name], case)[name][-1].peak_megabytes for name in names)
        return [str(count), f"{plain:.0f}", f"{cut:.0f}", f"{(cut - plain) / 193:.1f}"]

    names = OURS_DEFAULT, IN_PIECES
    header = ["Pieces a rank", *names, "Further copies of the gradients (193 MB)"]
    table("Peak megabytes per rank", header, map(row, (2, 4, 8) if not options.only else ()))


def scaling(options: Options) -> None:
    pairs = {
        "parameters": (Case("5M parameters"), Case("50M parameters")),
        "tensors": (Case("400 tensors"), Case("4,000 tensors")),
        "samples": tuple(Case("tiny MLP", batches_of_data=size) for size in (500, 5000)),
    }

    def row(what: str, cases: Sequence[Case]) -> list[str]:
        small, large = (
            race(names, replace(case, device=options.device, turns=3)) for case in cases
        )

        def growth(name: str, field: str) -> float:
            before, after = ([getattr(r, field) for r in each[name]] for each in (small, large))
            return statistics.median(after) / statistics.median(before)

        return [what, *(f"{growth(name, field):.1f}x" for name in names for field in fields)]

    names, fields = (OURS_TORCH, LIMIT), {"milliseconds": "time", "peak_megabytes": "memory"}
    header = ["", *(f"{name}: {label}" for name in names for label in fields.values())]
    table("Ten times as many", header, (row(*item) for item in pairs.items()))


SECTIONS: dict[str, Callable[[Options], None]] = {
    "steps": steps,
    "scripts": partial(steps, names=(OURS_DEFAULT, *SCRIPTS, HOROVOD, DDP)),
    "alone": alone,
    "memory": memory,
    "pieces": pieces,
    "scaling": scaling,
}
ON_REQUEST = {"overlap": overlap, "quick": partial(steps, names=(*OURS, HOROVOD, DDP, LIMIT))}


def main() -> None:
    sections = SECTIONS | ON_REQUEST
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"{', '.join(sections)}; overlap needs root")
    parser.add_argument("--turns", type=int, default=12)
    parser.add_argument("--device", default="cuda" if torch.cuda.device_count() else "cpu")
    parser.add_argument("--only", default="", help="time only the rows with this in their name")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"no section {unknown.pop()!r}; choose from {', '.join(sections)}")
    for name in options.sections or SECTIONS:
        sections[name](options)


if __name__ == "__main__":
    main()
