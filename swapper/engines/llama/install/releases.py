"""llama.cpp's own builds: which one suits a machine, and installing it. Raises CommandError."""

import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
import msgspec
import socksio

from swapper.errors import CommandError, printable
from swapper.system.archives import unpack_together
from swapper.system.download import Download, check_room, explain_failure, new_client
from swapper.system.hardware import Hardware
from swapper.system.storage import engine_folder, explain

RELEASES = "https://api.github.com/repos/ggml-org/llama.cpp/releases"
OLDEST_FOR_CUDA_13 = (7, 5)  # compute capability
_BUILD = re.compile(
    r"llama-[\w.]+-bin-(ubuntu|macos)-(?:([a-z]+)(?:-([\d.]+))?-)?(x64|arm64)\.tar\.gz"
)
_OTHERWISE = "Use `brew install llama.cpp` or `conda install -c conda-forge llama.cpp`, or build it"


class Asset(msgspec.Struct):
    name: str
    size: int
    browser_download_url: str
    digest: str | None = None


class _Release(msgspec.Struct):
    assets: list[Asset]


@dataclass(frozen=True)
class Build:
    backend: str
    assets: list[Asset]  # its own, and then any libraries

    @property
    def name(self) -> str:
        return self.assets[0].name.removesuffix(".tar.gz")


def latest_assets() -> list[Asset]:
    """The latest release's files, with those of the nightly build that it names for programs."""
    base = os.environ.get("SWAPPER_RELEASES_URL", RELEASES).rstrip("/")
    try:
        assets = msgspec.json.decode(_get(f"{base}/latest"), type=_Release).assets
        if pointer := next((a for a in assets if a.name == "nightly-tag.txt"), None):
            tag = _get(pointer.browser_download_url).decode().strip()
            assets += msgspec.json.decode(_get(f"{base}/tags/{tag}"), type=_Release).assets
    except (httpx.HTTPError, httpx.InvalidURL, socksio.SOCKSError, ValueError) as error:
        cause = explain_failure(error)
        raise CommandError(
            f"{base} did not list llama.cpp's builds: {cause}. {_OTHERWISE}."
        ) from None
    return assets


def _get(url: str) -> bytes:
    with new_client() as client:
        return client.get(url).raise_for_status().content


def choose(assets: Sequence[Asset], hardware: Hardware, asked: str | None = None) -> Build:
    """The build that suits a machine. Pure.

    Vulkan runs on AMD's and Intel's cards with no toolkit, and where CUDA is too old.
    """
    system = {"Linux": "ubuntu", "Darwin": "macos"}.get(hardware.system)
    builds: dict[str, list[tuple[tuple[int, ...], Asset]]] = {}
    for asset in assets:
        found = _BUILD.fullmatch(asset.name)
        if found and found[1] == system and found[4] == hardware.arch:
            version = tuple(map(int, re.findall(r"\d+", found[3] or "")))
            backend = found[2] or ("metal" if system == "macos" else "cpu")
            if backend != "cuda" or _can_run_cuda(version, hardware, is_asked=asked == "cuda"):
                builds.setdefault(backend, []).append((version, asset))
    usual = ["cuda", "vulkan", "metal", "cpu"] if hardware.gpus else ["cuda", "metal", "cpu"]
    wanted = [asked] if asked else usual
    chosen = next((backend for backend in wanted if backend in builds), None)
    if chosen is None:
        offered = f"It has: {', '.join(builds)}" if builds else _OTHERWISE
        machine = f"{hardware.system} on {hardware.arch}"
        raise CommandError(
            f"llama.cpp has no {asked + ' ' if asked else ''}build for {machine}. {offered}."
        )
    _, own = max(builds[chosen], key=lambda pair: pair[0])
    return Build(chosen, [own, *(asset for asset in assets if asset.name == f"cudart-{own.name}")])


def _can_run_cuda(version: tuple[int, ...], hardware: Hardware, *, is_asked: bool) -> bool:
    """Whether a CUDA build runs here. A driver runs every toolkit of its own major version."""
    if hardware.cuda is None:
        return is_asked
    is_card_too_old = version >= (13,) and hardware.compute_capability < OLDEST_FOR_CUDA_13
    return version[:1] <= hardware.cuda[:1] and not is_card_too_old


def installed() -> str | None:
    return engine_folder().resolve().name if (engine_folder() / "llama-server").exists() else None


def install(build: Build, on_progress: Callable[[Asset, int], None]) -> None:
    """Install a build. The one before stays in use until the new one has shown that it runs."""
    home = engine_folder().parent
    check_room(home, 3 * sum(asset.size for asset in build.assets), "XDG_DATA_HOME")
    try:
        home.mkdir(parents=True, exist_ok=True)
        archives = [_fetch(asset, home, on_progress) for asset in build.assets]
        with tempfile.TemporaryDirectory(dir=home) as scratch:
            programs = Path(scratch, "programs")
            unpack_together(archives, programs)  # programs look for libraries beside themselves
            for archive in archives:
                archive.unlink()
            _try_out(programs / "llama-server", build)
            shutil.rmtree(home / build.name, ignore_errors=True)
            programs.rename(home / build.name)
            previous = installed()
            link = Path(scratch, "link")
            link.symlink_to(build.name)
            link.replace(engine_folder())
        for old in home.glob("llama-*-bin-*/"):  # a running model may still need the previous one
            if old.name not in (build.name, previous):
                shutil.rmtree(old)
    except (PermissionError, NotADirectoryError) as error:
        raise CommandError(f"{build.name} was not installed. {explain(error)}") from None
    except (OSError, tarfile.TarError) as error:
        raise CommandError(f"Can't install {build.name} in {home}: {error}.") from None


def _fetch(asset: Asset, folder: Path, on_progress: Callable[[Asset, int], None]) -> Path:
    kind, _, digest = (asset.digest or "").partition(":")
    if kind != "sha256":
        raise CommandError(f"{asset.name} has no digest to check it by. {_OTHERWISE}.")
    part = folder / f"{asset.name}.part"
    Download(asset.browser_download_url, part, asset.size, digest).run(partial(on_progress, asset))
    return part


def _try_out(server: Path, build: Build) -> None:
    run = subprocess.run([server, "--version"], input=b"", capture_output=True, check=False)
    if run.returncode:
        said = printable(run.stderr.decode(errors="replace").strip()[-300:])
        fix = "Install what it lacks, or try another --backend"
        raise CommandError(
            f"{build.name} does not run here, so it was not installed: {said}. {fix}."
        )
