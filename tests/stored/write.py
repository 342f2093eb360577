"""Store the experiments' folders as a release leaves them when they break off.

    PYTHONPATH=CHECKOUT python tests/stored/write.py CHECKOUT ARCHIVE

CHECKOUT has the release's source: commit ceccdd8 wrote 0.1.0.tar.xz. The folders go into one
archive because they are hundreds of files, and mostly the same states of random generators.
"""

import argparse
import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import yaml
from experiments import EXPERIMENTS, PROJECT
from typer.testing import CliRunner

import harness.cli

# Checkpoints record their project's path under a checksum, so it has to be neutral from the start.
HOME = Path("/tmp/trial-harness-stored")
# These name the machine, and no command reads them back.
LEFT_OUT = ("logs", "tensorboard", "report.html", ".lock", ".record.lock")


def break_off(name, experiment):
    file = HOME / f"{name}.yaml"
    file.write_text(yaml.safe_dump(experiment, sort_keys=False))
    ended = CliRunner().invoke(harness.cli.app, ["run", str(file), "-o", f"{HOME}/runs/{name}"])
    if "broken off" not in str(ended.exception) and "To resume" not in ended.output:
        raise SystemExit(f"{name} did not break off: {ended.exception}\n{ended.output}")


def forget_the_machine(file):
    provenance = json.loads(file.read_text())
    provenance["command"] = ["harness", "run"]
    provenance["hardware"] |= {"host": "host", "system": "Linux", "cpu": "cpu", "memory_bytes": 1}
    provenance["packages"] = {name: provenance["packages"][name] for name in ("fastai", "torch")}
    file.write_text(json.dumps(provenance, indent=2) + "\n")


def pack(folder, archive, private_paths):
    with tarfile.open(archive, "x:xz") as tar:
        for file in sorted(filter(Path.is_file, folder.rglob("*"))):
            name = file.relative_to(folder)
            if set(name.parts).isdisjoint(LEFT_OUT):
                if found := [path for path in private_paths if bytes(path) in file.read_bytes()]:
                    raise SystemExit(f"{name} holds the path {found[0]}.")
                entry = tarfile.TarInfo(str(name))
                entry.size = file.stat().st_size
                with file.open("rb") as content:
                    tar.addfile(entry, content)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("archive", type=Path)
    arguments = parser.parse_args()
    checkout = arguments.checkout.resolve()
    if not Path(harness.__file__).is_relative_to(checkout):
        parser.error(f"harness comes from {harness.__file__}. Set PYTHONPATH={checkout}.")
    if arguments.archive.exists():
        parser.error(f"{arguments.archive} exists. What a release stored is never written again.")
    os.environ["COMMAND_PID"] = str(os.getpid())
    shutil.copytree(PROJECT, HOME)
    try:
        for name, experiment in EXPERIMENTS.items():
            break_off(name, experiment)
        for file in HOME.rglob("provenance.json"):
            forget_the_machine(file)
        pack(HOME / "runs", arguments.archive, [checkout, PROJECT.resolve(), Path(sys.prefix)])
    finally:
        shutil.rmtree(HOME)


if __name__ == "__main__":
    main()
