"""Which files in Hugging Face's cache the user's configs name, so that they are kept. It blocks.

Each swapper notes its config in the state folder, as a pull may run while that swapper doesn't.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from swapper.config import reader
from swapper.config.command import path_pattern
from swapper.config.problems import ConfigError
from swapper.config.text import as_utf8
from swapper.config.types import Config, Model
from swapper.engines.llama.command import hub, wrapped
from swapper.engines.llama.flags import Flags
from swapper.errors import CommandError
from swapper.models import presets, walking
from swapper.system.hashing import digest
from swapper.system.storage import state_home, write_atomically

VERSION = 1
_MOST_LINKS = 40  # in a row, as in Linux
_IN_THE_CACHE = re.compile(r"(snapshots|blobs)/[0-9a-f]{40}")
_PIECE = path_pattern(r"""\s,:=;'\"""")


class Mention(msgspec.Struct, frozen=True):
    by: str  # such as 'the model "chat" in /etc/swapper/config.yaml'
    paths: tuple[str, ...]  # as written, and what they lead to; a container's may be split in two


class Note(msgspec.Struct):
    source: str  # the config's file or folder, or else a model's file that is served
    file: str | None
    config_dir: str | None
    mentions: list[Mention]  # as that swapper last saw them, with its variables and from its folder
    version: int = VERSION

    def store(self) -> None:
        """Raises OSError, or UnicodeError for a path that is not UTF-8."""
        _folder().mkdir(parents=True, exist_ok=True)
        path = _folder() / f"{digest(self.source)}.json"
        write_atomically(path, msgspec.json.encode(self))


def at_path(path: Path) -> list[Mention]:
    """Of a file that is served by its path, and may lie in the cache or lead into it."""
    return _in_words(f"the served path {path}", [str(path)])


def in_config(config: Config, source: str, *, with_downloads: bool = False) -> list[Mention]:
    """`with_downloads` adds the files that a command would fetch, and finds in the cache now."""
    found = _in_words(f"`discovered` in {source}", config.discovered.args)
    for name, model in config.models.items():
        words = [*model.args, *(value for _, value in model.env)]
        if model.cmd:
            words += _command_words(model, with_downloads)
        found += _in_words(f'the model "{name}" in {source}', words)
    return found


def _command_words(model: Model, with_downloads: bool) -> list[str]:
    words = list(model.cmd)
    if process := wrapped.recall(model):
        words += process.flags().words
    if with_downloads:
        words += hub.with_files(Flags.of(model)).words
    return words


def _in_words(by: str, words: Iterable[str]) -> list[Mention]:
    """One if they name anything in the cache. It has only paths, as other words may be secret."""
    paths = []
    for word in map(_with_slashes, words):
        pieces = _PIECE.findall(word)
        paths += pieces
        for piece in dict.fromkeys([word, *pieces]):
            if "/" in piece or piece.endswith(".gguf"):
                paths += _steps(piece)
    kept = [path for path in paths if _IN_THE_CACHE.search(path) or path.endswith(".gguf")]
    if not any(map(_IN_THE_CACHE.search, kept)):
        return []
    return [Mention(by, tuple(dict.fromkeys(kept)))]


def _with_slashes(word: str) -> str:
    """In a config's text, Windows' separators may be doubled. A network path begins with two."""
    single = word[:1] + word[1:].replace(os.sep * 2, os.sep)
    return single.replace(os.sep, "/")


def _steps(written: str) -> Iterator[str]:
    """The path and each link on the way to its file, as far as they exist."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):  # it is no link, or no path
        path = Path(written).expanduser()
        for _ in range(_MOST_LINKS):
            path = walking.real(path.parent) / path.name
            path.lstat()
            yield path.as_posix()
            path = path.parent / path.readlink()


def gather(files: Sequence[Path] = ()) -> list[Mention]:
    """Those of these configs, and of all that have been served. Raises CommandError."""
    found = [mention for file in files for mention in _as_it_is_now(file, None)]
    for note in _notes():
        if walking.is_gone(Path(note.source)):
            continue
        found += note.mentions
        if note.file or note.config_dir:
            found += _as_it_is_now(_path_of(note.file), _path_of(note.config_dir))
        else:
            found += at_path(Path(note.source))
    return found


def _path_of(text: str | None) -> Path | None:
    return Path(text) if text else None


def _as_it_is_now(file: Path | None, config_dir: Path | None) -> list[Mention]:
    source = str((file or config_dir or Path()).absolute())
    with contextlib.suppress(ConfigError, OSError):
        if file and file.suffix.lower() == ".ini":
            draft = presets.read(file)
        else:
            draft = reader.read_draft(file, os.environ, config_dir)
        return in_config(draft.config, source, with_downloads=True)
    # It has a mistake, or needs a variable that only its server has. Its text still has its paths.
    with contextlib.suppress(OSError):
        paths = reader.config_files(file, config_dir)
        texts = [as_utf8(path.read_bytes()).decode(errors="replace") for path in paths]
        return _in_words(source, " ".join(texts).split())
    return []


def _folder() -> Path:
    return state_home() / "named-files"


def _notes() -> Iterator[Note]:
    try:
        paths = [] if walking.is_gone(_folder()) else sorted(_folder().iterdir())
        for path in (path for path in paths if path.suffix == ".json"):
            with contextlib.suppress(ValueError):
                yield msgspec.json.decode(path.read_bytes(), type=Note)
    except OSError as error:
        cause = f"Can't read {error.filename} ({error.strerror}), which says what configs need"
        raise CommandError(f"{cause}. Nothing is deleted until that is corrected.") from None
