"""Runs the same Core API scripts under Determined and under the harness, and compares the results.

    python benchmarks/determined_core_parity.py /path/to/determined-env/bin/python [--update]

That environment needs `determined==0.38.1`, and this one's torch, transformers and accelerate.
Determined runs under torchrun with its own storage, collectives and `DetCallback`. It has no
master, so what it would send to one is recorded here. `--update` stores that for tests/determined.
"""

import argparse
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.determined import cases

TOLERANCE = 1e-9


def under_determined(name: str, scratch: Path) -> None:
    """Runs in each of torchrun's ranks, in Determined's environment."""
    import determined as det
    from determined import core

    file, script, data = cases.SCRIPTS[name]
    with open(file) as stream:
        config = det.common.util.yaml_safe_load(stream)
    trial = SimpleNamespace(hparams=config["hyperparameters"], trial_id=1, _config=config)
    info = SimpleNamespace(trial=trial, latest_checkpoint=None, task_type="TRIAL")
    info.user_data = data | {"record": str(scratch / "own.json")}
    metrics, checkpoints, signals = [], [], []
    signal.signal(signal.SIGTERM, lambda *_: signals.append(True))

    def report_metrics(group, steps_completed, values, batch_metrics=None):
        metrics.append([group, steps_completed, json.loads(det.util.json_encode(values))])

    def report_checkpoint(storage_id, resources, metadata):
        folder = scratch / "storage" / storage_id
        files = (each for each in folder.rglob("*") if each.is_file())
        checkpoints.append([metadata, sorted(str(each.relative_to(folder)) for each in files)])

    def init(distributed):
        context = core._dummy_init(distributed=distributed, checkpoint_storage=f"{scratch}/storage")
        context.train._report_trial_metrics = report_metrics
        context.checkpoint._report_checkpoint = report_checkpoint
        context.preempt.should_preempt = lambda: any(distributed.allgather(bool(signals)))
        context.searcher._length = config["searcher"].get("max_length")
        return context

    det.get_cluster_info, core.init = lambda: info, init
    runpy.run_path(script, run_name="__main__")
    if os.environ["RANK"] == "0":
        record = {"own": _read(scratch / "own.json"), "metrics": metrics}
        (scratch / "record.json").write_text(json.dumps(record | {"checkpoints": checkpoints}))


def by_determined(python: str, name: str, ranks: int, scratch: Path) -> dict:
    launcher = [python, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={ranks}", __file__, "--rank", name, str(scratch)]
    variables = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    _quietly(command, os.environ | variables)
    return _read(scratch / "record.json")


def by_harness(name: str, ranks: int, scratch: Path) -> dict:
    file, script, data = cases.SCRIPTS[name]
    settings = cases.script_overrides(script, data | {"record": str(scratch / "own.json")})
    settings += [f"resources={{slots_per_trial: {ranks}, device: cpu}}"]
    command = [sys.executable, "-m", "harness", "run", file, f"--output={scratch}/run"]
    flags = [f"--set={each}" for each in settings]
    _quietly([*command, *flags], os.environ, code=130 if "signal_at" in data else 0)
    return cases.record_of_script(scratch / "run", _read(scratch / "own.json"))


def _quietly(command: list[str], env: dict[str, str], code: int = 0) -> None:
    ended = subprocess.run(command, cwd=cases.CORE_PROJECT, env=env, capture_output=True, text=True)
    if ended.returncode != code:
        sys.exit(f"{ended.stdout}{ended.stderr}\n{command} exited with {ended.returncode}.")


def _read(file: Path) -> dict | None:
    return json.loads(file.read_text()) if file.exists() else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("python", help="the interpreter of an environment that has Determined")
    parser.add_argument("--update", action="store_true", help="store Determined's results")
    options = parser.parse_args()
    print("Largest difference in weights, metrics and checkpoints' names and metadata")
    print(f"{'':24}{'1 rank':>12}{'2 ranks':>12}")
    records, gaps = {}, []
    for name in cases.SCRIPTS:
        for ranks in (1, 2):
            with tempfile.TemporaryDirectory() as theirs, tempfile.TemporaryDirectory() as ours:
                records[name] = by_determined(options.python, name, ranks, Path(theirs))
                gaps.append(cases.largest_gap(by_harness(name, ranks, Path(ours)), records[name]))
        print(f"{name:24}{gaps[-2]:12.1e}{gaps[-1]:12.1e}", flush=True)
    if options.update:  # with those of two ranks
        lines = [f"{json.dumps(name)}: {json.dumps(each)}" for name, each in records.items()]
        cases.CORE_RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return int(max(gaps) > TOLERANCE)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        under_determined(sys.argv[2], Path(sys.argv[3]))
    else:
        sys.exit(main())
