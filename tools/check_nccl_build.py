"""`make nccl-check`: Horovod's NCCL build compiles, links, loads, and sums on the CPU.

It is the build that `harness install-horovod` makes, with kernels for one generation of GPU rather
than all. Neither this environment's Horovod nor the cache of wheels is changed.
"""

import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

from harness.collectives.horovod_status import torch_version
from harness.errors import HarnessError
from harness.install import source
from harness.install.cuda import NcclUnavailable, find_cuda
from harness.install.wheel import Target, build_wheel, cache_folder
from harness.system import temporary_environment

WORK = Path(__file__).resolve().parents[1] / "build/nccl-check"

_TRY_IT = """
import sys
import horovod.torch as hvd
from harness.collectives.horovod_status import horovod_status
from harness.install.doctor import try_allreduce

assert hvd.__file__.startswith(sys.argv[1]), f"another Horovod comes first: {hvd.__file__}"
assert hvd.nccl_built() and horovod_status().nccl, "the build left NCCL out"
(diagnosis,) = try_allreduce("horovod", on_gpus=False)
assert diagnosis.verdict == "ok", diagnosis.detail
"""


def main() -> None:
    try:
        cuda = find_cuda()
    except NcclUnavailable as error:
        print(f"Skipped. {error}")
        return
    target = Target(str(torch_version()), replace(cuda, architectures=cuda.architectures[-1:]))
    print(f"Building Horovod with NCCL for torch {target.torch}, in a few minutes.", flush=True)
    shutil.rmtree(WORK, ignore_errors=True)
    for folder in (WORK, cache_folder()):
        folder.mkdir(parents=True, exist_ok=True)
    archive = source.fetch(cache_folder(), WORK / "fetch.log")
    with temporary_environment({"XDG_CACHE_HOME": str(WORK)}):
        wheel = build_wheel(target, archive, None, lambda step, percent: None)
    with zipfile.ZipFile(wheel) as files:
        files.extractall(site := WORK / "site")
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-c", _TRY_IT, str(site)]
    if subprocess.call(command, env=os.environ | {"PYTHONPATH": path}):
        sys.exit("Horovod's NCCL build compiles, but does not work.")
    print("Horovod's NCCL build compiles, loads, and sums on the CPU.")


if __name__ == "__main__":
    try:
        main()
    except HarnessError as error:
        sys.exit(str(error))
