"""Names for a command as a whole, with its program, files, environment and config.ini files.

They name learned figures, the snapshots that nodes exchange, and those that lack an `Origin`.
"""

import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from os.path import isfile
from pathlib import Path

from swapper.config.command import path_pattern
from swapper.config.types import Model
from swapper.engines.llama import flags
from swapper.engines.llama.command import program
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.gguf import shards
from swapper.system import programs
from swapper.system.hashing import checksum, digest
from swapper.system.storage import stamps

_LISTED_PATH = path_pattern(",:=")
# Files that the server writes or that can't change a cache.
_UNRELATED = flags.Flag(("--log-file", "--api-key-file", "-lcd", "--lookup-cache-dynamic"))


def settings(model: Model) -> dict[str, str]:
    """The environment that reaches llama.cpp."""
    inherited = Flags.of(model).env.items()
    ours = {k: v for k, v in inherited if k.startswith(("LLAMA_", "GGML_"))}
    return ours | dict(model.env)


def named_files(model: Model, server: Flags) -> list[Path]:
    """The program, and every existing file that its arguments or settings name."""
    unrelated = {*server.values(_UNRELATED), server.env.get("LLAMA_LOG_FILE")}
    started = (*model.cmd[:1], server.program or "")
    names = [programs.find(name, server.env) or "" for name in started]
    values = (*settings(model).values(), *server.configured.values())
    words = (*model.cmd[1:], *_without_outputs(server.words), *values)
    return files_in((word for word in words if word not in unrelated), names)


def _without_outputs(words: Sequence[str]) -> Iterator[str]:
    """A shell's words, less the files that it writes to."""
    is_tee = False
    for before, word in pairwise(("", *words)):
        is_tee = before == "tee" or (is_tee and not re.match(r"[|;&]", word))
        if not is_tee and not re.search(r">[&|]?$", before):
            yield word


def files_in(words: Iterable[str], others: Sequence[str] = ()) -> list[Path]:
    """The existing files that the words name, in lists such as a.gguf:0.5,b.gguf:1 too."""
    names = [*others, *(name for word in words for name in (word, *_LISTED_PATH.findall(word)))]
    paths = (path for name in dict.fromkeys(names) if name for path in shards(Path(name)))
    return list(filter(isfile, paths))  # Path.is_file raises for a word that is too long


def launch_identity(model: Model, written: Flags | None = None) -> str:
    """`written` is the command's flags, if they have just been inspected."""
    server = written or program.inspect(model)
    files = stamps(named_files(model, server))
    return digest(model.cmd, settings(model), files, *server.config_texts)


def local_identity(model: Model, model_path: str) -> str:
    """A hash of the command and of the file that was loaded, which -hf or a script may hide."""
    return digest(launch_identity(model), model_path, stamps(shards(Path(model_path))))


def portable_identity(model: Model, model_path: str) -> str:
    """A hash that is equal on any machine with the same settings and weights, wherever they lie.

    It reads each file once. The server's own build, from /props, stands in for its program.
    """
    server = program.inspect(model)
    binary = Path(programs.find(server.program or "", server.env) or "")
    files = {*named_files(model, server), *filter(isfile, shards(Path(model_path)))} - {binary}
    contents = {str(path): _content(path, tuple(stamps([path]))) for path in files}

    def by_content(word: str) -> str:
        for name in sorted(contents, key=len, reverse=True):
            word = word.replace(name, contents[name])
        return word

    words = [by_content(word) for word in (server.words if server.program else model.cmd)]
    variables = {name: by_content(value) for name, value in settings(model).items()}
    configured = map(by_content, server.config_texts)
    return digest(words, variables, sorted(contents.values()), *configured)


@lru_cache(maxsize=1024)
def _content(path: Path, _stamp: object) -> str:
    try:
        return checksum(path)
    except OSError:
        return secrets.token_hex()  # unreadable, so like nothing else
