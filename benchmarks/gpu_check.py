"""Checks the memory code against the real driver, with random models of real sizes.

With no NVIDIA GPU it does the same in RAM, with smaller models. Leave the machine idle meanwhile.
"""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import contenders, full_size, report
from benchmarks.devices import GIB, MIB, Cpu, Gpu, random_model
from benchmarks.report import Result, Target
from benchmarks.timing import sampling
from swapper.system import nvidia
from swapper.system.storage import engine_folder
from tests.support.servers import MODELS, Swapper, assistant, llama, model_file, user
from tests.support.texts import prose
from tools import sized_gguf, tiny_gguf

LOAD_TIMEOUT = {"healthCheckTimeout": 600}
WIDE = model_file("tiny-wide")
WIDE_BYTES_PER_TOKEN = 256 << 10


def estimates(device: Cpu | Gpu) -> Iterator[Result]:
    for shape, context in device.sizes():
        with random_model(shape, seed=0) as path:
            sizes = _sizes_of(llama(path, f"-c {context} {device.flags}"), device)
        targets = [
            Target("the system's figure", "estimated", 1.05),
            Target("estimated", "the system's figure", 1.25),
            Target("the system's figure", "measured", 1.02),
        ]
        title = f"A {shape} model with a context of {context:,} on {device.name}"
        yield Result(title, "MiB", {name: [size / MIB] for name, size in sizes.items()}, targets)


def _sizes_of(model: dict[str, object], device: Cpu | Gpu) -> dict[str, int]:
    with _swapper({"m": model}, device, budget="auto") as swapper:
        plan = swapper.http.get("/api/plan?model=m").raise_for_status().json()
        before = device.used()
        swapper.chat("m", prose(1, 700))
        real = device.held(swapper.model_processes()[0], before)
        swapper.unload()
        return {
            "estimated": plan["models"][0]["memory"][device.name],
            "measured": swapper.model("m")["memory"][device.name],
            "the system's figure": real,
        }


def _swapper(
    models: dict[str, dict], device: Cpu | Gpu, **config: object
) -> contextlib.AbstractContextManager[Swapper]:
    on_device = {name: model | {"env": list(device.env)} for name, model in models.items()}
    return contenders.running_swapper(on_device, **config, **LOAD_TIMEOUT)


def _taking(share: float, device: Cpu | Gpu) -> dict[str, object]:
    """A model whose cache takes this share of what is free."""
    free = device.total() - device.used()
    context = int(free * share) // WIDE_BYTES_PER_TOKEN // 1024 * 1024
    return llama(WIDE, f"-c {context} -np 4 --fit off {device.flags}")


def _loaded_at_once(swapper: Swapper) -> int:
    counts = []
    for name in "abab":
        swapper.chat(name)
        counts.append(len(swapper.model_processes()))
    swapper.unload()
    return max(counts)


def beside_another_program(device: Cpu | Gpu) -> Iterator[Result]:
    """Two models that fit together until a third server, which swapper doesn't know, starts."""
    models = {"a": _taking(0.3, device), "b": _taking(0.32, device)}
    other = _taking(0.42, device)["cmd"]
    env = dict(entry.split("=") for entry in device.env)
    with _swapper(models, device, budget="auto") as swapper:
        with contenders.running(other, env), sampling(device.used, 0.05) as uses:
            beside = _loaded_at_once(swapper)
        alone = _loaded_at_once(swapper)
        failures = swapper.log.count("ran out of memory")
    counts = {"beside it": [beside], "once it has gone": [alone], "loads that ran out": [failures]}
    targets = [Target("beside it", "once it has gone", 0.5), Target("loads that ran out", None, 0)]
    yield Result("Models loaded at once, by whether another program runs", "", counts, targets)
    sizes = {"at most": [max(uses) / MIB], "in all": [device.total() / MIB]}
    within = [Target("at most", "in all", 0.9)]
    yield Result(f"Use of {device.name} beside it", "MiB", sizes, within)


