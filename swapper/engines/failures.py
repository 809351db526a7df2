"""Why a child died, from its exit code and its output."""

import re
import signal
from collections.abc import Mapping
from dataclasses import dataclass

from swapper.system import programs

OUT_OF_MEMORY = re.compile(
    r"failed to allocate|unable to allocate|out of memory|OutOf(Device|Host)Memory|bad_alloc"
    r"|cannot allocate memory|insufficient memory|MemoryError",
    re.IGNORECASE,
)
NO_COMMAND = "it has no `cmd` in the config. Add one."
IN_THE_BACKGROUND = (
    "A command must keep running for as long as its server does. If it starts that in the "
    "background, remove the `&`, `nohup` or `-d`, or end the script with `wait`."
)
LONGEST_DEBUGGER_OUTPUT = 400  # lines besides the stack's frames; gdb prints one for each thread
ACCESS_VIOLATION = 0xC0000005
_SIGKILL = 9  # Windows has none, but a container or WSL there does
_RUNTIME = (
    "keep the DLLs that came with it in its folder, and install Microsoft's Visual C++ runtime: "
    "`winget install Microsoft.VCRedist.2015+.x64`, or `.arm64`"
)
# The exit codes by which Windows says that a program can't run here, whatever it has printed.
CANNOT_RUN_ON_WINDOWS = {
    0xC000001D: "it uses instructions that this processor lacks; use another build",
    0xC000007B: f"a DLL is damaged, or is for another processor; {_RUNTIME}",
    0xC0000135: f"a DLL is missing; {_RUNTIME}",
    0xC0000139: f"a DLL is of another version; {_RUNTIME}",
    0xC0000142: f"a DLL could not start; {_RUNTIME}",
}
# The exit codes with which Windows ends a program, which has mostly printed nothing about it.
_WINDOWS_CRASHES = {
    **CANNOT_RUN_ON_WINDOWS,
    ACCESS_VIOLATION: "an access violation",
    0xC0000006: "a mapped file could not be read",
    0xC0000017: "out of memory",
    0xC00000FD: "a stack overflow",
    0xC000012D: "out of memory. Enlarge the paging file",
    0xC000013A: "Ctrl-C",
    0xC0000374: "a damaged heap",
    0xC0000409: "it aborted",
    0xE06D7363: "an uncaught C++ exception",
}
# llama.cpp goes on after these.
_HARMLESS_SHORTAGE = re.compile(r"pinned memory|mlock|munlock|madvise", re.IGNORECASE)
_ANY_ERROR = re.compile(r"error|failed|fatal|abort|assert", re.IGNORECASE)
# The line of a failed assertion or an abort starts with its place in the source, or with the
# program's name and that. C++ gives an uncaught exception's text after "what():".
_FATAL = re.compile(r"(\S+: )?\S+\.(c|cc|cpp|cu|cuh|h|hpp|m):\d+: |what\(\): ")
# As gdb and glibc print them. Their functions' names often hold words such as "abort".
_STACK_FRAME = re.compile(r"#\d+ +(0x[0-9a-f]+ in |\S+ \()|\S+\(\S*\) ?\[0x[0-9a-f]+\]$")
_LOG_PREFIX = re.compile(r"\x1b\[[0-9;]*m|^[\d.]{8,} [A-Z] ")


@dataclass(frozen=True)
class OutOfMemory:
    """The server has said that it ran out of memory."""

    on_host: bool | None  # in RAM, and not on a GPU. None if it didn't say


@dataclass(frozen=True)
class Killed:
    """The server has died without a word, as by the SIGKILL with which the kernel frees RAM."""


@dataclass(frozen=True)
class PortTaken:
    """Another program took the port between swapper's choice of it and the server's start."""


@dataclass(frozen=True)
class MountRefused:
    """A container engine has refused the RAM tier's folder, as Docker Desktop does."""


@dataclass(frozen=True)
class TranslationRefused:
    """The server can't use the chat template that swapper has made of Ollama's TEMPLATE."""

    fix: str


Cause = OutOfMemory | Killed | MountRefused | PortTaken | TranslationRefused


def shortage_in(output: str, exit_code: int | None) -> OutOfMemory | Killed | None:
    """Whether a load has failed for want of memory, or may have."""
    lines = (line for line in output.splitlines() if not _is_harmless(line))
    said = " ".join(filter(OUT_OF_MEMORY.search, lines))
    if re.search(r"cuda(?!_Host)|rocm|hipMalloc|vulkan|OutOfDevice", said, re.IGNORECASE):
        return OutOfMemory(on_host=False)
    if said:
        return OutOfMemory(on_host=True if "CPU" in said else None)
    # A shell, or a container's client, passes a signal on as 128 and its number.
    return Killed() if exit_code in (-_SIGKILL, 128 + _SIGKILL) else None


def _is_harmless(line: str) -> bool:
    return bool(OUT_OF_MEMORY.search(line) and _HARMLESS_SHORTAGE.search(line))


def describe_exit(code: int) -> str:
    if code in _WINDOWS_CRASHES:
        return f"crashed with code 0x{code:X} ({_WINDOWS_CRASHES[code]})"
    if code >= 1 << 31:  # Windows' documents give these in hexadecimal
        return f"exited with code 0x{code:X}"
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"


def explain(output: str, known: Mapping[str, str]) -> str:
    """A sentence or two on the likeliest cause. `known` has advice by the pattern of a line."""
    lines = [_LOG_PREFIX.sub("", line).strip()[:400] for line in output.splitlines()]
    lines = [
        line for line in lines if line and not (_is_harmless(line) or _STACK_FRAME.match(line))
    ]
    for pattern, advice in known.items():  # the telling line is seldom the last one
        if line := next((line for line in lines if re.search(pattern, line, re.I)), None):
            return f"It said: {line.rstrip('.')}. {advice}."
    if not lines:
        return "It printed nothing."
    return f"Its last output was: {' | '.join(_last_words(lines))}"


def _last_words(lines: list[str]) -> list[str]:
    """The last few lines that tell of an error. What a debugger adds to a fatal one is left out."""
    fatal = [at for at, line in enumerate(lines) if _FATAL.match(line)]
    if fatal and fatal[-1] >= len(lines) - LONGEST_DEBUGGER_OUTPUT:
        errors = [line for line in lines[: fatal[-1]][-20:] if _ANY_ERROR.search(line)]
        return [*errors[-2:], lines[fatal[-1]]]
    errors = [line for line in lines[-20:] if _ANY_ERROR.search(line)]
    return (errors or lines)[-3:]


def port_taken(port: int) -> str:
    return f"another program is listening on its port {port}. Stop that, or use ${{PORT}}."


def unusable_program(name: str, error: OSError, how_to_install: str) -> str:
    if isinstance(error, FileNotFoundError):
        return f'the program "{name}" was not found. {how_to_install}.'
    if isinstance(error, PermissionError):
        return f'"{name}" is not executable. {programs.HOW_TO_ALLOW}.'
    return f'"{name}" could not be run: {error.strerror}.'
