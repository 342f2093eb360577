"""Runs doctor, the GPU tests and the GPU benchmarks from the kit, and writes a page of results."""

import argparse
import shutil
import signal
import sys
import time
from pathlib import Path

from tools.gpu_check import KIT, WORK
from tools.gpu_check.environment import CannotCheck, Environment, examine_machine
from tools.gpu_check.page import PartResult, Results, count_tests, render
from tools.gpu_check.parts import SETUP, list_parts
from tools.gpu_check.steps import run_step

REHEARSAL_VARIABLE = "GPU_CHECK_REHEARSAL"


def parse_arguments() -> argparse.Namespace:
    names = list(list_parts(KIT, WORK, "cuda", has_cuda=True))
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(names)} (default: all)")
    parser.add_argument("--rehearse", action="store_true", help="run it all on the CPU instead")
    parser.add_argument(
        "--page", type=Path, default=WORK / "results.md", help="(default: %(default)s)"
    )
    parser.add_argument(
        "--minutes", type=float, default=7.5, help="stop each part then (default: %(default)s)"
    )
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in names]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(names)}")
    if not options.minutes > 0:
        parser.error("--minutes must be above 0")
    if options.page.is_dir() or not (options.page.parent.is_dir() or options.page.parent == WORK):
        parser.error(f"--page must name a file in a folder that exists, unlike {options.page}")
    options.parts = options.parts or names
    return options


def check(options: argparse.Namespace) -> bool:
    """Whether all the parts that were run passed."""
    machine = examine_machine()
    if not machine.gpus and not options.rehearse:
        raise CannotCheck(
            f"torch {machine.torch} sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, "
            "or try the check on the CPU: make gpu-check ARGS=--rehearse"
        )
    environment = Environment(WORK / "venv", KIT)
    is_new = environment.ensure(machine)
    variables = environment.variables | {REHEARSAL_VARIABLE: "1" if options.rehearse else ""}
    if options.rehearse:
        variables["CUDA_VISIBLE_DEVICES"] = ""

    results = Results(WORK / "results.json", machine, options.rehearse)
    scratch, device = WORK / "scratch", "cpu" if options.rehearse else "cuda"
    parts = list_parts(KIT, scratch, device, has_cuda=machine.cuda is not None)
    # A build that has failed is tried again only on request, since it takes minutes.
    is_set_up = not is_new and SETUP in results.parts and results.parts[SETUP].steps
    chosen = [name for name in parts if name in options.parts or (name == SETUP and not is_set_up)]

    def publish() -> None:
        results.save()
        options.page.write_text(render(results, list(parts)), encoding="utf-8")

    for name in chosen:
        logs, deadline = WORK / "logs" / name, time.monotonic() + 60 * options.minutes
        for folder in (logs, scratch):
            shutil.rmtree(folder, ignore_errors=True)
        started = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())
        part = results.parts[name] = PartResult(started, planned=len(parts[name]))
        publish()
        for number, step in enumerate(parts[name], 1):
            print(f"{name}: {' '.join(step.command)}", flush=True)
            left = deadline - time.monotonic()
            result = run_step(step, environment.python, variables, left, logs / str(number))
            part.steps.append(result)
            publish()
            counts = f": {count_tests([result])}" if result.tests else ""
            print(f"  {result.verdict} after {result.seconds:.0f} s{counts}", flush=True)
    print(f"The results are in {options.page}, and the whole output under {WORK / 'logs'}.")
    return all(results.parts[name].verdict == "passed" for name in chosen)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the step is ended too.
    try:
        sys.exit(not check(parse_arguments()))
    except CannotCheck as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
