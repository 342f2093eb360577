"""Downloads what `make gpu-check` needs on a machine that has torch but reaches no index.

The versions are those of this environment, and so the ones that the tests have passed with.
"""

import argparse
import importlib.metadata
import platform
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from harness.errors import HarnessError
from harness.install import source
from harness.install.pip import run_pip
from harness.install.wheel import cache_folder
from tools.dependencies import needed_versions
from tools.gpu_check import KIT, MACHINES_OWN, WORK, requirements_file

LIMIT = 50_000_000
NEWEST_MINOR = 15
FOR_TESTS = ("hypothesis", "pytest", "pytest-timeout", "schedulefree")
# fastai depends on these for its text models and its web server, which nothing here imports.
UNUSED = ("spacy", "httptools", "uvloop", "watchfiles", "websockets")
GLIBC_MINORS = range(17, 29)  # torch's own wheels need 2.28.


def main() -> None:
    this_and_later = [f"3.{minor}" for minor in range(sys.version_info.minor, NEWEST_MINOR + 1)]
    parser = argparse.ArgumentParser(prog="make gpu-kit", description=__doc__)
    parser.add_argument(
        "--python",
        nargs="+",
        choices=this_and_later,
        default=this_and_later,
        help="the versions to serve; for an older one, make .venv with it (default: all)",
    )
    parser.add_argument("--machine", choices=("x86_64", "aarch64"), default=platform.machine())
    options = parser.parse_args()

    WORK.mkdir(parents=True, exist_ok=True)
    log = WORK / "kit.log"
    log.write_text("")
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        kit = Path(scratch, "kit")
        try:
            download(kit, options.python, options.machine, log)
        except HarnessError as error:
            sys.exit(str(error))
        size = sum(file.stat().st_size for file in kit.iterdir())
        if size >= LIMIT:
            sys.exit(
                f"The kit would take {size / 1e6:.0f} MB, and may take {LIMIT / 1e6:.0f}. Name "
                f'fewer Pythons: make gpu-kit ARGS="--python {options.python[-1]}"'
            )
        shutil.rmtree(KIT, ignore_errors=True)
        shutil.move(kit, KIT)
    print(
        f"{KIT} takes {size / 1e6:.0f} MB, and serves Python {', '.join(options.python)} on "
        f"{options.machine}.\nCopy it with the checkout, and run `make gpu-check` there."
    )


def download(kit: Path, pythons: Sequence[str], machine: str, log: Path) -> None:
    kit.mkdir()
    cache_folder().mkdir(parents=True, exist_ok=True)
    shutil.copy(source.fetch(cache_folder(), log), kit)

    def fetch(pins: Sequence[str], python: str, *tags: str) -> None:
        # pip would take 3.11 for 3.11.0, which some packages refuse.
        options = ["--no-deps", "--only-binary=:all:", f"--python-version={python}.99", *tags]
        failure = f"Could not download the wheels for Python {python} on {machine}."
        run_pip(["download", *options, "--dest", kit, *pins], log=log, failure=failure)

    wanted = {python: pins_for(python, machine) for python in pythons}
    # Many compiled packages also come as plain Python, and one such wheel serves every version.
    print("Downloading the wheels that serve every Python", flush=True)
    plain = set()
    for pin in filter(is_compiled_here, wanted[pythons[0]]):
        try:
            fetch([pin], pythons[0], "--platform=any")
        except HarnessError:
            continue
        plain.add(pin)

    platforms = [f"--platform=manylinux_2_{minor}_{machine}" for minor in GLIBC_MINORS]
    platforms.append(f"--platform=manylinux2014_{machine}")
    for python, pins in wanted.items():
        print(f"Downloading for Python {python}", flush=True)
        fetch([pin for pin in pins if pin not in plain], python, *platforms)
        requirements_file(kit, python).write_text("".join(f"{pin}\n" for pin in pins))


def pins_for(python: str, machine: str) -> list[str]:
    versions = needed_versions(
        [*(importlib.metadata.requires("trial-harness") or ()), *FOR_TESTS],
        without=[*MACHINES_OWN, *UNUSED],
        markers={
            "python_version": python,
            "python_full_version": f"{python}.99",
            "platform_machine": machine,
        },
    )
    versions["pip"] = None  # The one that came with this Python may not run on a later one.
    return sorted(f"{name}=={version}" if version else name for name, version in versions.items())


def is_compiled_here(pin: str) -> bool:
    name, pinned, _ = pin.partition("==")
    wheel = pinned and importlib.metadata.distribution(name).read_text("WHEEL")
    return bool(wheel and re.search(r"^Tag: cp", wheel, re.MULTILINE))


if __name__ == "__main__":
    main()
