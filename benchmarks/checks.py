"""The share of a training step that goes on the checks behind "exact, or told", on two ranks.

    python -m benchmarks.checks

Every entry to the checks is timed where it runs, so both times come from the same batches. The
first batches, which are all audited, are left out.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import harness
from benchmarks.speed.workloads import Case
from harness.optim.checks.audit import Audit
from harness.optim.checks.means import MeanCheck
from harness.optim.checks.optimizers import OptimizerCheck
from harness.torch_internals import BackwardCall

SETTLED = 256
BATCHES = {"tiny MLP": 2048, "400 tensors": 512, "transformer": 128}
TIMED = {
    Audit: ["begin_batch", "end_batch"],
    MeanCheck: ["begin_batch", "weigh"],
    OptimizerCheck: ["on_step_call", "before_update", "_before_any_step", "_after_any_step"],
    BackwardCall: ["trains_only_copies"],
}


class Metered(harness.Trial):
    def __init__(self, case: Case, context: harness.TrialContext) -> None:
        self.case, self.model = case, context.wrap_model(case.model())
        self.optimizer = context.wrap_optimizer(case.optimizer(self.model))
        self.times = [0.0, 0.0]  # in the checks, and the start
        for owner, names in TIMED.items():
            for name in names:
                setattr(owner, name, self.timed(getattr(owner, name)))

    def timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            start = time.perf_counter()
            result = method(*args)
            self.times[0] += time.perf_counter() - start
            return result

        return call

    def build_training_data_loader(self) -> harness.DataLoader:
        return harness.DataLoader(TensorDataset(*self.case.data()), self.case.batch_size)

    def build_validation_data_loader(self) -> harness.DataLoader:
        return harness.DataLoader([0])

    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> dict[str, Any]:
        if batch_idx == SETTLED:
            self.times[:] = 0, time.perf_counter()
        (loss := cross_entropy(self.model(batch[0]), batch[1])).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {"loss": loss}

    def evaluate_batch(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        return {"loss": 0, "checks": self.times[0], "all": time.perf_counter() - self.times[1]}


def main() -> None:
    print("| Model | Batch | Checks | Share |\n|---|---|---|---|")
    for name, batches in BATCHES.items():
        case = Case(name)
        config = {
            "hyperparameters": {"global_batch_size": 2 * case.batch_size},
            "resources": {"slots_per_trial": 2, "device": "cpu"},
            "distributed": {"backend": "torch"},
            "searcher": {"max_length": {"batches": SETTLED + batches}},
        }
        with tempfile.TemporaryDirectory() as folder:
            trial = partial(Metered, case)
            times = harness.run(config, trial=trial, output=f"{folder}/run", quiet=True).metrics
        whole, checks = times["all"] / batches, times["checks"] / batches
        print(f"| {name} | {whole * 1e3:.3g} ms | {checks * 1e6:.0f} µs | {checks / whole:.1%} |")


if __name__ == "__main__":
    main()
