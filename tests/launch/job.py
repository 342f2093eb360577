"""A program for other launchers to start. `python job.py FOLDER ACT[:BACKEND]... [--hosts ...]`"""

import argparse
import json
import os
import signal
import sys
import sysconfig
import time
from pathlib import Path

import psutil

from harness.errors import HarnessError
from harness.launch.external import external_rank
from harness.launch.ranks import Placement, launch


def meet(c, link):
    print(f"output of rank {c.rank}")
    found = {
        "backend": c.name,
        "ranks": c.allgather_object(c.rank),
        "machines": c.cross_size,
        "local_rank": c.local_rank,
        "answer": link.ask(20),
        "env": os.environ["GIVEN"],
    }
    return c.allgather_object(found)


def wait(c, link):
    """Meets, says what it found and which processes the ranks are, and waits to be ended."""
    print(json.dumps([meet(c, link), c.allgather_object(os.getpid())]))
    time.sleep(600)


def addresses(c, link):
    c.barrier()
    return c.allgather_object([each.laddr.ip for each in psutil.Process().net_connections()])


def stop(c, link):
    if c.rank == 1:
        signal.raise_signal(signal.SIGUSR1)
    return c.allgather_object(c.heartbeat.stop_requested)


def crash(c, link):
    c.heartbeat.mark(7, "forward")
    if c.rank == 1:
        raise ValueError("bad label")
    c.barrier()


def hang(c, link):
    c.heartbeat.mark(7, "forward")
    if c.rank == 1:
        time.sleep(600)
    c.barrier()


def uninstall_horovod(folder):
    """Replaces site-packages, here and so in the ranks, by links to all of it but Horovod."""
    installed = sysconfig.get_path("platlib")
    folder.mkdir()
    for entry in Path(installed).iterdir():
        if not entry.name.startswith("horovod"):
            (folder / entry.name).symlink_to(entry)
    sys.path[sys.path.index(installed)] = str(folder)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("acts", nargs="+")
    parser.add_argument("--hosts", nargs="+", default=[])
    parser.add_argument("--no-horovod", action="store_true")
    args = parser.parse_args()
    if args.no_horovod:
        uninstall_horovod(args.folder / "packages")
    for act in args.acts:
        name, _, backend = act.partition(":")
        timeout = 2 if name == "hang" else 100
        results = launch(
            globals()[name],
            Placement(2, backend or "auto", "cpu", timeout=timeout, hosts=tuple(args.hosts)),
            log_dir=args.folder,
            on_event=lambda number: number + 1,
            env={"GIVEN": "it's $HOME"},
        )
        if not external_rank():
            (args.folder / f"{act}.json").write_text(json.dumps(results[0]))


if __name__ == "__main__":
    try:
        main()
    except HarnessError as error:
        raise SystemExit(str(error)) from None
