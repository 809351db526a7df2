"""The device that the GPU check runs on, as the system reports it, and models to fill it."""

import contextlib
import subprocess
from collections.abc import Iterator
from pathlib import Path

import psutil

from tests.support.servers import model_file
from tools import sized_gguf

MIB = 1 << 20
GIB = 1 << 30


class Cpu:
    name = "host"
    flags = "--no-repack"  # or weights would be resident twice, once as pages that can be dropped
    env = ()

    def sizes(self) -> list[tuple[str, int]]:
        """The shapes of model to try, each with its context."""
        return [("0.1b", 32768), ("1b", 8192)]

    def usual_shape(self) -> str:
        return "0.1b"

    def used(self) -> int:
        ram = psutil.virtual_memory()
        return ram.total - ram.available

    def total(self) -> int:
        return psutil.virtual_memory().total

    def held(self, process: psutil.Process, used_before: int) -> int:
        return process.memory_info().rss


class Gpu:
    """The first one, by nvidia-smi and so not by swapper's own code."""

    name = "cuda0"
    flags = "-ngl 999"
    env = ("CUDA_DEVICE_ORDER=PCI_BUS_ID", "CUDA_VISIBLE_DEVICES=0")

    def sizes(self) -> list[tuple[str, int]]:
        free = self.total() - self.used()
        needs = {"1b": 0, "8b": 8, "14b": 14, "30b-moe": 22, "32b": 26}  # GiB, at this context
        return [(shape, 16384) for shape, size in needs.items() if size * GIB < free]

    def usual_shape(self) -> str:
        return "8b" if "8b" in dict(self.sizes()) else "1b"

    def _ask(self, field: str) -> int:
        query = ["nvidia-smi", "-i", "0", f"--query-gpu=memory.{field}", "--format=csv,noheader"]
        return int(subprocess.check_output(query).split()[0]) * MIB

    def used(self) -> int:
        return self._ask("used")

    def total(self) -> int:
        return self._ask("total")

    def held(self, process: psutil.Process, used_before: int) -> int:
        return self.used() - used_before


@contextlib.contextmanager
def random_model(shape: str, seed: int) -> Iterator[Path]:
    """Its file is deleted afterwards, as all of them together would take 55 GB."""
    path = model_file(f"random-{shape}-{seed}")
    part = path.with_suffix(".part")
    try:
        if not path.exists():
            sized_gguf.write(part, sized_gguf.SHAPES[shape], seed)
            part.replace(path)
        yield path
    finally:
        part.unlink(missing_ok=True)
        path.unlink(missing_ok=True)
