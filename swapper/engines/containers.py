"""Reading a `docker run` or `podman run` command, and adding options to it."""

import contextlib
import re
import secrets
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from os.path import expandvars
from pathlib import Path, PurePosixPath

from swapper.config.command import path_pattern, shell_script
from swapper.system.process import Command
from swapper.system.shell import program_name

TOOLS = ("docker", "podman")
_RUN_IN_SCRIPT = re.compile(r"\b(?:docker|podman)\s(?:[^;&|\n]*?\s)??run(?=\s)")
# Every other option of `run` takes a value.
_SWITCH = re.compile(
    r"-[diPqt]+|--(detach|disable-content-trust|env-host|http-proxy|init|interactive|no-healthcheck"
    r"|no-hostname|no-hosts|oom-kill-disable|passwd|privileged|publish-all|quiet|read-only"
    r"|read-only-tmpfs|replace|rm|rmi|rootfs|sig-proxy|tls-verify|tty|unsetenv-all|use-api-socket)"
)
_VOLUME_PART = path_pattern(":")
_DRIVE_AS_FOLDER = re.compile(r"//[A-Za-z]/")  # Docker Desktop's spelling, which only it can follow
_ADDRESSES = ("DOCKER_HOST", "CONTAINER_HOST")
_REMOTE = re.compile(r"(-H|--host|--url)\b.*|-c|--context.*|--connection.*|-r|--remote")


@dataclass(frozen=True)
class ContainerRun:
    tool: tuple[str, ...]  # the words before `run`, such as `sudo docker`
    options: tuple[tuple[str, str], ...]
    image: str
    args: tuple[str, ...]
    run_at: int  # the word of the command that is `run`, or the shell's script that holds it
    is_in_script: bool = False

    @property
    def argv(self) -> tuple[str, ...]:
        """The container's own command, less the entry point that its image may have."""
        entrypoint = self.value("--entrypoint")
        return (entrypoint, *self.args) if entrypoint else self.args

    def values(self, *names: str) -> list[str]:
        return [value for name, value in self.options if name in names]

    def value(self, *names: str) -> str | None:
        return next(reversed(self.values(*names)), None)

    def is_remote(self, env: Mapping[str, str]) -> bool:
        """Whether the container may run on another machine, and so mount that one's folders."""
        at = next(at for at, word in enumerate(self.tool) if program_name(word) in TOOLS)
        address = " ".join((*self.tool[at:], *filter(None, map(env.get, _ADDRESSES))))
        is_named = any(map(_REMOTE.fullmatch, self.tool[at:])) or "://" in address
        return is_named and not ("unix://" in address or "npipe://" in address)

    def variables(self, outside: Mapping[str, str]) -> dict[str, str]:
        """The variables that the command sets in the container. It reads `--env-file`."""
        entries: list[str] = []
        for path in self.values("--env-file"):
            with contextlib.suppress(OSError, ValueError):
                entries += Path(path).read_text(encoding="utf-8-sig").splitlines()
        pairs = (entry.strip().partition("=") for entry in (*entries, *self.values("-e", "--env")))
        return {n: v if has else outside[n] for n, has, v in pairs if has or n in outside}

    def host_path(self, path: str) -> Path | None:
        """Where a path in the container is on this machine, if a mounted folder tells."""
        inside = PurePosixPath(self.value("-w", "--workdir") or "/", path)
        mounts = [mount for mount in self._mounts() if inside.is_relative_to(mount[1])]
        source, target = max(mounts, key=lambda mount: len(mount[1]), default=("", ""))
        if not (source.startswith(".") or Path(source).is_absolute()):  # it is a named volume
            return None
        if _DRIVE_AS_FOLDER.match(source):
            return None
        return Path(source, inside.relative_to(target)).absolute()

    def _mounts(self) -> Iterator[tuple[str, str]]:
        for volume in self.values("-v", "--volume"):
            source, *rest = _VOLUME_PART.findall(volume) or [""]
            yield (source, rest[0]) if rest else ("", source)
        for mount in self.values("--mount"):
            fields = dict(field.partition("=")[::2] for field in mount.split(","))
            if target := fields.get("target") or fields.get("dst") or fields.get("destination"):
                yield fields.get("source") or fields.get("src") or "", target

    def gpus(self) -> str | None:
        """The NVIDIA GPUs that it is limited to, as CUDA_VISIBLE_DEVICES would list them."""
        given = " ".join(self.values("--gpus", "--device"))
        named = re.findall(r"(?:device|nvidia\.com/gpu)=((?:\d+|GPU-[\w-]+)(?:,\d+)*)", given)
        return ",".join(named) or None

    def with_options(self, argv: Sequence[str], options: Sequence[str]) -> list[str]:
        """The command with more options for `run`. They come first, so that its own win."""
        before = argv[: self.run_at]
        word = argv[self.run_at]
        after = argv[self.run_at + 1 :]
        if not self.is_in_script:
            return [*before, word, *options, *after]
        script = _RUN_IN_SCRIPT.sub(lambda run: f"{run[0]} {shlex.join(options)}", word, count=1)
        return [*before, script, *after]


