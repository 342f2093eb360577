"""The stored experiments. Each breaks off at `data.break_off_at`, just after a checkpoint."""

from pathlib import Path

PROJECT = Path(__file__).parent / "project"
ARCHIVE = Path(__file__).parent / "0.1.0.tar.xz"

SGD = {"recipe": "torch.SGD", "args": {"lr": 0.05, "momentum": 0.9}}
ADAM = {"recipe": "torch.AdamW", "args": {"lr": 0.01}}
FASTAI = {"recipe": "fastai.Adam", "args": {"lr": 0.01}}
EMA = {"ema": {"decay": 0.5}}


def run(trial, optimizer=SGD, *, stop=7, **optimizations):
    """Batch 7 is inside a window, an epoch and a report. Each model has several buckets."""
    buckets = {"tensor_fusion_threshold": 100 / 2**20}
    return {
        "entrypoint": f"stored_trials:{trial}",
        "data": {"break_off_at": stop},
        "hyperparameters": {"global_batch_size": 6},
        "optimizers": {"main": optimizer} if optimizer else {},
        "optimizations": {"aggregation_frequency": 3, **buckets, **optimizations},
        "resources": {"slots_per_trial": 2, "device": "cpu"},
        "distributed": {"backend": "torch"},
        "searcher": {"max_length": {"batches": 14}, "early_stopping": {"patience": 9}},
        "min_validation_period": {"batches": 3},
        "min_checkpoint_period": {"batches": stop},
        "checkpoint_policy": "none",
    }


# No validation improves by as much as this threshold, so the rate falls at every other one.
PLATEAU = {"name": "plateau", "patience": 1, "factor": 0.5, "threshold": 0.9}
TWO_RECIPES = {"groups": [{"match": "0", "recipe": "fastai.ranger", "args": {"lr": 0.01, "k": 3}}]}
HOLDER = {"recipe": "fastai.OptimWrapper", "args": {"opt": "torch.AdamW", "lr": 0.01}}

RUNS = {
    "deferring": run("Plain"),
    "first-window": run("Plain", stop=1),
    "edits-grad": run("EditsGrad"),
    "carries-grad": run("CarriesGrad", stop=1),
    "forced-to-defer": run("CarriesGrad", reduce="once_per_window"),
    "irregular": run("Irregular", None),
    "sam": run("Plain", SGD | {"wrappers": ["sam"]}, stop=6),  # closures last until a window ends
    "lookahead": run("Plain", SGD | {"wrappers": [{"lookahead": {"k": 3}}], "clip": {"norm": 0.1}}),
    "ema": run("Plain", FASTAI | {"wrappers": [EMA], "schedule": "one_cycle"}),
    "two-recipes": run("Plain", ADAM | TWO_RECIPES | {"schedule": PLATEAU}),
    "optim-wrapper": run("Plain", HOLDER),
    "sharded": run("Plain", ADAM | {"wrappers": [EMA]}, shard_optimizer=True),
    "scaler": run("Scaled"),
    "fp16": run("Overflows", precision="fp16"),
    "combine": run("TwoTasks", SGD | {"combine": "pcgrad"}),
    "stateful": run("Stateful"),
}

DETERMINED = {
    "entrypoint": "stored_model_def:Regression",
    "workspace": "research",
    "data": {"break_off_at": 7},
    "hyperparameters": {"global_batch_size": 6},
    "optimizations": {"aggregation_frequency": 3},
    "resources": {"slots_per_trial": 2, "device": "cpu"},
    "searcher": {"name": "single", "metric": "loss", "max_length": {"batches": 14}},
    "min_checkpoint_period": {"batches": 7},
}

SEARCH = {
    "entrypoint": "stored_trials:Preempted",
    "data": {"break_off_at": 1, "trial": 3},
    "hyperparameters": {
        "global_batch_size": 6,
        "lr": {"type": "log", "base": 10, "minval": -3, "maxval": -1},
        "momentum": {"type": "categorical", "vals": [0.5, 0.9]},
    },
    "optimizers": {
        "main": SGD
        | {"args": {"lr": "${hyperparameters.lr}", "momentum": "${hyperparameters.momentum}"}}
    },
    "resources": {"device": "cpu"},
    "searcher": {
        "name": "adaptive_asha",
        "max_length": {"batches": 16},
        "max_trials": 5,
        "bracket_rungs": [2],
        "max_concurrent_trials": 1,
    },
}

EXPERIMENTS = RUNS | {"determined": DETERMINED, "search": SEARCH}
