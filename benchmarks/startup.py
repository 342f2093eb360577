"""How long the command takes to answer, and to reach its first batch.

python -m benchmarks.startup [--rounds 5]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXPERIMENT = """
entrypoint: trial:First
optimizers: {main: {recipe: torch.SGD, args: {lr: 0.1}}}
resources: {slots_per_trial: 2, device: cpu}
searcher: {max_length: {batches: 1}}
"""

TRIAL = """
import pathlib, time, torch, harness

class First(harness.Trial):
    def __init__(self, context):
        self.model = context.wrap_model(torch.nn.Linear(4, 1))
        self.optimizer = context.build_optimizer("main", self.model)

    def build_training_data_loader(self):
        return harness.DataLoader(torch.randn(8, 4), 2)

    build_validation_data_loader = build_training_data_loader

    def train_batch(self, batch, epoch_idx, batch_idx):
        pathlib.Path("first-batch").write_text(str(time.time()))
        return {}

    def evaluate_batch(self, batch, batch_idx):
        return {"loss": 0.0}
"""

BARE = """
import pathlib, time, torch

torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
batch = next(iter(torch.utils.data.DataLoader(torch.randn(8, 4), 2)))
pathlib.Path("first-batch").write_text(str(time.time()))
torch.distributed.destroy_process_group()
"""

TORCHRUN = "bare torchrun, first batch"
RUN = ["harness", "run", "experiment.yaml"]
COMMANDS = {
    "harness --help": ["harness", "--help"],
    "a misspelt key": [*RUN, "--set", "searcher.metirc=loss"],
    "harness over Horovod, first batch": [*RUN, "--set", "distributed.backend=horovod"],
    "harness over torch, first batch": [*RUN, "--set", "distributed.backend=torch"],
    TORCHRUN: ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "bare.py"],
}


def seconds(label: str, folder: Path) -> float:
    """To the first batch where the command has one, and otherwise to its end."""
    trains = label.endswith("first batch")
    start = time.time()
    command = [sys.executable, "-m", *COMMANDS[label]]
    subprocess.run(command, cwd=folder, capture_output=True, check=trains)
    return (float((folder / "first-batch").read_text()) if trains else time.time()) - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, text in {
            "experiment.yaml": EXPERIMENT,
            "trial.py": TRIAL,
            "bare.py": BARE,
        }.items():
            (folder / file).write_text(text)
        runs = [{label: seconds(label, folder) for label in COMMANDS} for _ in range(rounds)]
    medians = {label: statistics.median(run[label] for run in runs) for label in COMMANDS}
    print("| Command | Seconds | Over torchrun |\n|---|---|---|")
    for label, median in medians.items():
        print(f"| {label} | {median:.2f} | {median / medians[TORCHRUN]:.2f} |")


if __name__ == "__main__":
    main()
