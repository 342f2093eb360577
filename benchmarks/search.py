"""ASHA against random search on digits, the cost of starting a trial, and of listing 1,000.

    python benchmarks/search.py [--seeds 5]

Both searchers run examples/search/asha.yaml. For one seed they draw the same trials, so the only
difference is that ASHA stops some of them. Exits with 1 if a target is missed.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
from harness.experiment.result import Result

EXAMPLE = Path(__file__).parents[1] / "examples" / "search" / "asha.yaml"


def search(folder: Path, *overrides: str) -> Result:
    return harness.run(EXAMPLE, overrides=overrides, output=folder, quiet=True)


def asha_against_random(scratch: Path, seeds: int) -> tuple[float, float]:
    """The medians of ASHA's loss of accuracy in points, and of its share of the batches."""
    print("seed  random's best  ASHA's best  ASHA's share of the batches")
    gaps, shares = [], []
    for seed in range(seeds):
        seeded = f"reproducibility.experiment_seed={seed}"
        results = [
            search(scratch / f"{name}-{seed}", f"searcher.name={name}", seeded)
            for name in ("random", "adaptive_asha")
        ]
        full, halved = (result.best.best_metric for result in results)
        spent_in_full, spent = (sum(t.batches for t in result.trials) for result in results)
        gaps.append(100 * (full - halved))
        shares.append(spent / spent_in_full)
        print(f"{seed:>4}  {full:>13.2%}  {halved:>11.2%}  {shares[-1]:>27.1%}", flush=True)
    return statistics.median(gaps), statistics.median(shares)


def seconds_per_trial(scratch: Path, trials: int = 20) -> float:
    """All that a trial of one batch takes, its own set-up included, once torch is imported."""
    tiny = "searcher.name=random", "searcher.max_length={batches: 1}"
    search(scratch / "first", *tiny, "searcher.max_trials=1")
    began = time.perf_counter()
    one_by_one = f"searcher.max_trials={trials}", "searcher.max_concurrent_trials=1"
    search(scratch / "tiny", *tiny, *one_by_one)
    return (time.perf_counter() - began) / trials


def seconds_to_list(scratch: Path, trials: int = 1000) -> float:
    """`harness ls` from start to exit, on a real search whose trials' records were copied."""
    source, folder = scratch / "tiny", scratch / "many"
    records = sorted(source.glob("trials/*/run.json"))
    for number in range(1, trials + 1):
        (folder / "trials" / f"{number:04}").mkdir(parents=True)
        shutil.copy(records[number % len(records)], folder / "trials" / f"{number:04}")
    shutil.copy(source / "search.json", folder)
    command = [Path(sys.executable).with_name("harness"), "ls", folder]
    began = time.perf_counter()
    listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    seconds = time.perf_counter() - began
    assert len(listing.splitlines()) > trials
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5)
    seeds = parser.parse_args().seeds
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        gap, share = asha_against_random(scratch, seeds)
        figures = [
            ("points of accuracy that ASHA gives up (median)", gap, 0.5),
            ("ASHA's share of the batches (median)", share, 1 / 3),
            ("seconds for a trial of one batch", seconds_per_trial(scratch), 1),
            ("seconds to list 1,000 trials", seconds_to_list(scratch), 2),
        ]
    print(f"\n{os.cpu_count()} cores, load average {os.getloadavg()[1]:.1f}")
    for label, value, target in figures:
        verdict = "met" if value <= target else "MISSED"
        print(f"{label:<48} {value:5.2f}   target {target:.2f}: {verdict}")
    sys.exit(any(value > target for _, value, target in figures))


if __name__ == "__main__":
    main()
