"""The whole contract of the collectives, over NCCL."""

from tests.collectives.test_contract import *  # noqa: F403
from tests.gpu import on_gpu

del group  # noqa: F821  This folder's fixture takes its place.
pytestmark = on_gpu
