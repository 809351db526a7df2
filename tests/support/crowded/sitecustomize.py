"""With this folder on PYTHONPATH, other programs take all RAM while $RAM_IS_FULL exists."""

import os
from pathlib import Path

import psutil

real = psutil.virtual_memory


def virtual_memory():
    return real()._replace(available=0) if Path(os.environ["RAM_IS_FULL"]).exists() else real()


psutil.virtual_memory = virtual_memory
