"""The manifests in Ollama's store, which say what files each model is made of. It blocks.

Since its 0.40 series, Ollama writes them in a second tree, whose entries win over the first one's.
An entry there may be a list, with a manifest for each of the programs that can run the model.
"""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

import msgspec

from swapper.models import walking

OLD_TREE = "manifests"
NEW_TREE = "manifests-v2"
DEFAULT_HOST = "registry.ollama.ai"
_DEFAULT_HOST_IN_NEW_TREE = "ollama.com"
_OWN_RUNNER = "llamacpp"  # whose files are in llama.cpp's own format
_DIGEST = re.compile(r"sha256[:-][0-9a-fA-F]{64}")

Place = tuple[str, ...]  # a host, a namespace, a model and a tag, as the old tree has them


class Layer(msgspec.Struct, rename="camel"):
    media_type: str = ""
    digest: str = ""
    size: int = 0
    made_from: str = msgspec.field(default="", name="from")


class Manifest(msgspec.Struct):
    """Of one model. It may also be a list of them, or a list's reference to one."""

    config: Layer | None = None
    layers: list[Layer] | None = None
    manifests: "list[Manifest] | None" = None
    digest: str = ""
    runner: str = ""


@dataclass(frozen=True)
class Stored:
    """One manifest, with the store that holds its files."""

    root: Path
    manifest: Manifest

    def layers(self, kind: str) -> list[Layer]:
        return [
            layer
            for layer in self.manifest.layers or ()
            if layer.media_type.rpartition(".")[2] == kind and _DIGEST.fullmatch(layer.digest)
        ]

    def files(self, kind: str) -> list[Path]:
        return [_blob(self.root, layer.digest) for layer in self.layers(kind)]

    def text(self, kind: str) -> str:
        """That of the last layer of this kind, if there is one. Raises OSError."""
        files = self.files(kind)
        return files[-1].read_bytes().decode(errors="replace") if files else ""

    def config(self) -> bytes:
        """Raises OSError."""
        digest = self.manifest.config.digest if self.manifest.config else ""
        return _blob(self.root, digest).read_bytes() if _DIGEST.fullmatch(digest) else b"{}"

    @property
    def size(self) -> int:
        layers = [*(self.manifest.layers or ()), self.manifest.config or Layer()]
        return sum(layer.size for layer in layers)


@dataclass(frozen=True)
class Entry:
    """What a name in the store leads to."""

    digest: str
    modified_at: float
    choices: list[Stored]  # those that are on this machine, and the best for llama.cpp first


def entries(root: Path, notes: list[str]) -> dict[Place, Path]:
    found = {path.parts[-4:]: path for path in walking.at_depth(root / OLD_TREE, 4, notes)}
    for path in walking.at_depth(root / NEW_TREE, 4, notes):
        host, *rest = path.parts[-4:]
        if host == _DEFAULT_HOST_IN_NEW_TREE:
            host = DEFAULT_HOST
        if not walking.is_gone(path):  # an older Ollama deletes the file that it links to
            found[host.replace("%3A", ":"), *rest] = path
    return dict(sorted(found.items()))


def read(path: Path) -> Entry:
    """Raises OSError or msgspec.DecodeError."""
    root = path.parents[4]
    data = path.read_bytes()
    manifest = msgspec.json.decode(data, type=Manifest)
    children = sorted(manifest.manifests or [manifest], key=lambda one: one.runner != _OWN_RUNNER)
    choices = []
    for child in children:
        if child.layers or not _DIGEST.fullmatch(child.digest):
            choices.append(Stored(root, child))
        elif not walking.is_gone(file := _blob(root, child.digest)):
            choices.append(Stored(root, msgspec.json.decode(file.read_bytes(), type=Manifest)))
    return Entry(hashlib.sha256(data).hexdigest(), path.lstat().st_mtime, choices)


def _blob(root: Path, digest: str) -> Path:
    return root / "blobs" / digest.replace(":", "-")
