"""Install swapper for Windows under Wine, and run pytest there.

usage: python -m tools.wine FOLDER [PYTEST'S ARGUMENTS]

It sets up in FOLDER whatever is missing: Wine, conda-forge's Python for Windows, the pinned wheels
and a cross-build of llama.cpp. Windows' own pip then installs swapper's wheel into a virtual
environment, as it would for a user.
"""

import asyncio
import contextlib
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from rattler import Subdir, install, solve

from tools import build_llama
from tools.install_programs import apt

ROOT = Path(__file__).parents[1]
PYTHON = "3.11"
DEBIAN_PACKAGES = ("wine", "wine64", "g++-mingw-w64-x86-64-posix")
FOR_TESTS = (
    *("pytest", "pytest-timeout", "pytest-xdist", "hypothesis", "respx", "gguf", "jsonschema"),
    "nats-py",
    "colorama",  # which several need on Windows alone, and so this system's pip wouldn't fetch
)
# Wine 8 lacks functions that numpy 2 and jsonschema's rpds need. Only tests use them.
OLDER = {"numpy": "1.26.4", "jsonschema": "4.17.3"}


def as_windows_path(path: Path) -> str:
    return "Z:" + str(path).replace("/", "\\")


class Wine:
    def __init__(self, folder: Path, programs: Path) -> None:
        """`programs` is put on Windows' PATH."""
        self.prefix = folder / "prefix"
        self._env = {
            **{name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
            "WINEPREFIX": str(self.prefix),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "mscoree=;mshtml=",  # or it offers to download these
            "WINEPATH": as_windows_path(programs),
        }

    def run(self, *argv: str | Path) -> int:
        """Through a pipe, as Python for Windows can't start here with a file as its output."""
        with subprocess.Popen(
            ["wine", *argv],
            env=self._env,
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process:
            # Wine's own services may keep the pipe open, so its end is not waited for.
            copying = subprocess.Popen(["cat"], stdin=process.stdout)
            process.wait()
            with contextlib.suppress(subprocess.TimeoutExpired):
                copying.wait(0.5)
            copying.kill()
        return process.returncode

    def must_run(self, *argv: str | Path) -> None:
        if self.run(*argv):
            sys.exit(f"`wine {' '.join(map(str, argv))}` has failed.")


def _install_tools() -> None:
    if shutil.which("wine") and shutil.which(f"{build_llama.MINGW}-g++-posix"):
        return
    print("Installing Wine and mingw-w64", flush=True)
    if not apt("install", "-y", "--no-install-recommends", *DEBIAN_PACKAGES):
        command = f"sudo apt install --no-install-recommends {' '.join(DEBIAN_PACKAGES)}"
        sys.exit(f"The tests for Windows need Wine and mingw-w64. Install them with: {command}")


async def _install_python(prefix: Path) -> None:
    print(f"Installing Python for Windows from conda-forge into {prefix}", flush=True)
    windows = Subdir("win-64")
    specs = [f"python {PYTHON}.*"]
    records = await solve(["conda-forge"], specs, platforms=[windows, Subdir("noarch")])
    await install(records, target_prefix=prefix, platform=windows, show_progress=False)


def _for_windows(requirements: list[str]) -> list[str]:
    """Without their markers, which this system's pip would judge by this system."""
    windows = {"sys_platform": "win32", "python_version": PYTHON}
    kept = []
    for requirement in map(Requirement, requirements):
        if not requirement.marker or requirement.marker.evaluate(windows):
            requirement.marker = None
            kept.append(str(requirement))
    return kept


def _download_wheels(wheels: Path) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = (ROOT / "requirements-dev.txt").read_text().splitlines()
    pins = [pin for pin in pins if pin[:1].isalpha() and pin.partition("==")[0] not in OLDER]
    pins += [f"{name}=={version}" for name, version in OLDER.items()]
    with tempfile.NamedTemporaryFile("w") as constraints:
        print(*_for_windows(pins), sep="\n", file=constraints)
        constraints.flush()
        target = ["--platform=win_amd64", f"--python-version={PYTHON}", "--only-binary=:all:"]
        wanted = [*_for_windows(project["dependencies"]), *FOR_TESTS]
        _pip("download", *target, "--constraint", constraints.name, "--dest", wheels, *wanted)


def _pip(*words: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", "--quiet", *words], check=True)


def _install_swapper(wine: Wine, folder: Path) -> Path:
    """Returns the environment's Python. The libraries stay until their versions change."""
    environment = folder / "venv"
    python = environment / "Scripts/python.exe"
    wheels = environment / "wheels"
    pip_install = ["-m", "pip", "--isolated", "install", "--quiet", "--no-index", "--no-compile"]
    pip_install += ["--disable-pip-version-check", "--find-links", as_windows_path(wheels)]
    needs = (ROOT / "requirements-dev.txt").read_bytes() + repr((FOR_TESTS, OLDER)).encode()
    stamp = environment / f".installed-{hashlib.sha256(needs).hexdigest()[:8]}"
    if not stamp.exists():
        print(f"Installing the libraries for Windows into {environment}", flush=True)
        base = folder / "python/python.exe"
        wine.must_run(base, "-m", "venv", "--clear", as_windows_path(environment))
        _download_wheels(wheels)
        wine.must_run(python, *pip_install, *FOR_TESTS)
        stamp.touch()
    with tempfile.TemporaryDirectory() as built:
        _pip("wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", built, ROOT)
        (wheel,) = Path(built).iterdir()
        for earlier in environment.glob("Lib/site-packages/*swapper*"):  # or pip would keep it
            shutil.rmtree(earlier)
        wine.must_run(python, *pip_install, as_windows_path(wheel))
    return python


def main() -> None:
    local = Path(sys.argv[1]).resolve()
    folder = local / "windows"
    _install_tools()
    programs = build_llama.build_for_windows(local / f"llama.cpp-{build_llama.VERSION}")
    if not (folder / "python/python.exe").exists():
        asyncio.run(_install_python(folder / "python"))
    wine = Wine(folder, programs)
    if not wine.prefix.exists():
        wine.must_run("wineboot", "--init")
        wine.must_run("winecfg", "-v", "win10")
    python = _install_swapper(wine, folder)
    sys.exit(wine.run(python, "-m", "pytest", *sys.argv[2:]))


if __name__ == "__main__":
    main()