def wrong_sizes(device: Gpu) -> Iterator[Result]:
    """Two models that are declared to fit together, and don't. Only the driver can show that."""
    models = {name: _taking(0.55, device) | {"vram": "100MiB"} for name in "ab"}
    with _swapper(models, device, budget="auto") as swapper:
        at_once = _loaded_at_once(swapper)
        failures = swapper.log.count("ran out of memory")
    counts = {"loaded at once": [at_once], "loads that ran out": [failures]}
    targets = [Target(name, None, 1) for name in counts]
    yield Result(
        "Two models that need more than is declared, in four requests", "", counts, targets
    )


@contextlib.contextmanager
def _pair(shape: str) -> Iterator[contenders.Files]:
    with random_model(shape, seed=1) as architect, random_model(shape, seed=2) as editor:
        yield {"architect": architect, "editor": editor}


def kept_cache(device: Cpu | Gpu) -> Iterator[Result]:
    """A conversation's second turn, after a swap and without one."""
    with _pair(device.usual_shape()) as files:
        models = {name: llama(path, f"-c 4096 {device.flags}") for name, path in files.items()}
        replies = {}
        for case in ("never swapped", "swapper"):
            with _swapper(models, device) as swapper:
                chat = [user(prose(1, 2000))]
                chat += [assistant(swapper.chat("architect", chat).text), user("Go on.")]
                if case == "swapper":
                    swapper.chat("editor")
                replies[case] = swapper.chat("architect", chat, max_tokens=32)
    evaluated = {case: [reply.evaluated] for case, reply in replies.items()}
    same = [Target("swapper", "never swapped", 1)]
    yield Result("Tokens evaluated for a turn after a swap", "", evaluated, same)
    differing = len({reply.text for reply in replies.values()}) - 1
    none = [Target("swapper", None, 0)]
    yield Result("Answers that the swap has changed", "", {"swapper": [differing]}, none)


def large_swaps(device: Cpu | Gpu) -> Iterator[Result]:
    if isinstance(device, Cpu):
        yield from full_size.measure(full_size.on_a_cpu(), 1)
        return
    shape = device.usual_shape()
    per_token = sized_gguf.SHAPES[shape].cache_per_token
    with _pair(shape) as files:
        yield from full_size.measure(full_size.Setting(files, GIB // per_token + 16, per_token), 1)


def _choose_device() -> Cpu | Gpu:
    """It also finds the llama-server that `swapper engine install` has fetched."""
    os.environ["PATH"] += os.pathsep + str(engine_folder())
    if not shutil.which("llama-server"):
        sys.exit("There is no llama-server on PATH. Run `swapper engine install` first.")
    if all(gpu.is_unified for gpu in nvidia.read()):
        return Cpu()
    seen = subprocess.run(["llama-server", "--list-devices"], capture_output=True).stdout
    if b"NVIDIA" not in seen:
        sys.exit("This llama-server doesn't see the GPU. Put a CUDA or Vulkan build first on PATH.")
    return Gpu()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    own_folder = time.strftime(".local/bench/gpu-check-%Y-%m-%d-%H%M%S")
    parser.add_argument("--out", type=Path, default=own_folder, help="default: in .local/bench")
    parser.add_argument("--no-swaps", action="store_true", help="leave the swap benchmark out")
    args = parser.parse_args()
    sys.stdout.reconfigure(encoding="utf-8", line_buffering=True)
    device = _choose_device()
    args.out.mkdir(parents=True, exist_ok=True)
    if not WIDE.exists():
        MODELS.mkdir(parents=True, exist_ok=True)
        tiny_gguf.wide(WIDE)

    checks = [estimates, beside_another_program, kept_cache]
    form = "No NVIDIA GPU was found, so this is in RAM"
    if isinstance(device, Gpu):
        form = f"On the first GPU, of {device.total() // MIB:,} MiB"
        checks.append(wrong_sizes)
    setting = f"{form}. {contenders.describe_setting(1)}"
    print(setting)
    if not full_size.can_run():
        print(full_size.LEFT_OUT)
    elif not args.no_swaps:
        checks.append(large_swaps)

    results: list[Result] = []
    for check in checks:
        print(f"Running {check.__name__} ...")
        results += check(device)
        report.write(setting, results, args.out)
    print(f"\n{report.table(results)}\nJSON, this table and a chart are in {args.out}")
    sys.exit(any(result.ratio(t) > t.most for result in results for t in result.targets))


if __name__ == "__main__":
    main()