def read(argv: Sequence[str]) -> ContainerRun | None:
    """The container of a command that runs just one, directly or through `sh -c`."""
    if (whole := shell_script(argv)) is None:
        return _read_words(argv, None)
    runs = list(_RUN_IN_SCRIPT.finditer(whole))
    if len(runs) != 1:
        return None
    before = whole[: runs[0].start()]
    script = whole[runs[0].start() :].replace("\\\n", " ")
    lexer = shlex.shlex(script, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words = ["sudo"] if before.split()[-1:] == ["sudo"] else []
    with contextlib.suppress(ValueError):  # the shell will refuse it too
        for word in lexer:
            if word and not word.strip("();<>|&"):
                break
            words.append(expandvars(re.sub("^~/", "$HOME/", word)))
    return _read_words(words, 2)


def can_mount(folder: Path) -> bool:
    """A volume's path can't hold a colon, apart from its drive's."""
    return _VOLUME_PART.fullmatch(str(folder)) is not None


def name_for(command: Command) -> str:
    """The name that a command gives its container, or else a new one."""
    run = read(command.argv)
    return (run and run.value("--name")) or f"swapper-{secrets.token_hex(6)}"


def killable(command: Command, name: str) -> Command:
    """The command with a name for its container, as no signal to its client would end that."""
    run = read(command.argv)
    if run is None:
        return command
    argv = command.argv
    if run.value("--name") is None:
        argv = run.with_options(argv, ["--name", name])
    return replace(command, argv=argv, kill_argv=[*run.tool, "kill", name])


def _read_words(argv: Sequence[str], script_at: int | None) -> ContainerRun | None:
    tool_at = next((at for at, word in enumerate(argv) if program_name(word) in TOOLS), len(argv))
    if "run" not in argv[tool_at:]:
        return None
    run_at = argv.index("run", tool_at)
    if {"ssh", "wsl", "compose", "exec", "model"} & {program_name(word) for word in argv[:run_at]}:
        return None
    options: list[tuple[str, str]] = []
    rest = iter(argv[run_at + 1 :])
    for word in rest:
        if not word.startswith("-"):
            tool = tuple(word for word in argv[:run_at] if word != "container")
            where = run_at if script_at is None else script_at
            return ContainerRun(tool, tuple(options), word, tuple(rest), where, bool(script_at))
        if _SWITCH.fullmatch(word):
            options.append((word, ""))
        elif word.startswith("--"):
            name, has_value, value = word.partition("=")
            options.append((name, value if has_value else next(rest, "")))
        else:  # such as `-p 80:80`, `-p80:80` or `-itp 80:80`
            letters = word[1:].lstrip("diPqt")
            options.append((f"-{letters[:1]}", letters[1:].lstrip("=") or next(rest, "")))
    return None
