"""Checks the memory code against the real driver, with random models of real sizes.

With no NVIDIA GPU it does the same in RAM, with smaller models. Leave the machine idle meanwhile.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import contenders, full_size, report
from benchmarks.__main__ import describe_setting
from benchmarks.report import Result, Target
from benchmarks.timing import sampling
from swapper.system import nvidia
from tests.support.servers import llama, model_file
from tests.support.texts import prose
from tools import sized_gguf

MIB, GIB = 1 << 20, 1 << 30
LOAD_TIMEOUT = {"healthCheckTimeout": 600}


class Cpu:
    """Repacked weights would be resident twice, the second time as pages that can be dropped."""

    name, flags, env = "host", "--no-repack", ()

    def __init__(self) -> None:
        self.sizes = [(_sized("0.1b"), 32768), (_sized("1b"), 8192)]
        self.swap = full_size.on_a_cpu()

    def used(self) -> int:
        return (ram := psutil.virtual_memory()).total - ram.available

    def total(self) -> int:
        return psutil.virtual_memory().total

    def held(self, process: psutil.Process, used_before: int) -> int:
        return process.memory_info().rss


class Gpu:
    """The first one, by nvidia-smi and so not by swapper's own code."""

    name, flags = "cuda0", "-ngl 999"
    env = ("CUDA_DEVICE_ORDER=PCI_BUS_ID", "CUDA_VISIBLE_DEVICES=0")

    def __init__(self) -> None:
        free = self.total() - self.used()
        needs = {"1b": 0, "8b": 8, "14b": 14, "30b-moe": 22, "32b": 26}  # GiB, at this context
        shapes = [shape for shape, size in needs.items() if size * GIB < free]
        self.sizes = [(_sized(shape), 16384) for shape in shapes]
        shape = "8b" if "8b" in shapes else "1b"
        files = {name: _sized(shape, seed) for seed, name in enumerate(("architect", "editor"), 1)}
        per_token = sized_gguf.SHAPES[shape].cache_per_token
        self.swap = full_size.Setting(files, GIB // per_token + 16, per_token)

    def _ask(self, field: str) -> int:
        query = ["nvidia-smi", "-i", "0", f"--query-gpu=memory.{field}", "--format=csv,noheader"]
        return int(subprocess.check_output(query).split()[0]) * MIB

    def used(self) -> int:
        return self._ask("used")

    def total(self) -> int:
        return self._ask("total")

    def held(self, process: psutil.Process, used_before: int) -> int:
        return self.used() - used_before


def _sized(shape: str, seed: int = 1) -> Path:
    if not (path := model_file(f"random-{shape}-{seed}")).exists():
        print(f"Writing {path}")
        sized_gguf.write(part := path.with_suffix(".part"), sized_gguf.SHAPES[shape], seed)
        part.replace(path)
    return path


def estimates(device: Cpu | Gpu) -> Iterator[Result]:
    for path, context in device.sizes:
        model = llama(path, f"-c {context} {device.flags}", env=list(device.env))
        with contenders.running_swapper({"m": model}, budget="auto", **LOAD_TIMEOUT) as swapper:
            plan = swapper.http.get("/api/plan?model=m").raise_for_status().json()
            estimate, before = plan["models"][0]["memory"][device.name], device.used()
            swapper.chat("m", prose(1, 700))
            real = device.held(swapper.model_processes()[0], before)
            swapper.unload()
            measured = swapper.model("m")["memory"][device.name]
        sizes = {"estimated": estimate, "measured": measured, "the system's figure": real}
        targets = [
            Target("the system's figure", "estimated", 1.05),
            Target("estimated", "the system's figure", 1.25),
            Target("the system's figure", "measured", 1.02),
        ]
        title = f"{path.stem} with a context of {context:,} on {device.name}"
        yield Result(title, "MiB", {name: [size / MIB] for name, size in sizes.items()}, targets)


def beside_another_program(device: Cpu | Gpu) -> Iterator[Result]:
    """Two models that fit together until a third server, which swapper doesn't know, starts."""
    free, path = device.total() - device.used(), model_file("tiny-wide")

    def taking(share: float) -> dict[str, object]:
        context = int(free * share) // (256 << 10) // 1024 * 1024
        return llama(path, f"-c {context} -np 4 --fit off {device.flags}", env=list(device.env))

    def loaded_at_once() -> int:
        counts = []
        for name in "abab":
            swapper.chat(name)
            counts.append(len(swapper.model_processes()))
        swapper.unload()
        return max(counts)

    models = {"a": taking(0.3), "b": taking(0.32)}
    env = dict(entry.split("=") for entry in device.env)
    with contenders.running_swapper(models, budget="auto", **LOAD_TIMEOUT) as swapper:
        with contenders.running(taking(0.42)["cmd"], env), sampling(device.used, 0.05) as uses:
            beside = loaded_at_once()
        alone, failures = loaded_at_once(), swapper.log.count("ran out of memory")
    counts = {"beside it": [beside], "once it has gone": [alone], "loads that ran out": [failures]}
    targets = [Target("beside it", "once it has gone", 0.5), Target("loads that ran out", None, 0)]
    yield Result("Models loaded at once, by whether another program runs", "", counts, targets)
    sizes = {"at most": [max(uses) / MIB], "in all": [device.total() / MIB]}
    yield Result(
        f"Use of {device.name} beside it", "MiB", sizes, [Target("at most", "in all", 0.9)]
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    own_folder = time.strftime(".local/bench/gpu-check-%Y-%m-%d-%H%M%S")
    parser.add_argument("--out", type=Path, default=own_folder, help="default: in .local/bench")
    parser.add_argument("--no-swaps", action="store_true", help="leave the swap benchmark out")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    has_gpu = any(not gpu.is_unified for gpu in nvidia.read())
    seen = subprocess.run(["llama-server", "--list-devices"], capture_output=True, text=True).stdout
    if has_gpu and "NVIDIA" not in seen:
        sys.exit("This llama-server doesn't see the GPU. Put a CUDA or Vulkan build first on PATH.")
    form = "On the first GPU" if has_gpu else "No NVIDIA GPU was found, so this is in RAM"
    print(setting := f"{form}. {describe_setting(1)}")
    device, results = Gpu() if has_gpu else Cpu(), []
    checks = [estimates(device), beside_another_program(device)]
    for check in checks if args.no_swaps else [*checks, full_size.measure(device.swap, 1)]:
        print(f"Running {check.__name__} ...", flush=True)
        results += check
        report.write(setting, results, args.out)
    print(f"\n{report.table(results)}\nJSON, this table and a chart are in {args.out}")
    sys.exit(any(result.ratio(t) > t.most for result in results for t in result.targets))


if __name__ == "__main__":
    main()
