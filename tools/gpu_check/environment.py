"""A virtual environment of the kit's packages, laid over the machine's, which stay untouched."""

import importlib.util
import json
import os
import platform
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

from tools.gpu_check import CHECKOUT, MACHINES_OWN, requirements_file

_PROBE = """
import json, torch
count = torch.cuda.device_count() if torch.cuda.is_available() else 0
gpus = [torch.cuda.get_device_name(index) for index in range(count)]
print(json.dumps({"torch": torch.__version__, "cuda": torch.version.cuda, "gpus": gpus}))
"""


class CannotCheck(Exception):
    """Something that every part needs is missing."""


@dataclass(frozen=True)
class Machine:
    """What a result was measured on."""

    python: str
    cores: int
    torch: str
    cuda: str | None
    gpus: list[str]


def examine_machine() -> Machine:
    """Asks in another process, so that this one holds no memory on a GPU."""
    missing = [
        name for name, module in MACHINES_OWN.items() if not importlib.util.find_spec(module)
    ]
    if missing:
        raise CannotCheck(
            f"{sys.executable} lacks what the kit leaves to the machine: {' '.join(missing)}. "
            "Install that, or name the Python that has torch: make gpu-check PYTHON=/path/to/python"
        )
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True)
    if probe.returncode:
        raise CannotCheck(f"torch fails on {sys.executable}:\n{probe.stderr}")
    found = json.loads(probe.stdout.splitlines()[-1])
    return Machine(platform.python_version(), len(os.sched_getaffinity(0)), **found)


class Environment:
    """The environment in `folder`, made from `kit` for the running Python."""

    def __init__(self, folder: Path, kit: Path) -> None:
        self._folder, self._kit = folder, kit
        self.python = folder / "bin/python"

    @property
    def variables(self) -> dict[str, str]:
        """For the programs that run in it. With these, pip knows of no index."""
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("PIP_")}
        # The machine's cmake may be a script of its Python.
        path = [self.python.parent, sysconfig.get_path("scripts"), os.environ.get("PATH", "")]
        return inherited | {
            "PATH": os.pathsep.join(map(str, path)),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # The machine's may not fit the kit's pytest.
            "PYTHONUNBUFFERED": "1",
        }

    def ensure(self, machine: Machine) -> bool:
        """Makes it unless it is there already. Returns whether it is new."""
        requirements = self._requirements()
        stamp = self._folder / "made-from.json"
        inputs = [sys.executable, machine.python, machine.torch, str(CHECKOUT)]
        made_from = json.dumps([*inputs, requirements.read_text()])
        if stamp.is_file() and stamp.read_text() == made_from:
            return False
        print(f"Installing the kit into {self._folder}", flush=True)
        shutil.rmtree(self._folder, ignore_errors=True)
        venv.create(self._folder, symlinks=True)
        self._install(requirements)
        self._add_the_machines_packages()
        stamp.write_text(made_from)
        return True

    def _requirements(self) -> Path:
        version = sysconfig.get_python_version()
        requirements = requirements_file(self._kit, version)
        if not requirements.is_file():
            problem = f"has no wheels for Python {version}" if self._kit.is_dir() else "is missing"
            raise CannotCheck(
                f"{self._kit} {problem}. Where an index can be reached, run "
                f"`make gpu-kit PYTHON=python{version}` in a new clone, and copy that folder here."
            )
        return requirements

    def _install(self, requirements: Path) -> None:
        # pip runs from its wheel, so the machine needs none.
        pip = min(self._kit.glob("pip-*.whl"), default=self._kit / "pip.whl")
        options = ["--no-deps", "--ignore-installed", "--no-compile", "--find-links", self._kit]
        done = subprocess.run(
            [self.python, pip / "pip", "install", "--quiet", *options, "-r", requirements],
            env=self.variables,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise CannotCheck(
                f"The kit does not install:\n{done.stderr}Copy it again, or make it again with "
                f'`make gpu-kit ARGS="--machine {platform.machine()}"`.'
            )

    def _add_the_machines_packages(self) -> None:
        """venv's own option for this sees only the base Python, never another environment."""
        users = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
        lines = [f"import site; site.addsitedir({x!r})" for x in [*users, *site.getsitepackages()]]
        (site_packages,) = self._folder.glob("lib/python*/site-packages")
        (site_packages / "machine.pth").write_text("\n".join([str(CHECKOUT), *lines, ""]))
