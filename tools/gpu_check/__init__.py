"""`make gpu-kit` and `make gpu-check`.

Only `kit.py` runs in the project's own environment. The rest runs on a bare machine's Python,
before anything is installed, and so keeps to the standard library.

    make gpu-kit      # where there is an index: wheels and Horovod's source, into .gpu-kit
    make gpu-check    # on the GPU's machine, in a copy of the checkout that includes .gpu-kit
    make gpu-check ARGS="doctor exactness --page gpu.md"    # some parts; they add up to one page
    make gpu-check ARGS=--rehearse                          # the same, on the CPU

That machine's `python3`, or `PYTHON`, must have torch, torchvision, NumPy, SciPy, pandas,
Matplotlib, Pillow, scikit-learn and TensorBoard; the speed benchmarks also need Accelerate and
Lightning. A kit serves the Python that made it and each later one up to 3.15. A part is stopped
after 7.5 minutes, or `--minutes`, and keeps what it has found. With one GPU, two ranks share it.
The results go to `build/gpu-check/results.md`.
"""

from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
KIT = CHECKOUT / ".gpu-kit"
WORK = CHECKOUT / "build/gpu-check"

MACHINES_OWN = {
    "torch": "torch",
    "torchvision": "torchvision",
    "numpy": "numpy",
    "scipy": "scipy",
    "pandas": "pandas",
    "matplotlib": "matplotlib",
    "pillow": "PIL",
    "scikit-learn": "sklearn",
    "tensorboard": "tensorboard",
}
"""The distributions that are too large for the kit, and the module of each."""


def requirements_file(kit: Path, python: str) -> Path:
    """What a kit installs for a version of Python, such as 3.12."""
    return kit / f"python{python}.txt"
