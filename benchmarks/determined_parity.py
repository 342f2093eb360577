"""Trains the same projects under Determined and under the harness, and compares the results.

    python benchmarks/determined_parity.py /path/to/determined-env/bin/python [--update]

That environment needs `determined==0.38.1`, torch and fastai. Determined trains locally in one
process, with no master. `--update` stores its results and a checkpoint for tests/determined.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import redirect_stderr
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.determined.cases import CASES, CHECKPOINT, PROJECT, RESULTS, largest_gap, overrides

TOLERANCE = 1e-9
SETUPS = {"1 rank": (1, "torch"), "2, torch": (2, "torch"), "2, Horovod": (2, "horovod")}
_IN_ITS_ENVIRONMENT = (
    "import runpy, sys; runpy.run_path(sys.argv[1])['under_determined'](sys.argv[2])"
)


def under_determined(folder: str) -> None:
    """Runs in Determined's environment, and does for const.yaml what its master would."""
    import determined
    import model_def
    import torch
    from determined import pytorch

    with (PROJECT / "const.yaml").open() as file:
        config = determined.common.util.yaml_safe_load(file)
    records, scratch = {}, Path(folder)
    for name, case in CASES.items():
        os.environ["XDG_DATA_HOME"] = str(scratch / name)  # where its checkpoints go
        record = scratch / "record.json"
        with pytorch.init(
            hparams=config["hyperparameters"] | case["hparams"],
            exp_conf=config | {"data": {"record": str(record)}},
            aggregation_frequency=case["frequency"],
            enable_tensorboard_logging=False,
        ) as context:
            trial = getattr(model_def, case["trial"].partition(":")[2])(context)
            pytorch.Trainer(trial, context).fit(
                max_length=pytorch.Batch(config["searcher"]["max_length"]["batches"]),
                validation_period=pytorch.Epoch(config["min_validation_period"]["epochs"]),
                checkpoint_period=pytorch.Batch(config["min_checkpoint_period"]["batches"]),
                reporting_period=pytorch.Batch(config["scheduling_unit"]),
                checkpoint_policy=config["checkpoint_policy"],
            )
        records[name] = json.loads(record.read_text())
    versions = {"determined": determined.__version__, "torch": torch.__version__}
    (scratch / "results.json").write_text(json.dumps({"versions": versions, "records": records}))


def under_harness(scratch: Path, case: dict, ranks: int, backend: str) -> dict:
    import harness

    folder = Path(tempfile.mkdtemp(dir=scratch))
    settings = [f"resources={{slots_per_trial: {ranks}, device: cpu}}"]
    settings += [f"distributed.backend={backend}", f"data.record={folder / 'record.json'}"]
    with open(os.devnull, "w") as nowhere, redirect_stderr(nowhere):
        harness.run(
            PROJECT / "const.yaml",
            overrides=overrides(case) + settings,
            output=folder / "run",
            quiet=True,
        )
    return json.loads((folder / "record.json").read_text())


def store(scratch: Path, results: dict) -> None:
    lines = [f"{json.dumps(name)}: {json.dumps(each)}" for name, each in results["records"].items()]
    records = ",\n".join(lines)
    RESULTS.write_text(
        f'{{"versions": {json.dumps(results["versions"])}, "records": {{\n{records}\n}}}}\n'
    )
    for metadata in (scratch / "clipped").glob("determined/*/metadata.json"):
        if json.loads(metadata.read_text())["steps_completed"] == 9:
            shutil.rmtree(CHECKPOINT, ignore_errors=True)
            shutil.copytree(metadata.parent, CHECKPOINT, ignore=shutil.ignore_patterns("code"))
    # It names the scratch folder.
    description = json.loads((CHECKPOINT / "load_data.json").read_text())
    description["experiment_config"]["data"] = {}
    (CHECKPOINT / "load_data.json").write_text(json.dumps(description))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("python", help="the interpreter of an environment that has Determined")
    parser.add_argument("--update", action="store_true", help="store Determined's results")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        subprocess.run(
            [options.python, "-c", _IN_ITS_ENVIRONMENT, os.path.abspath(__file__), scratch],
            cwd=PROJECT,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
            check=True,
        )
        results = json.loads((scratch / "results.json").read_text())
        if options.update:
            store(scratch, results)
        print("Largest difference in weights and metrics from", results["versions"])
        print(f"{'':24}" + "".join(f"{name:>12}" for name in SETUPS))
        gaps = []
        for name, case in CASES.items():
            records = [under_harness(scratch, case, *setup) for setup in SETUPS.values()]
            row = [largest_gap(record, results["records"][name]) for record in records]
            print(f"{name:24}" + "".join(f"{gap:12.1e}" for gap in row), flush=True)
            gaps += row
    return int(max(gaps) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
