"""`make gpu-kit` and `make gpu-check`.

Only `kit.py` runs in the project's own environment. The rest runs on a bare machine's Python,
before anything is installed, and so keeps to the standard library.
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
