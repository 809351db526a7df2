"""What Docker or podman tells of a running container, and of an image. It blocks."""

import os
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import msgspec

TIMEOUT = 20


class _Part(msgspec.Struct, rename="pascal"):
    """A part of the JSON that `inspect` prints."""


class _Config(_Part):
    env: list[str] | None = None
    working_dir: str = ""

    def variables(self) -> dict[str, str]:
        return parse_variables(self.env or ())


class _Image(_Part):
    config: _Config


class Mount(_Part):
    source: str = ""
    destination: str = ""


class _Binding(_Part):
    host_port: str = ""


class _Network(_Part):
    ports: dict[str, list[_Binding] | None] | None = None


class Container(_Part):
    id: str
    image: str  # its digest, which changes when the same tag is pulled or built again
    path: str
    config: _Config
    args: list[str] | None = None
    mounts: list[Mount] | None = None
    network_settings: _Network | None = None

    @property
    def argv(self) -> tuple[str, ...]:
        """The arguments of the first process, less the program that `--init` puts before them."""
        words = (self.path, *(self.args or ()))
        has_init = self.path.endswith("-init") and words[1:2] == ("--",)
        return words[2:] if has_init else words

    def publishes(self, port: int | None) -> bool:
        ports = self.network_settings.ports if self.network_settings else None
        bindings = (binding for listed in (ports or {}).values() for binding in listed or ())
        return any(binding.host_port == str(port) for binding in bindings)

    def has_mounted(self, folder: Path | None) -> bool:
        return any(mount.source == str(folder) for mount in self.mounts or ())

    def mount_of(self, path: PurePosixPath) -> Mount | None:
        """The innermost mount that holds the path."""
        holding = (mount for mount in self.mounts or () if path.is_relative_to(mount.destination))
        return max(holding, key=lambda mount: len(mount.destination), default=None)


@dataclass(frozen=True)
class ContainerEngine:
    tool: Sequence[str]  # such as `sudo docker`
    env: Mapping[str, str]  # added to swapper's own

    def containers(self, name: str | None) -> list[Container]:
        """The container with this name, or with no name all that are running."""
        names = [name] if name else self._run("ps", "--quiet").stdout.decode().split()
        if not names:
            return []
        try:
            answer = self._run("container", "inspect", *names).stdout
            return msgspec.json.decode(answer, type=list[Container])
        except ValueError:
            return []

    def variables_of_image(self, image: str) -> dict[str, str] | None:
        """The variables that an image sets. None if it has yet to be pulled."""
        try:
            answer = self._run("image", "inspect", image).stdout
            (found,) = msgspec.json.decode(answer, type=list[_Image])
        except ValueError:
            return None
        return found.config.variables()

    def read(self, container: Container, path: PurePosixPath) -> str | None:
        """The text of a file in the container. None if it has no such file, or no `cat`."""
        run = self._run("exec", container.id, "cat", str(path))
        return None if run.returncode else os.fsdecode(run.stdout)

    def stamps(self, container: Container, paths: Iterable[PurePosixPath]) -> dict[str, str] | None:
        """The size and time of each path that is a file. None if the container has no `stat`."""
        describe = ["stat", "-L", "-c", "%f|%s %y|%n"]  # %f is the mode, and 8 marks a file
        run = self._run("exec", container.id, *describe, "/", *map(str, paths))
        rows = [line.split("|", 2) for line in os.fsdecode(run.stdout).splitlines()]
        if not rows or rows[0][-1] != "/":  # which every container has
            return None
        return {row[2]: row[1] for row in rows if len(row) == 3 and row[0].startswith("8")}

    def _run(self, *words: str) -> subprocess.CompletedProcess[bytes]:
        argv = [*self.tool, *words]
        try:
            return subprocess.run(
                argv,
                env={**os.environ, **self.env},
                input=b"",
                capture_output=True,
                timeout=TIMEOUT,
                start_new_session=True,  # so that sudo can't ask for a password
            )
        except (OSError, subprocess.SubprocessError):
            return subprocess.CompletedProcess(argv, 1, b"", b"")


def parse_variables(entries: Iterable[str]) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in entries)
    return {name: value for name, _, value in pairs if name}
