import json
import math
import os
import random

from harness.config import load
from harness.runs import RunFolder


def make_config(name="digits", hyperparameters=None, **sections):
    settings = {
        "name": name,
        "entrypoint": "model:Trial",
        "hyperparameters": {"global_batch_size": 64, "lr": 0.1, **(hyperparameters or {})},
        "searcher": {"name": "single", "metric": "loss", "max_length": {"batches": 1000}},
    }
    return load(settings | sections).config


def make_run(path, *, loss=0.5, state="completed", batches=1000, project=None, **settings):
    """A run whose losses fall to `loss`, which is its last validation's."""
    folder = RunFolder(path)
    folder.create(make_config(**settings), project or path.parent, seed=0)
    log, noise = folder.metrics_log(keep_rows=0), random.Random(loss)
    for batch in range(20, batches + 1, 20):
        level = loss + 2 * (math.exp(-batch / 150) - math.exp(-batches / 150))
        training = {
            "loss": level * noise.uniform(0.75, 1),
            "samples_per_second": noise.uniform(9000, 11000),
            "main/lr": 0.1 * min(batch / 100, 1.001 - batch / 1000),
            "main/grad_norm": level * noise.uniform(1, 2),
        }
        log.append("training", batch, batch // 100, training)
        if batch % 100 == 0:
            log.append("validation", batch, batch // 100, {"loss": level, "accuracy": 0.7**level})
    log.close()
    metrics = {"loss": loss, "accuracy": 0.7**loss}
    folder.update(state=state, batches=batches, metrics=metrics, best_metric=loss)
    folder.update(backend="horovod", ranks=2)
    return folder


def make_search(path, trials, state="completed"):
    """`trials` holds the arguments of `make_run` for each."""
    for number, settings in enumerate(trials, 1):
        make_run(path / "trials" / f"{number:04d}", project=path.parent, **settings)
    record = {"format": 1, "name": "sweep", "searcher": "random", "metric": "loss"}
    (path / "search.json").write_text(
        json.dumps(record | {"smaller_is_better": True, "state": state})
    )
    return path


def fork(work):
    """Run `work` in a child process, which exits with 0 unless it raises. Returns its id."""
    if pid := os.fork():
        return pid
    code = 1
    try:
        work()
        code = 0
    finally:
        os._exit(code)


def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
