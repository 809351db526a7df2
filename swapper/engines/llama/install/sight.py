"""Whether a llama-server runs, which GPUs it sees, and why it sees none. Asking it blocks."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from swapper.config.units import MIB
from swapper.engines.failures import CANNOT_RUN_ON_WINDOWS
from swapper.errors import printable
from swapper.system import presence
from swapper.system.hardware import SILENT_NVIDIA, Hardware, why_gpu_is_closed

TIMEOUT = 60  # Metal compiles its kernels the first time
TRIES_FOR_A_COMPLAINT = 3  # on a busy machine, the program may exit before it has written its log
_DEVICE = re.compile(r"^ +(\w+): (.*) \(([1-9]\d{0,8}) MiB, \d+ MiB free\)", re.MULTILINE)
_SOFTWARE = re.compile(r"llvmpipe|lavapipe|swiftshader", re.IGNORECASE)
_FAMILIES = {
    "cuda": re.compile(r"CUDA|NVIDIA|GeForce|Quadro|Tesla|TITAN|GRID"),
    "rocm": re.compile(r"ROCm|AMD|Radeon|RADV"),
    "intel": re.compile(r"Intel"),
}
_BACKENDS = ("cuda", "hip", "vulkan", "sycl", "metal")
_COMPLAINT = re.compile(r"failed to (?:load .+?|initialize (?:CUDA|ROCm)): (.*)")
_NEWER_LIBRARY = re.compile(r"version .((?:GLIBC|GLIBCXX|CXXABI)_[\d.]+). not found")
_MISSING_LIBRARY = re.compile(r"([\w.+-]+): cannot open shared object file")
_PACKAGES = {
    "libgomp.so.1": "libgomp1",
    "libssl.so.3": "libssl3",
    "libcrypto.so.3": "libssl3",
    "libvulkan.so.1": "libvulkan1",
}
# Windows doesn't say which DLL a backend lacks, so this is where they all come from.
_SUPPLIERS = {
    "ggml-cuda.dll": "NVIDIA's driver, and the cudart archive of its release",
    "ggml-hip.dll": "AMD's HIP SDK, with its bin folder on PATH",
    "ggml-vulkan.dll": "the graphics driver from the card's maker",
    "ggml-sycl.dll": "Intel's graphics driver",
}


class Gpu(NamedTuple):
    name: str  # CUDA0, Vulkan1, MTL0
    description: str
    total: int

    @property
    def family(self) -> str:
        """How the drivers' names for its maker's GPUs start. Empty for any other maker."""
        text = f"{self.name} {self.description}"
        return next((family for family, sign in _FAMILIES.items() if sign.search(text)), "")


@dataclass(frozen=True)
class Answer:
    output: str
    failure: str = ""  # why the program did not run to a good end

    @property
    def needs_newer_system(self) -> bool:
        return _NEWER_LIBRARY.search(self.output) is not None


def ask(argv: Sequence[str], env: Mapping[str, str]) -> Answer:
    """It leaves out llama.cpp's variables, as a wrong one would stop the program."""
    variables = {name: value for name, value in env.items() if not name.startswith("LLAMA_")}
    try:
        run = subprocess.run(argv, env=variables, input=b"", capture_output=True, timeout=TIMEOUT)
    except FileNotFoundError:  # the program is there, but not the loader that it names
        return Answer("", "this system has no loader for it, as with Alpine or NixOS")
    except (OSError, subprocess.SubprocessError) as error:
        return Answer("", printable(str(error)))
    output = (run.stdout + run.stderr).decode(errors="replace").replace("\r\n", "\n")
    if run.returncode == 0:
        return Answer(output)
    failure = CANNOT_RUN_ON_WINDOWS.get(run.returncode) or _in_plain_words(output)
    return Answer(output, failure or f"exit code {run.returncode}")


def unrestricted() -> dict[str, str]:
    """This process's variables, less those that hide GPUs."""
    return {name: value for name, value in os.environ.items() if not hides_gpus(name)}


def hides_gpus(variable: str) -> bool:
    return variable.endswith("_VISIBLE_DEVICES")


def gpus_in(listing: str) -> list[Gpu]:
    """BLAS is listed too, with no memory."""
    listed = (Gpu(name, text, int(size) * MIB) for name, text, size in _DEVICE.findall(listing))
    return [gpu for gpu in listed if not _SOFTWARE.search(gpu.description)]


def gpus_seen(server: Sequence[str], env: Mapping[str, str]) -> list[Gpu]:
    return gpus_in(ask([*server, "--list-devices"], env).output)


def has_best_gpu(seen: Sequence[Gpu], hardware: Hardware) -> bool:
    """On a laptop, Vulkan may see the integrated GPU and not the card."""
    names = [name.replace(SILENT_NVIDIA, "cuda") for name in hardware.gpus]
    for family in _FAMILIES:
        if any(name.startswith(family) for name in names):
            return any(gpu.family in (family, "") for gpu in seen)
    return bool(seen)


def describe(gpus: Sequence[Gpu]) -> str:
    return printable(", ".join(gpu.description for gpu in gpus))


def why_unseen(server: Sequence[str], env: Mapping[str, str]) -> str:
    """Why a server that runs doesn't see a GPU.

    A release says nothing when its backend's library can't be loaded, unless a variable names it.
    """
    hiding = [name for name in env if hides_gpus(name)]
    if hiding and gpus_seen(server, {name: env[name] for name in env if name not in hiding}):
        return f"{' or '.join(hiding)} hides it"
    folder = Path(server[0]).resolve().parent
    names = (*(f"libggml-{backend}.so" for backend in _BACKENDS), *_SUPPLIERS)
    libraries = (folder / name for name in names)
    library = next((path for path in libraries if presence.exists(path)), None)
    if library:
        env = {**env, "GGML_BACKEND_PATH": str(library)}
    may_complain = "GGML_BACKEND_PATH" in env
    for _ in range(TRIES_FOR_A_COMPLAINT if may_complain else 1):
        answer = ask([*server, "--list-devices"], env)
        complaint = _COMPLAINT.search(answer.output)
        if complaint and complaint[1]:
            return _in_plain_words(complaint[1])
        if complaint and library and library.name in _SUPPLIERS:
            return f"{library.name} can't be loaded (it needs {_SUPPLIERS[library.name]})"
        if answer.failure:
            return answer.failure
    if library is None:
        return "it seems to be a build for the CPU"
    if cause := why_gpu_is_closed():
        return cause
    if library.name in _SUPPLIERS:
        return f"its backend finds no device (it needs {_SUPPLIERS[library.name]})"
    if "vulkan" in library.name:
        packages = "mesa-vulkan-drivers for AMD and Intel, or NVIDIA's own"
        return f"no Vulkan driver offers it (on Debian and Ubuntu, install {packages})"
    return "its backend finds no device"


def _in_plain_words(output: str) -> str:
    if newer := _NEWER_LIBRARY.search(output):
        return f"it needs {newer[1]}, and this system's C or C++ library is older"
    missing = _MISSING_LIBRARY.search(output)
    if missing and missing[1] in _PACKAGES:
        return f"{missing[1]} is missing (on Debian and Ubuntu, install {_PACKAGES[missing[1]]})"
    if missing:
        return f"{missing[1]} is missing"
    return printable(output.strip()[-300:].rstrip("."))
