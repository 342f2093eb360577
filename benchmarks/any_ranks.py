"""Whether whole runs of the examples end with the same bits on 1, 2, 3 and 4 ranks.

python -m benchmarks.any_ranks [--only WORD]

One more run of each fails twice, and is resumed on another number of ranks. Exits with 1 if the
weights or any row of metrics differ.
"""

import argparse
import hashlib
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import harness
from harness.optim import fingerprint
from harness.runs import open_checkpoint, read_metrics

ROOT = Path(__file__).resolve().parent.parent
PIECES = {
    "experiment.yaml": 4,
    "examples/gan/experiment.yaml": 32,
    "examples/finetune_resnet/experiment.yaml": 16,
}
BACKENDS = {1: "torch", 2: "horovod", 3: "torch", 4: "horovod"}


class Failure(harness.Callback):
    """Ends the run as an epoch begins."""

    def __init__(self, epoch: int) -> None:
        self.epoch = epoch

    def on_training_epoch_start(self, epoch_idx: int) -> None:
        if epoch_idx == self.epoch:
            raise harness.HarnessError("as planned")


def train(file: str, folder: Path, ranks: int, fails_at: int = -1) -> None:
    overrides = [
        f"optimizations.micro_batch_size={PIECES[file]}",
        f"resources.slots_per_trial={ranks}",
        f"distributed.backend={BACKENDS[ranks]}",
        "callbacks.failure.callback=benchmarks.any_ranks:Failure",
        f"callbacks.failure.args.epoch={fails_at}",
    ]
    if fails_at > 0:
        overrides.append("min_checkpoint_period={batches: 5}")
    harness.run(ROOT / file, overrides=overrides, output=folder, resume=True, quiet=True)


def digests(folder: Path) -> str:
    """Of the last weights, and of all metrics but the speed."""
    states = open_checkpoint(folder).load("models")
    weights = b"".join(fingerprint(tensor) for state in states for tensor in state.values())
    rows = [
        (row["batches"], row["metrics"] | {"samples_per_second": None})
        for row in read_metrics(folder / "metrics.jsonl")
    ]
    found = (hashlib.sha256(each).hexdigest()[:16] for each in (weights, repr(rows).encode()))
    return "weights {}  metrics {}  after {} batches".format(*found, rows[-1][0])


def is_same_everywhere(file: str, scratch: Path) -> bool:
    print(f"{file}, in pieces of {PIECES[file]}")
    found = []
    for ranks, backend in BACKENDS.items():
        train(file, folder := scratch / str(ranks), ranks)
        found.append(digests(folder))
        print(f"  {ranks} over {backend:10}{found[-1]}", flush=True)
    for ranks, fails_at in ((3, 1), (1, 2)):
        with suppress(harness.HarnessError):
            train(file, scratch / "resumed", ranks, fails_at)
    train(file, scratch / "resumed", 2)
    found.append(digests(scratch / "resumed"))
    starts = len(list((scratch / "resumed").glob("provenance*.json")))
    print(f"  3, 1, then 2     {found[-1]}, in {starts} starts", flush=True)
    return len(set(found)) == 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", metavar="WORD", default="", help="the files that have this word")
    only, verdicts = parser.parse_args().only, []
    for file in (file for file in PIECES if only in file):
        with tempfile.TemporaryDirectory(prefix="harness-any-ranks-") as scratch:
            verdicts.append(is_same_everywhere(file, Path(scratch)))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
