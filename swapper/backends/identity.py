"""A name for everything that shapes a KV cache.

llama-server restores any file of the right shape, and then answers wrongly. So a snapshot is used
only by a server with the same program, files, flags and environment.
"""

import re
import secrets
import shutil
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from swapper.backends import flags
from swapper.backends.flags import Flags
from swapper.backends.gguf import shards
from swapper.backends.storage import checksum, stamps
from swapper.config.types import Model

# Files that the server writes or that can't change a cache.
_UNRELATED = flags.Flag(("--log-file", "--api-key-file", "-lcd", "--lookup-cache-dynamic"))


def digest(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(parts, order="sorted"))


def command_key(model: Model) -> str:
    """The same for the same command, whatever its port and the state of its files."""
    return digest(model.cmd, model.env)[:16]


def settings(model: Model) -> dict[str, str]:
    """The environment that reaches llama.cpp."""
    inherited = Flags.of(model).env.items()
    ours = {k: v for k, v in inherited if k.startswith(("LLAMA_", "GGML_"))}
    return ours | dict(model.env)


def named_files(model: Model) -> list[Path]:
    """The program, and every existing file that its arguments or settings name."""
    server = Flags.of(model)
    unrelated = {*server.values(_UNRELATED), server.env.get("LLAMA_LOG_FILE")}
    programs = (*model.cmd[:1], server.program or "")
    names = [shutil.which(program, path=server.env.get("PATH")) or "" for program in programs]
    for word in (*model.cmd[1:], *server.words, *settings(model).values()):
        if word not in unrelated:  # lists such as a.gguf:0.5,b.gguf:1 too
            names += [word, *re.split(r"[,:=]", word)]
    paths = (path for name in dict.fromkeys(names) if name for path in shards(Path(name)))
    return [path for path in paths if _is_file(path)]


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # an argument that is too long to be a name
        return False


def launch_identity(model: Model) -> str:
    return digest(model.cmd, settings(model), stamps(named_files(model)))


def local_identity(model: Model, model_path: str) -> str:
    """`model_path` is what the server says it has loaded, which -hf or a script may hide."""
    return digest(launch_identity(model), model_path, stamps(shards(Path(model_path))))


def portable_identity(model: Model, model_path: str) -> str:
    """The same on any machine with the same settings and weights, wherever its files are.

    It reads each file once. The server's own build, from /props, stands in for its program.
    """
    server = Flags.of(model)
    program = shutil.which(server.program or "", path=server.env.get("PATH"))
    files = {*named_files(model), *filter(_is_file, shards(Path(model_path)))} - {
        Path(program or "")
    }
    contents = {str(path): _content(path, tuple(stamps([path]))) for path in files}

    def by_content(word: str) -> str:
        for name in sorted(contents, key=len, reverse=True):
            word = word.replace(name, contents[name])
        return word

    words = [by_content(word) for word in (server.words if server.program else model.cmd)]
    return digest(
        words, {k: by_content(v) for k, v in settings(model).items()}, sorted(contents.values())
    )


@lru_cache(maxsize=1024)
def _content(path: Path, _stamp: object) -> str:
    try:
        return checksum(path)
    except OSError:
        return secrets.token_hex()  # unreadable, so like nothing else
