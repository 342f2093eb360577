"""Which training code gives a serial loop's weights on 2 CPU ranks, under us and under our peers.

    python -m benchmarks.patterns [--peers DDP Horovod] [--rows PCGrad GAN] [--patience 3]

Prints a Markdown table, and each attempt's outcome to stderr.
Exits with 1 if the harness is anything but exact, where it names no refusal.

Each row is a class in tests/exactness/patterns.py, and the reference is tests/exactness/serial.py.
Small float64 models train for 12 batches of 8 samples, most under SGD with momentum and weight
decay, which tell a gradient of zeros from none. A window is 3 batches. The peers divide the loss by
3, let `.grad` add up, and clip, step and zero at the window's end. A hang is 3 seconds in which no
batch finishes. The harness runs over Horovod with no options. The peers' options are:

- Horovod: no `broadcast_optimizer_state`; and then twice the backward passes per step, or
  `synchronize()` after every backward.
- DDP, Accelerate and Fabric: `find_unused_parameters` or `static_graph`, also without `no_sync`.
- FSDP2: `set_reduce_scatter_unused_params`, or no resharding until `loss.backward()`; each also
  with every layer sharded by itself, and with a reduction in every batch.
"""

import argparse
import os
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")  # Either would make forks unsafe.
sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np

from benchmarks.contest.cases import CASES
from benchmarks.contest.peers import PEERS, RANKS
from benchmarks.contest.ranks import Failed, Ranks
from tests.exactness.under_harness import job
from tests.jobs import run_jobs

TOLERANCE = 1e-9
TUNED = "exact†"
OUTCOMES = ("exact", TUNED, "refused", "wrong", "error", "hang")


def judge(by_rank, reference) -> tuple[str, str]:
    pairs = (pair for weights in by_rank for pair in zip(weights, reference, strict=True))
    gap = np.max([np.abs(np.asarray(ours) - theirs.numpy()).max() for ours, theirs in pairs])
    return "exact" if gap <= TOLERANCE else "wrong", f"{gap:.1e}"


def under_harness(cells, references):
    jobs = {
        cell: job(CASES[cell[0]].pattern, k, **CASES[cell[0]].sizes) for cell, k in cells.items()
    }
    for cell, results in run_jobs(jobs, RANKS, "horovod").items():
        refusal = CASES[cell[0]].pattern.refusal
        if any(isinstance(result, str) for result in results):
            yield cell, "refused" if refusal and refusal in str(results[0]) else "error"
        else:
            yield cell, judge([result.found for result in results], references[cell])[0]


def under_peer(peer, cells, references, patience):
    with closing(Ranks(PEERS[peer], patience)) as ranks:
        for cell, frequency in cells.items():
            yield cell, best_attempt(ranks, peer, cell[0], frequency, references[cell])


def best_attempt(ranks, peer, name, frequency, reference) -> str:
    """Exact if any set of options is. Otherwise, what the defaults do."""
    outcomes = []
    for options in PEERS[peer].choices:
        if frequency == 1 and options.get("sync_each_batch"):
            continue
        try:
            outcome, detail = judge(ranks.train(name, frequency, options), reference)
        except Failed as failure:
            outcome, detail = failure.args
        detail = " ".join(detail.split())[:120]
        print(f"{peer} | {name} | {frequency} | {options} | {outcome} {detail}", file=sys.stderr)
        if outcome == "exact":
            return TUNED if outcomes else outcome
        outcomes.append(outcome)
    return outcomes[0]


def table(names, columns) -> str:
    rows = [["Training code", *columns], ["---"] * (len(columns) + 1)]
    for name in names:
        pairs = ([column.get((name, i), "n/a") for i in range(2)] for column in columns.values())
        rows.append([name, *(a if a == b else f"{a} / {b}" for a, b in pairs)])
    counts = [Counter(column.values()) for column in columns.values()]
    rows += [[f"**Total {word}**", *(f"**{n[word]}**" for n in counts)] for word in OUTCOMES]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rows", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
    parser.add_argument("--patience", type=float, default=3, help="seconds that make a hang")
    arguments = parser.parse_args()

    cells = {
        (name, accumulates): frequency
        for name in arguments.rows
        for accumulates, frequency in enumerate(CASES[name].frequencies)
        if frequency
    }
    references = {cell: CASES[cell[0]].reference(frequency) for cell, frequency in cells.items()}
    peers = {
        peer: dict(under_peer(peer, cells, references, arguments.patience))
        for peer in arguments.peers
    }
    ours = dict(under_harness(cells, references))  # Last, since a launch leaves threads behind.
    print(table(arguments.rows, {"harness": ours, **peers}))
    print("\nTwo words are without / with accumulation. † Only with options other than defaults.")
    return 0 if set(ours.values()) <= {"exact", "refused"} else 1


if __name__ == "__main__":
    sys.exit(main())
