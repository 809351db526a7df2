"""A user's home with nothing in it, and the stores of other programs to fill it with."""

import io
import json
import os
import shlex
import shutil
import subprocess
import tarfile
from pathlib import Path

import huggingface_hub

from tests.support.disks import UNPRIVILEGED
from tests.support.forking import Forked
from tests.support.hub import REPOSITORY, Hub, sha256
from tests.support.servers import MODELS, free_port, run_cli

NO_CONFIG = ["serve", "--listen", "127.0.0.1:0"]


def gguf(name, padding=0):
    """llama.cpp ignores what follows the last tensor."""
    return (MODELS / f"{name}.gguf").read_bytes() + bytes(padding)


def archive(folder, files):
    """As llama.cpp packs a build."""
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as packed:
        for name, content in files.items():
            info = tarfile.TarInfo(f"{folder}/{name}")
            info.size, info.mode = len(content), 0o755
            packed.addfile(info, io.BytesIO(content))
    return data.getvalue()


def engine_script():
    """A stand-in for the program in a release, which runs the one under test."""
    return f'#!/bin/sh\nexec {shlex.quote(shutil.which("llama-server"))} "$@"\n'.encode()


def deny(path):
    """Takes every right to it from an ordinary user, and checks that that holds."""
    path.chmod(0)
    assert subprocess.run([*UNPRIVILEGED, "test", "-r", path]).returncode == 1


class Newcomer:
    def __init__(self, home):
        home.mkdir()
        self.home, self.hub = home, Hub({"README.md": b"Hello", "tiny-Q8_0.gguf": gguf("tiny-a")})
        self.cache, self.ollama = home / ".cache/huggingface/hub", home / "ollama"
        places = {
            "CACHE": ".cache",
            "STATE": ".local/state",
            "CONFIG": ".config",
            "DATA": ".local/share",
        }
        self.env = {f"XDG_{kind}_HOME": str(home / place) for kind, place in places.items()} | {
            "HOME": str(home),
            "HF_ENDPOINT": self.hub.url.rstrip("/"),
            "OLLAMA_MODELS": str(self.ollama),
            "SWAPPER_RELEASES_URL": f"{self.hub.url}releases",
            "SWAPPER_URL": f"http://127.0.0.1:{free_port()}",
            "LLAMA_ARG_N_PREDICT": "8",  # tiny models never stop by themselves
        }

    def cli(self, *args, input="", **env):
        return run_cli(*args, input=input, env={**os.environ, **self.env, **env}, cwd=self.home)

    def begin(self, *args):
        """A command that runs until its `with` block is left."""
        return Forked(args, os.environ | self.env, self.home)

    def unprivileged_cli(self, *args):
        return run_cli(*args, env=os.environ | self.env, cwd=self.home, prefix=UNPRIVILEGED)

    def hf_download(self, name=None, revision=None):
        """One file or all, by the library that `hf download` calls. Returns the path."""
        endpoint = self.env["HF_ENDPOINT"]
        options = {"revision": revision, "cache_dir": self.cache, "endpoint": endpoint}
        if name is None:
            return Path(huggingface_hub.snapshot_download(REPOSITORY, token=False, **options))
        return Path(huggingface_hub.hf_hub_download(REPOSITORY, name, token=False, **options))

    def serve(self, serve, models=None, **config):
        """With no config at all, if none is given."""
        swapper = (
            serve(models, env=self.env, **config)
            if models or config
            else serve(args=NO_CONFIG, env=self.env)
        )
        self.env["SWAPPER_URL"] = swapper.url
        return swapper

    def put(self, path, content):
        (path := self.home / path).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path

    def put_in_hub_cache(self, repository, files, cache=".cache/huggingface/hub"):
        folder = f"{cache}/models--{repository.replace('/', '--')}"
        for name, content in files.items():
            blob = self.put(f"{folder}/blobs/{sha256(content)}", content)
            (link := self.home / folder / "snapshots" / ("c" * 40) / name).parent.mkdir(
                parents=True, exist_ok=True
            )
            link.symlink_to(blob)

    def put_in_ollama(self, name, **layers):
        for content in layers.values():
            self.put(f"ollama/blobs/sha256-{sha256(content)}", content)
        kinds = {
            f"application/vnd.ollama.image.{kind}": content for kind, content in layers.items()
        }
        listed = [
            {"mediaType": kind, "digest": f"sha256:{sha256(data)}"} for kind, data in kinds.items()
        ]
        self.put(f"ollama/manifests/{name}", json.dumps({"layers": listed}).encode())
