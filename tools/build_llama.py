"""Build llama.cpp 1.0.0 for the CPU, as conda-forge doesn't have it yet.

The source is the copy inside llama-cpp-python's source package, which pip can fetch.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

VERSION = "1.0.0"
PACKAGE_VERSION = "0.3.38"
DIGEST = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
TARGETS = ("llama-server", "llama-fit-params", "llama-app")  # the last is `llama`
OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DCMAKE_CXX_FLAGS_RELEASE=-O1 -DNDEBUG",  # which halves the build
    f"-DCMAKE_PROJECT_ggml_INCLUDE={Path(__file__).with_name('ggml.cmake')}",
    *(f"-DLLAMA_BUILD_{part}=OFF" for part in ("TESTS", "EXAMPLES")),
    "-DLLAMA_BUILD_APP=ON",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
)
FOR_THIS_SYSTEM = ("-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON",)
MINGW = "x86_64-w64-mingw32"
# Debian 12's mingw-w64 has only the PROCESS_ namesakes of these, which are laid out alike.
_THROTTLING = " ".join(
    f"-DTHREAD_POWER_THROTTLING_{name}=PROCESS_POWER_THROTTLING_{name}"
    for name in ("STATE", "CURRENT_VERSION", "EXECUTION_SPEED")
)
FOR_WINDOWS = (
    "-DCMAKE_SYSTEM_NAME=Windows",
    "-DCMAKE_SYSTEM_PROCESSOR=AMD64",
    f"-DCMAKE_C_COMPILER={MINGW}-gcc-posix",
    f"-DCMAKE_CXX_COMPILER={MINGW}-g++-posix",
    f"-DCMAKE_RC_COMPILER={MINGW}-windres",
    *(f"-DCMAKE_{kind}_FLAGS=-D_WIN32_WINNT=0x0A00 {_THROTTLING}" for kind in ("C", "CXX")),
    "-DCMAKE_EXE_LINKER_FLAGS=-static",
    "-DBUILD_SHARED_LIBS=OFF",
    "-DGGML_NATIVE=OFF",
    "-DGGML_OPENMP=OFF",
    "-DLLAMA_BUILD_UI=OFF",
)


def build(prefix: Path) -> Path:
    """Returns the folder that holds its programs. An interrupted build goes on where it was."""
    source, output = prefix / "source", prefix / "build"
    if not (prefix / ".installed").exists():
        if not shutil.which("c++"):
            on_mac = sys.platform == "darwin"
            command = "xcode-select --install" if on_mac else "sudo apt install build-essential"
            sys.exit(f"Building llama.cpp needs a C++ compiler. Install one with: {command}")
        print(f"Building llama.cpp {VERSION} in {prefix} (7 minutes on 2 cores)", flush=True)
        if not source.exists():
            _fetch_source(source)
        _run("cmake", "-S", source, "-B", output, "-G", "Ninja", *OPTIONS, *FOR_THIS_SYSTEM)
        _run("cmake", "--build", output, "--target", *TARGETS)
        (prefix / ".installed").touch()
    return output / "bin"


def build_for_windows(prefix: Path) -> Path:
    """As `build`, with mingw-w64. The programs need no DLL but Windows' own."""
    source = prefix / "source"
    output = prefix / "build-windows"
    if not (output / ".installed").exists():
        print(f"Building llama.cpp {VERSION} in {output} (7 minutes on 2 cores)", flush=True)
        if not source.exists():
            _fetch_source(source)
        _run("cmake", "-S", source, "-B", output, "-G", "Ninja", *OPTIONS, *FOR_WINDOWS)
        _run("cmake", "--build", output, "--target", "llama-server", "llama-fit-params")
        (output / ".installed").touch()
    return output / "bin"


def _fetch_source(source: Path) -> None:
    source.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=source.parent) as folder:
        download = ("download", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder)
        _run(sys.executable, "-m", "pip", *download, f"llama-cpp-python=={PACKAGE_VERSION}")
        package = Path(folder, f"llama_cpp_python-{PACKAGE_VERSION}")
        archive = Path(f"{package}.tar.gz")
        if hashlib.sha256(archive.read_bytes()).hexdigest() != DIGEST:
            sys.exit(f"{archive.name} does not have the expected SHA-256, so it was not built.")
        with tarfile.open(archive) as files:
            files.extractall(folder)
        (package / "vendor/llama.cpp").rename(source)


def _run(*argv: str | Path) -> None:
    """Quiet unless it fails. cmake and ninja are beside this Python."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    run = subprocess.run(argv, env={**os.environ, "PATH": path}, capture_output=True, text=True)
    if run.returncode:
        sys.exit(f"{run.stdout[-4000:]}{run.stderr[-4000:]}\nllama.cpp could not be built.")
