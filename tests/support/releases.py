"""llama.cpp's releases, as its release workflow makes them and GitHub's API lists them.

Each build's llama-server is a script. It acts on the machine that these variables describe, and
hands everything but `--list-devices` to the real program:

FAKE_GLIBC      the minor version of the C library
FAKE_LIBRARIES  the system's libraries
FAKE_CUDA, FAKE_VULKAN, FAKE_HIP, FAKE_METAL
                the lines that this backend would list
"""

import json
import shlex
import shutil

from tests.support.file_server import FileServer
from tests.support.hub import sha256
from tests.support.newcomer import archive

_KINDS = """
    macos-arm64 macos-x64 android-arm64 linux-arm64-snapdragon ubuntu-x64 ubuntu-arm64
    ubuntu-s390x ubuntu-26.04-s390x ubuntu-zdnn-s390x ubuntu-vulkan-x64 ubuntu-vulkan-arm64
    ubuntu-cuda-12.8-x64 ubuntu-cuda-13.5-x64 ubuntu-cuda-13.5-arm64 ubuntu-rocm-10.0-x64
    ubuntu-sycl-fp16-x64 ubuntu-sycl-fp32-x64 ubuntu-openvino-2026.4.1-x64
"""
KINDS = _KINDS.split()
_FROM_UBUNTU_22_04 = ("ubuntu-x64", "ubuntu-vulkan-x64")
_BACKENDS = {  # its name in the library's, and what that is linked to
    "cuda": ("cuda", "libcudart.so libcuda.so.1"),
    "vulkan": ("vulkan", "libvulkan.so.1"),
    "rocm": ("hip", "libamdhip64.so"),
    "macos-arm64": ("metal", ""),
}
_SCRIPT = """#!/bin/sh
if [ "${{FAKE_GLIBC:-39}}" -lt {glibc} ]; then
    echo "$0: /lib/libc.so.6: version \\`GLIBC_2.{glibc}' not found (required by $0)" >&2
    exit 1
fi
[ "$*" = --list-devices ] || exec {real} "$@"
[ -z "$FAKE_ASKED" ] || echo asked >> "$FAKE_ASKED"
devices=$FAKE_{backend}
for library in {needs}; do
    case " $FAKE_LIBRARIES " in *" $library "*) continue; esac
    [ -e "${{0%/*}}/$library" ] && continue
    devices=
    [ -z "$GGML_BACKEND_PATH" ] || echo "load_backend: failed to load $GGML_BACKEND_PATH:" \\
        "$library: cannot open shared object file: No such file or directory" >&2
    break
done
[ "${{CUDA_VISIBLE_DEVICES-0}}" ] || devices=
echo "Available devices:"
echo "${{devices:-  (none)}}"
"""


def listed(name, description, mib):
    """A line of common_print_available_devices."""
    return f"  {name}: {description} ({mib} MiB, {mib * 9 // 10} MiB free)"


def files_of(kind):
    backend, needs = next((b for word, b in _BACKENDS.items() if word in kind), ("cpu", ""))
    is_old_enough = kind in _FROM_UBUNTU_22_04 or kind.startswith("macos")
    script = _SCRIPT.format(
        glibc=34 if is_old_enough else 38,
        real=shlex.quote(shutil.which("llama-server")),
        backend=backend.upper(),
        needs=needs,
    )
    return {"llama-server": script.encode(), f"libggml-{backend}.so": b""}


class Releases(FileServer):
    def publish(self, tag, *, names_it=True):
        """A nightly release, and then a numbered one."""
        files = {f"llama-{tag}-ui.tar.gz": b"", f"llama-{tag}-bin-win-cpu-x64.zip": b""}
        for kind in KINDS:
            name = f"llama-{tag}-bin-{kind}"
            files[f"{name}.tar.gz"] = archive(f"llama-{tag}", files_of(kind))
            if "cuda" in kind:
                files[f"cudart-{name}.tar.gz"] = archive(f"cudart-{name}", {"libcudart.so": b""})
        nightly = self._release(tag, files) | {"prerelease": True}
        pointer = {"nightly-tag.txt": f"{tag}\n".encode()} if names_it else {}
        numbered = self._release("v1.0.0", pointer) | {"prerelease": False}
        pages = {f"/tags/{tag}": nightly, "/latest": numbered, "": [numbered, nightly]}
        self.files |= {f"/releases{path}": json.dumps(p).encode() for path, p in pages.items()}

    def _release(self, tag, files):
        assets = []
        for name, content in files.items():
            self.files[f"/storage/{name}"] = content
            self.moved[f"/download/{tag}/{name}"] = f"/storage/{name}?signature=secret"
            url = f"{self.url}/download/{tag}/{name}"
            facts = {"size": len(content), "digest": f"sha256:{sha256(content)}"}
            assets.append({"name": name, "state": "uploaded", "browser_download_url": url, **facts})
        return {"tag_name": tag, "assets": assets}

    def take_fetched(self):
        """The archives that have been fetched since the last call."""
        paths = [path for path, _ in self.requests if path.startswith("/storage/")]
        self.requests.clear()
        return [
            path.removeprefix("/storage/").removesuffix(".tar.gz")
            for path in paths
            if ".tar" in path
        ]
