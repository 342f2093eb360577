"""What is compared with Determined: changes to project/const.yaml, and how records are compared.

benchmarks/determined_parity.py runs these under both, and stores Determined's results here.
"""

import json
from pathlib import Path

HERE = Path(__file__).parent
PROJECT = HERE / "project"
RESULTS = HERE / "determined_results.json"
CHECKPOINT = HERE / "determined_checkpoint"
"""Determined's, of the case `clipped` after 9 batches: inside the second epoch."""


def _case(trial, frequency=1, **hyperparameters):
    return {"trial": f"model_def:{trial}", "frequency": frequency, "hparams": hyperparameters}


CASES = {
    "classifier": _case("Classifier"),
    "gan": _case("Gan"),
    "gan, accumulated": _case("Gan", 2),
    "schedulers": _case("Schedulers"),
    "schedulers, accumulated": _case("Schedulers", 3),
    "clipped": _case("Clipped", 3, average=True),
    "clipped, summed": _case("Clipped", 2, average=False),
    "reducers": _case("Reducers"),
    "own sharding": _case("OwnSharding"),
    "fastai": _case("Fastai", 2),
}

CORE_PROJECT = HERE / "core_project"
CORE_RESULTS = HERE / "determined_core_results.json"
SCRIPTS = {
    "own loop": ("const.yaml", "regression.py", {}),
    "own loop, signalled": ("const.yaml", "regression.py", {"signal_at": 5}),
    "checkpoint calls": ("const.yaml", "surface.py", {}),
    "Trainer": ("hugging_face.yaml", "hugging_face.py", {}),
    "Trainer, signalled": ("hugging_face.yaml", "hugging_face.py", {"signal_at": 5}),
    "Trainer, by epochs": (
        "hugging_face.yaml",
        "hugging_face.py",
        {"arguments": {"max_steps": -1, "num_train_epochs": 2, "eval_strategy": "epoch"}},
    ),
}
"""Of the Core API: the experiment file, the script, and the file's `data`."""


def script_overrides(script, data):
    launcher = "python3 -m determined.launch.torch_distributed"
    settings = [f"data.{name}={json.dumps(value)}" for name, value in data.items()]
    return [f"entrypoint={launcher} python3 {script}", *settings]


def overrides(case):
    return [
        f"entrypoint={case['trial']}",
        f"optimizations.aggregation_frequency={case['frequency']}",
        *(f"hyperparameters.{name}={json.dumps(value)}" for name, value in case["hparams"].items()),
    ]


def largest_gap(ours, theirs):
    """Between the numbers of two records. Infinite if anything else differs."""
    if isinstance(theirs, dict) and ours.keys() == theirs.keys():
        return max((largest_gap(ours[key], theirs[key]) for key in theirs), default=0.0)
    if isinstance(theirs, list) and len(ours) == len(theirs):
        return max(map(largest_gap, ours, theirs), default=0.0)
    if isinstance(theirs, float) and abs(ours - theirs) >= 0:  # which a NaN is not
        return abs(ours - theirs)
    return 0.0 if ours == theirs else float("inf")


def record_of_script(folder, record):
    """What a Core API script has left in a run's folder, as the comparison has Determined's."""
    from harness.runs import RunFolder, read_metrics
    from harness.runs.script_checkpoints import ScriptCheckpoints

    rows = read_metrics(folder / "metrics.jsonl")
    return {
        "own": record,
        "metrics": [[row["kind"], row["batches"], row["metrics"]] for row in rows],
        "checkpoints": [
            [json.loads(Path(each.location, "metadata.json").read_text()), each.names]
            for each in ScriptCheckpoints.of(RunFolder(folder)).all()
        ],
    }
