"""Make a program available in FOLDER/bin, from PATH or else by installing it.

usage: python -m tools.install_programs FOLDER llama-server [--build 1.0.0]

FOLDER/bin ends up holding a link to it, so that one PATH entry serves either source.
"""

import argparse
import asyncio
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from swapper.engines.llama.install import installing
from swapper.system.storage import engine_folder
from tools import build_llama

HEADLESS_SHELL = "chromium-headless-shell"  # Chromium without its windows, which is far lighter
BROWSERS = (
    HEADLESS_SHELL,
    "chromium",
    "chromium-browser",
    "google-chrome",
    "/Applications/Chromium.app/Contents/MacOS/Chromium",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
)


def from_conda_forge(package: str, version: str | None, folder: Path, build: str = "") -> Path:
    """Returns the folder that holds its programs."""
    prefix = folder / f"{package}-{version or 'latest'}"
    spec = f"{package} =={version}" if version else package
    spec = f"{spec} {build}".strip()

    async def fetch() -> None:
        if not importlib.util.find_spec("rattler"):  # `make run` needs it only now
            pinned = ["--constraint", str(Path(__file__).parents[1] / "requirements-dev.txt")]
            subprocess.run([sys.executable, "-m", "pip", "install", "-q", *pinned, "py-rattler"])
        from rattler import VirtualPackage, install, solve

        records = await solve(["conda-forge"], [spec], virtual_packages=VirtualPackage.detect())
        await install(records, target_prefix=prefix, show_progress=sys.stderr.isatty())

    if not (prefix / ".installed").exists():
        print(f"Installing {spec} from conda-forge into {prefix} (about a minute)", flush=True)
        try:
            asyncio.run(fetch())
        except Exception as error:  # rattler's errors share no base class
            sys.exit(
                f"Could not install {spec}: {error}\n"
                f"Install it with `conda install -c conda-forge '{spec}'`, and try again."
            )
        (prefix / ".installed").touch()
    return prefix / "bin"


def apt(*words: str, folder: Path | None = None) -> bool:
    if not shutil.which("apt-get"):
        return False
    if os.geteuid() == 0:
        subprocess.run(["apt-get", "update", "-qq"], check=False)
    env = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    return subprocess.run(["apt-get", "-qq", *words], cwd=folder, env=env).returncode == 0


def llama_server(folder: Path, build: str | None) -> Path:
    """A pinned build never comes from PATH."""
    if build is None and (found := shutil.which("llama-server")):
        return Path(found)
    if build is None and not (folder / "llama.cpp-latest/.installed").exists():
        fetch = [sys.executable, "-m", "swapper", "engine", "install"]
        if installing.installed() or subprocess.run(fetch).returncode == 0:
            return engine_folder() / "llama-server"
    if build == build_llama.VERSION:
        return build_llama.build(folder / f"llama.cpp-{build}") / "llama-server"
    return from_conda_forge("llama.cpp", build, folder) / "llama-server"


def chromium(folder: Path, build: str | None) -> Path:
    install = ("install", "-y", "--no-install-recommends", "fonts-dejavu-core")
    if not shutil.which(HEADLESS_SHELL) and os.geteuid() == 0:
        print("Installing Chromium", flush=True)
        if not apt(*install, HEADLESS_SHELL) and not any(map(shutil.which, BROWSERS)):
            apt(*install, "chromium")
    if found := next(filter(None, map(shutil.which, BROWSERS)), None):
        return Path(found)
    on_mac = sys.platform == "darwin"
    command = "brew install --cask google-chrome" if on_mac else "sudo apt install chromium"
    sys.exit(f"The dashboard's tests need Chromium or Chrome. Install it with: {command}")


def nats_server(folder: Path, build: str | None) -> Path:
    """Debian's package is unpacked and not installed, which would start a service."""
    unpacked = folder / "nats-server"
    places = os.pathsep.join([os.environ["PATH"], "/usr/sbin", str(unpacked / "usr/sbin")])
    if not shutil.which("nats-server", path=places):
        unpacked.mkdir(parents=True, exist_ok=True)
        if apt("download", "nats-server", folder=unpacked):
            subprocess.run(["dpkg", "-x", max(unpacked.glob("*.deb")), unpacked], check=True)
    found = shutil.which("nats-server", path=places)
    return Path(found) if found else from_conda_forge("nats-server", None, folder) / "nats-server"


def ollama(folder: Path, build: str | None) -> Path:
    return from_conda_forge("ollama", "0.24.0", folder, "cpu*") / "ollama"


def shell(name: str, folder: Path, build: str | None) -> Path:
    if not shutil.which(name) and os.geteuid() == 0:
        apt("install", "-y", "--no-install-recommends", name)
    found = shutil.which(name)
    return Path(found) if found else from_conda_forge(name, None, folder) / name


PROGRAMS: dict[str, Callable[[Path, str | None], Path]] = {
    "llama-server": llama_server,
    "chromium": chromium,
    "nats-server": nats_server,
    "ollama": ollama,
    "zsh": partial(shell, "zsh"),
    "fish": partial(shell, "fish"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("programs", nargs="+", choices=PROGRAMS)
    parser.add_argument("--build", help="the exact version of llama.cpp")
    parser.add_argument("--links", default="bin", help="where the links go, under FOLDER")
    args = parser.parse_args()

    folder = args.folder.resolve()
    (folder / args.links).mkdir(parents=True, exist_ok=True)
    for name in args.programs:
        link, program = folder / args.links / name, PROGRAMS[name](folder, args.build)
        if program != link:
            link.unlink(missing_ok=True)
            link.symlink_to(program)


if __name__ == "__main__":
    main()
