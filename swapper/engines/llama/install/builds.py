"""Which of llama.cpp's builds to try on a machine, and in what order. Pure."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from swapper.errors import CommandError
from swapper.system.hardware import SILENT_NVIDIA, Hardware, Version
from swapper.system.programs import PACKAGE_MANAGER

OTHERWISE = (
    f"Use `{PACKAGE_MANAGER} install llama.cpp` or `conda install -c conda-forge llama.cpp`, "
    "or build it"
)
_NAME = re.compile(
    r"llama-[\w.]+-bin-(?P<system>ubuntu|macos|win)-"
    r"(?:(?P<backend>[a-z]+)-(?:adreno-|(?:fp)?(?P<version>[\d.]+)-)?)?"
    r"(?P<arch>x64|arm64|s390x)(?:\.tar\.gz|\.zip)",
    re.ASCII,
)
_SYSTEMS = {"Linux": "ubuntu", "Darwin": "macos", "Windows": "win"}
# From llama.cpp's ggml/src/ggml-cuda/CMakeLists.txt: the compute capabilities that get machine
# code, each with the first toolkit that makes it. All others get PTX, which the driver compiles.
_MACHINE_CODE: dict[Version, Version] = {
    (8, 6): (11, 1),
    (8, 9): (11, 8),
    (12, 0): (12, 8),
    (10, 3): (12, 9),
    (12, 1): (12, 9),
}


class Asset(msgspec.Struct):
    """A file of a release, as GitHub's API describes it."""

    name: str
    size: int
    browser_download_url: str
    digest: str | None = None
    state: str = "uploaded"


@dataclass(frozen=True)
class Build:
    backend: str
    version: Version  # of the backend's toolkit
    programs: Asset
    libraries: Asset | None = None

    @property
    def name(self) -> str:
        return self.programs.name.removesuffix(".tar.gz").removesuffix(".zip")

    @property
    def size(self) -> int:
        return self.programs.size + (self.libraries.size if self.libraries else 0)


@dataclass(frozen=True)
class Choice:
    builds: list[Build]  # the best first
    left_out: list[str]  # a sentence for each better one that is not worth a try


def has_builds(assets: Sequence[Asset]) -> bool:
    return any(_NAME.fullmatch(asset.name) for asset in assets)


def choose(assets: Sequence[Asset], hardware: Hardware, asked: str | None = None) -> Choice:
    """Raises CommandError if no build is worth a try. `asked` is a backend."""
    offered = _builds_for(assets, hardware)
    offered.sort(key=lambda build: build.version, reverse=True)
    backends = [asked] if asked else _backends_for(hardware)
    wanted = [build for backend in backends for build in offered if build.backend == backend]
    if asked == "cuda" and hardware.cuda is None:  # as when an image is built for another machine
        wanted = wanted[-1:]  # the oldest toolkit runs on the most drivers
    builds = []
    left_out = []
    if SILENT_NVIDIA in hardware.gpus and not asked:
        fix = "Check that `nvidia-smi` works; an upgraded driver needs a reboot"
        left_out.append(f"CUDA is left out, as NVIDIA's driver does not answer. {fix}.")
    for build in wanted:
        if obstacle := why_it_would_fail(build.name, hardware):
            left_out.append(f"{build.name} is left out: {obstacle}.")
        else:
            builds.append(build)
    if builds:
        return Choice(builds, left_out)
    names = ", ".join(dict.fromkeys(build.backend for build in offered))
    if left_out:
        raise CommandError(f"{' '.join(left_out)} Or choose another --backend of: {names}.")
    missing = " ".join(filter(None, ["no", asked, "build"]))
    fix = f"It has: {names}" if offered else OTHERWISE
    raise CommandError(f"llama.cpp has {missing} for {hardware.system} on {hardware.arch}. {fix}.")


def _builds_for(assets: Sequence[Asset], hardware: Hardware) -> list[Build]:
    uploaded = {asset.name: asset for asset in assets if asset.state == "uploaded"}
    builds = []
    for name, asset in uploaded.items():
        parts = _NAME.fullmatch(name)
        if not parts or parts["system"] != _SYSTEMS.get(hardware.system):
            continue
        if parts["arch"] == hardware.arch:
            has_metal = parts["system"] == "macos" and parts["arch"] == "arm64"
            backend = parts["backend"] or ("metal" if has_metal else "cpu")
            untagged = f"llama-bin-{name.partition('-bin-')[2]}"  # as Windows' runtime is named
            runtime = uploaded.get(f"cudart-{name}") or uploaded.get(f"cudart-{untagged}")
            builds.append(Build(backend, _version(parts), asset, runtime))
    return builds


def _version(parts: re.Match[str]) -> Version:
    return tuple(map(int, re.findall(r"\d+", parts["version"] or "")))


def _backends_for(hardware: Hardware) -> list[str]:
    """Vulkan needs no toolkit. ROCm's build is large, and brings none of ROCm's libraries."""
    has_amd = any(gpu.startswith("rocm") for gpu in hardware.gpus)
    suits = {
        "cuda": hardware.cuda is not None,
        "metal": True,
        "vulkan": bool(hardware.gpus),
        "rocm": has_amd and hardware.has_rocm,
        "cpu": True,
    }
    return [backend for backend, is_suited in suits.items() if is_suited]


def why_it_would_fail(name: str, hardware: Hardware) -> str:
    """Why the build of this name can't run a model on these cards, although it may list them.

    A driver runs machine code from any toolkit of its own major version, but compiles PTX only
    from one that is no newer than itself. That shows only at a model's first kernel.
    """
    parts = _NAME.fullmatch(f"{name}.tar.gz")
    if not parts or parts["backend"] != "cuda" or hardware.cuda is None:
        return ""
    toolkit = _version(parts)
    driver = f"the driver has CUDA {_dotted(hardware.cuda)}"
    oldest_card = (7, 5) if toolkit >= (13,) else (5, 0)
    for card in sorted(hardware.compute_capabilities):
        this_card = f"a card of compute capability {_dotted(card)}"
        if card < oldest_card:
            return f"it has no code for {this_card}"
        has_machine_code = card in _MACHINE_CODE and toolkit >= _MACHINE_CODE[card]
        if not has_machine_code and toolkit > hardware.cuda:
            return f"on {this_card} it needs a driver with CUDA {_dotted(toolkit)}, and {driver}"
    if toolkit[:1] > hardware.cuda[:1]:
        return f"it needs a driver with CUDA {toolkit[0]}, and {driver}"
    return ""


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))
