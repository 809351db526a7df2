"""A llama-server that runs in a container or as another user, and all that shapes its caches.

Where swapper has its user's rights, /proc shows all. Otherwise the container engine is asked.
Everything here blocks.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from swapper.config.types import Model
from swapper.engines.container_engine import Container, ContainerEngine, parse_variables
from swapper.engines.llama import flags, gguf
from swapper.engines.llama.command import config_files, in_container, processes, resolve
from swapper.engines.llama.command.processes import Outsider
from swapper.engines.llama.flags import Flags
from swapper.engines.origin import Parts, Unseen
from swapper.engines.scripts import container_engine
from swapper.system.hashing import digest
from swapper.system.storage import stamps

# What a build keeps beside its program.
_LIBRARIES = ("libllama.so", "libmtmd.so", "libggml.so", "libggml-base.so")

Stamps = dict[PurePosixPath, object]  # of the files that exist


@dataclass(frozen=True)
class Hidden:
    model: Model
    process: Outsider | None
    engine: ContainerEngine | None
    container: Container | None

    @classmethod
    def find(cls, model: Model, name: str | None, port: int | None, slots: Path | None) -> "Hidden":
        """Find the server by its container's name, or else by its port or its folder for slots."""
        engine = _engine_of(model)
        running = engine.containers(name) if engine else []
        ours = (c for c in running if name or c.has_mounted(slots) or c.publishes(port))
        container = next(ours, None)
        process = processes.outsider(slots, None if container else port)
        return cls(model, process, engine, container)

    def server(self) -> Flags | None:
        """The server's arguments and variables, with its own paths. None if they are unknown."""
        if self.process and self.process.env is not None:
            return _as_flags(self.process.argv, self.process.env)
        if not (self.engine and self.container):
            return None
        if self._is_first_process():
            return _as_flags(self.container.argv, self.container.config.variables())
        words = self.engine.read(self.container, self._in_proc("cmdline"))
        entries = self.engine.read(self.container, self._in_proc("environ"))
        if words is None or entries is None:
            return None
        argv = tuple(words.removesuffix("\0").split("\0"))
        return _as_flags(argv, parse_variables(entries.split("\0")))

    def parts(self, loaded: str) -> Parts:
        """What shapes its caches, and the model's command doesn't show. Raises Unseen.

        `loaded` is the model's file, as the server names it.
        """
        if (server := self.server()) is None:
            raise Unseen("its server's variables")
        server = replace(server, configured=config_files.settings(self._config_texts(server)))
        in_command = self._in_command()
        settings = resolve.setting_parts(server).items()
        parts = {name: value for name, value in settings if in_command.get(name) != value}

        names = [*resolve.named_by(server), loaded]
        paths = [path for path in self._paths(names) if not self._is_in_command(path)]
        by_name = defaultdict(list)
        for path, stamp in self._stamps([*paths, *self._programs(server)]).items():
            by_name[f"the file {path.name}"].append(stamp)
        return parts | {name: digest(sorted(found, key=str)) for name, found in by_name.items()}

    # What the command shows

    def _in_command(self) -> Parts:
        run = in_container.run_of(self.model)
        words = in_container.server_words(run) if run else None
        if run is None or words is None:
            return {}
        variables = run.variables(Flags.of(self.model).env)
        return resolve.setting_parts(Flags(words, variables, None))

    def _is_in_command(self, path: PurePosixPath) -> bool:
        run = in_container.run_of(self.model)
        if run is None:
            return False
        shown = resolve.input_files(resolve.best_guess(self.model))
        return run.host_path(str(path)) in shown

    # The server's files

    def _paths(self, words: Iterable[str]) -> list[PurePosixPath]:
        """The paths that the words may name, in lists such as a.gguf:0.5,b.gguf:1 too."""
        names = (name for word in words for name in (word, *re.split(r"[,:=]", word)) if name)
        paths = (self._working_folder() / name for name in names if "\n" not in name)
        shards = (shard for path in paths for shard in gguf.shards(Path(path)))
        return list(dict.fromkeys(PurePosixPath(shard.as_posix()) for shard in shards))

    def _programs(self, server: Flags) -> list[PurePosixPath]:
        """The server's program and libraries, unless the image's digest covers them."""
        program = self._working_folder() / (server.shell_program or "")
        if self.container and not self.container.mount_of(program):
            return []
        return [program, *map(program.with_name, _LIBRARIES)]

    def _config_texts(self, server: Flags) -> list[str]:
        paths = config_files.in_container(server.env)
        paths = [path for path in paths if not self._is_in_image(path)]  # its digest covers those
        return [self._read(path) for path in self._stamps(paths)]

    def _read(self, path: PurePosixPath) -> str:
        text = None
        if here := self._on_this_machine(path):
            text = here.read_text("utf-8", "replace") if os.access(here, os.R_OK) else None
        if text is None and self.engine and self.container:
            text = self.engine.read(self.container, path)
        if text is None:
            raise Unseen(f"its file {path.name}")
        return text

    def _stamps(self, paths: Iterable[PurePosixPath]) -> Stamps:
        """Each file's size and time, without inode and change time, which a container may renew."""
        found: Stamps = {}
        to_ask = []
        for path in paths:
            if here := self._on_this_machine(path):
                if os.path.isfile(here):  # noqa: PTH113  # Path.is_file raises for a long word
                    found[path] = stamps([here])[0][:2]
            elif not (self._is_first_process() and self._is_in_image(path)):
                to_ask.append(path)
        if not to_ask:
            return found
        told = (
            self.engine.stamps(self.container, to_ask) if self.engine and self.container else None
        )
        if told is None:
            raise Unseen(f"its file {to_ask[-1].name}")
        return found | {PurePosixPath(name): stamp for name, stamp in told.items()}

    def _on_this_machine(self, path: PurePosixPath) -> Path | None:
        """Where swapper can see that file, or see that there is none."""
        if self.process and self.process.env is not None:
            return Path(f"{self.process.root}{path}")
        mount = self.container.mount_of(path) if self.container else None
        if mount is None or not mount.source:
            return None
        here = Path(mount.source, path.relative_to(mount.destination))
        # A link may lead to a path that means something else in the container.
        stays_inside = Path(os.path.realpath(here)).is_relative_to(os.path.realpath(mount.source))
        is_seen = os.access(mount.source, os.F_OK) and os.access(here.parent, os.X_OK)
        return here if stays_inside and is_seen else None

    def _is_in_image(self, path: PurePosixPath) -> bool:
        return self.container is not None and self.container.mount_of(path) is None

    def _is_first_process(self) -> bool:
        """Whether the server is its container's first process, so that no script has run there."""
        return self.container is not None and flags.server_at(self.container.argv)[0] == 0

    def _working_folder(self) -> PurePosixPath:
        if self.process and self.process.cwd:
            return PurePosixPath(self.process.cwd)
        if self.container and self._is_first_process():
            return PurePosixPath(self.container.config.working_dir or "/")
        return self._in_proc("cwd")

    def _in_proc(self, name: str) -> PurePosixPath:
        return PurePosixPath(f"/proc/{self.process.inner_pid if self.process else 1}/{name}")


def _engine_of(model: Model) -> ContainerEngine | None:
    if run := in_container.run_of(model):
        return in_container.engine_of(model, run)
    tool = container_engine(model)
    return ContainerEngine([tool], dict(model.env)) if tool else None


def _as_flags(argv: tuple[str, ...], env: dict[str, str]) -> Flags | None:
    at, start = flags.server_at(argv)
    return Flags(argv[start:], env, None, shell_program=argv[0]) if at == 0 else None
