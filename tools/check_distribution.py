"""`make wheel-check`: the project works when installed from a wheel, and from a git URL.

Each install goes into a new environment outside the checkout. Its dependencies are links into this
environment, which saves gigabytes of downloads. Only declared ones are linked, so an undeclared
import fails there as it would for a user.
"""

import importlib.metadata
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

from tools.dependencies import needed_versions

CHECKOUT = Path(__file__).resolve().parents[1]
PACKAGES = ("harness", "registry", "optimizer_registry")
PIP = ("-m", "pip", "--quiet", "--disable-pip-version-check")


def main():
    with tempfile.TemporaryDirectory(prefix="wheel-check-") as name:
        scratch = Path(name)
        repository = snapshot(scratch / "repository")
        sources = files_under(repository, PACKAGES)
        run(sys.executable, *PIP, "wheel", "--no-deps", "--wheel-dir", scratch, repository)
        (wheel,) = scratch.glob("*.whl")
        check_contents(wheel, sources)

        requirements = requirements_of(wheel)
        try_as_a_user(scratch / "from-wheel", requirements, ["--no-index", wheel])
        # Horovod's wheel is cached by now, so this one must manage without a compiler.
        url = f"git+{repository.as_uri()}"
        try_as_a_user(scratch / "from-git", requirements, ["--no-deps", url], CXX="false")
    print("The wheel and the git URL both install and train.")


def snapshot(folder):
    """A new repository of the working tree, without ignored files such as a stale build/."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=CHECKOUT, text=True).split("\0"):
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    author = ["-c", "user.name=wheel-check", "-c", "user.email=wheel-check@localhost"]
    run("git", "init", "--quiet", "--initial-branch=main", cwd=folder)
    run("git", "add", "--all", "--force", cwd=folder)
    run("git", *author, "commit", "--quiet", "--no-verify", "--message=Snapshot", cwd=folder)
    return folder


def files_under(root, folders):
    paths = (path for folder in folders for path in (root / folder).rglob("*"))
    return {path.relative_to(root).as_posix() for path in paths if path.is_file()}


def check_contents(wheel, sources):
    """The wheel holds every file of the packages, templates and data included, and no other."""
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    metadata = {name for name in names if ".dist-info/" in name}
    wanted = sources | {f"{package}/py.typed" for package in PACKAGES}
    if missing := wanted - names:
        sys.exit(f"The wheel lacks {sorted(missing)}")
    if stray := names - metadata - wanted:
        sys.exit(f"The wheel should not hold {sorted(stray)}")
    if not any(name.endswith("/LICENSE") for name in metadata):
        sys.exit("The wheel lacks the licence")
    print(f"{wheel.name} holds all {len(wanted)} files of the packages.")


def requirements_of(wheel):
    (distribution,) = importlib.metadata.distributions(path=[str(wheel)])
    return distribution.requires


def make_environment(folder, requirements):
    venv.create(folder, symlinks=True)
    (site_packages,) = folder.glob("lib/python*/site-packages")
    for distribution in map(importlib.metadata.distribution, needed_versions(requirements)):
        for entry in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site_packages / entry).is_symlink():  # a namespace package has many owners
                (site_packages / entry).symlink_to(distribution.locate_file(entry))
    return folder / "bin"


def try_as_a_user(folder, requirements, install_arguments, **variables):
    programs = make_environment(folder / "venv", requirements)
    harness, project = programs / "harness", folder / "project"
    run(programs / "python", *PIP, "install", *install_arguments, cwd=folder)
    run(programs / "python", "-c", f"import {', '.join(PACKAGES)}", cwd=folder)
    run(harness, "init", project, cwd=folder)
    run(harness, "install-horovod", cwd=project, **variables)
    settings = [
        "resources.slots_per_trial=2",
        "resources.device=cpu",
        "distributed.backend=horovod",
    ]
    overrides = [word for setting in settings for word in ("--set", setting)]
    run(harness, "run", "experiment.yaml", *overrides, "--output", "run", cwd=project)
    if not list(project.glob("run/**/*.safetensors")):
        sys.exit(f"The run in {project} left no checkpoint")


def run(*command, cwd=None, **variables):
    line = shlex.join(map(str, command))
    print(f"$ {line}", flush=True)
    inherited = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    if status := subprocess.call(command, cwd=cwd, env=inherited | variables):
        sys.exit(f"`{line}` ended with status {status}")


if __name__ == "__main__":
    main()
