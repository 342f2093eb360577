"""What is checked, most important first."""

import shutil
from pathlib import Path

from tools.gpu_check.steps import Step

SETUP = "setup"


def list_parts(kit: Path, scratch: Path, device: str, has_cuda: bool) -> dict[str, list[Step]]:
    """Each part's steps. `has_cuda` tells whether torch is a CUDA build."""
    # NCCL comes by itself where there is a GPU. A rehearsal asks for it, to try the same build.
    nccl = ["--nccl"] if device == "cpu" and has_cuda and shutil.which("nvcc") else []
    release = str(next(kit.glob("horovod-*.tar.gz"), "horovod.tar.gz"))
    demo = ["experiment.yaml", f"--set=resources.device={device}", f"--output={scratch / 'demo'}"]
    return {
        SETUP: [Step(["harness", "install-horovod", "--source", release, *nccl])],
        "doctor": [
            Step(["harness", "doctor"]),
            _tests("launch", "collectives"),
            Step(["harness", "run", *demo]),
        ],
        "exactness": [_tests("patterns")],
        "training": [_tests("precision", "resume", "sharding", "recipes")],
        "compile": [_tests("compile")],
        "verify": [_tests("verify")],
        "one-rank": [_benchmark("speed", "alone", f"--device={device}")],
        "memory": [_benchmark("speed", "memory", f"--device={device}")],
        "two-ranks": [_benchmark("speed", "quick", "--turns=5", f"--device={device}")],
        "checkpoints": [_benchmark("memory")],
    }


def _tests(*names: str) -> Step:
    return Step(["pytest", *(f"tests/gpu/test_{name}.py" for name in names)])


def _benchmark(name: str, *arguments: str) -> Step:
    return Step([f"benchmarks.{name}", *arguments], prints_markdown=True)
