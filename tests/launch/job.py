"""A program for other launchers to start. `python job.py FOLDER ACT[:BACKEND]... [--hosts ...]`"""

import argparse
import json
import os
import signal
import time
from pathlib import Path

import psutil

from harness.errors import HarnessError
from harness.launch.external import external_rank
from harness.launch.ranks import Placement, launch


def meet(c, link):
    print(f"output of rank {c.rank}")
    return {
        "backend": c.name,
        "ranks": c.allgather_object(c.rank),
        "machines": c.cross_size,
        "local_rank": c.local_rank,
        "answer": link.ask(20),
        "env": os.environ["GIVEN"],
    }


def addresses(c, link):
    c.barrier()
    return sorted({each.laddr.ip for each in psutil.Process().net_connections()})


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


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("acts", nargs="+")
    parser.add_argument("--hosts", nargs="+", default=[])
    args = parser.parse_args()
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
            (args.folder / f"{act}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    try:
        main()
    except HarnessError as error:
        raise SystemExit(str(error)) from None
