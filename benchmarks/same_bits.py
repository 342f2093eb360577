"""Whether the working tree trains the small examples to the very bits that a revision does.

python -m benchmarks.same_bits REV [--only WORD] [--set KEY=VALUE]

Both train REV's examples, shortened, on two ranks. Bits depend on the processor and on torch, so
the two are compared in one run and no digest is stored. Exits with 1 if any weights differ.
"""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.numpy import load_file

ROOT = Path(__file__).resolve().parent.parent
# On the digits this passes an epoch's short last batch, and ends in a short window.
SHORT = ["searcher.max_length={batches: 51}", "resources.slots_per_trial=2"]
TORCH = "distributed.backend=torch"
BY_THREE = "optimizations.aggregation_frequency=3"
CASES = [
    ["experiment.yaml"],
    ["experiment.yaml", TORCH, "optimizations.tensor_fusion_threshold=0.001"],
    ["experiment.yaml", TORCH, "optimizations.shard_optimizer=true"],
    ["experiment.yaml", "optimizations.precision=fp16"],
    ["examples/fastai1_wrapper/by_hand.yaml"],
    ["examples/fastai1_wrapper/experiment.yaml"],
    ["examples/fastai_optimizer/by_hand.yaml"],
    ["examples/fastai_optimizer/experiment.yaml"],
    ["examples/frozen_layers/experiment.yaml"],
    ["examples/frozen_layers/experiment.yaml", TORCH, "optimizers.main.wrappers=[sam]"],
    ["examples/gan/experiment.yaml"],
    ["examples/multitask/experiment.yaml"],
    ["examples/multitask/experiment.yaml", TORCH, BY_THREE],
    ["examples/pcgrad_by_hand/experiment.yaml"],
    ["examples/two_optimizers/experiment.yaml"],
    [
        "examples/keypoints/experiment.yaml",
        "searcher.max_length={batches: 3}",
        "data.validation_images=2",
    ],
]

# One process runs all of a side's commands, since importing torch takes longer than training.
COMMANDS = """
import json, os, sys
import harness.cli

assert harness.__file__.startswith(os.environ["PYTHONPATH"] + os.sep), harness.__file__
for words in json.loads(sys.argv[1]):
    sys.argv = ["harness", *words]
    try:
        harness.cli.main()
    except SystemExit as ended:
        if ended.code:
            sys.exit(f"Failed: harness {' '.join(words)}")
"""


def export(revision: str, folder: Path) -> None:
    archive = subprocess.run(["git", "archive", revision], cwd=ROOT, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(2)  # git has said why.
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


def train(source: Path, project: Path, cases: list[list[str]], output: Path) -> list[str]:
    """The digest of each case's final weights, when the harness in `source` trains it."""
    commands = []
    for number, (file, *overrides) in enumerate(cases):
        run = f"{output}/{number}"
        commands += [
            ["run", file, "--output", run, *(f"--set={each}" for each in SHORT + overrides)],
            ["export", run, f"{run}/trained.safetensors", "--raw"],
            ["export", run, f"{run}/evaluated.safetensors"],
        ]
    ended = subprocess.run(
        [sys.executable, "-c", COMMANDS, json.dumps(commands)],
        cwd=project,
        env=os.environ | {"PYTHONPATH": str(source)},
        capture_output=True,
        text=True,
    )
    if ended.returncode:
        print(ended.stderr, file=sys.stderr)
        sys.exit(2)
    return [digest(output / str(number)) for number in range(len(cases))]


def digest(run: Path) -> str:
    sha = hashlib.sha256()
    for file in ("trained.safetensors", "evaluated.safetensors"):
        for name, array in sorted(load_file(run / file).items()):
            sha.update(name.encode() + array.tobytes())
    return sha.hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("revision", metavar="REV")
    parser.add_argument("--only", metavar="WORD", default="", help="the cases that have this word")
    parser.add_argument(
        "--set", metavar="KEY=VALUE", action="append", default=[], help="change a key in every case"
    )
    arguments = parser.parse_args()
    cases = [case + arguments.set for case in CASES if arguments.only in " ".join(case)]
    if not cases:
        parser.error(f"no case has {arguments.only!r}")

    with tempfile.TemporaryDirectory(prefix="harness-same-bits-") as scratch:
        source, project = Path(scratch, "source"), Path(scratch, "project")
        export(arguments.revision, source)
        # A project's folder is first on the path, so it must hold no harness.
        shutil.copytree(source / "examples", project / "examples")
        shutil.copy(source / "experiment.yaml", project)
        print(f"Training with {arguments.revision}, and then with the working tree", flush=True)
        before = train(source, project, cases, Path(scratch, "before"))
        after = train(ROOT, project, cases, Path(scratch, "after"))

    for case, old, new in zip(cases, before, after, strict=True):
        print(f"{'same' if old == new else 'DIFFERS':8} {old[:12]} {new[:12]}  {' '.join(case)}")
    sys.exit(before != after)


if __name__ == "__main__":
    main()
