"""Why a child died, from its exit code and its output."""

import re
import signal
from collections.abc import Mapping

OUT_OF_MEMORY = re.compile(
    r"failed to allocate|unable to allocate|out of memory|OutOf(Device|Host)Memory|bad_alloc"
    r"|cannot allocate memory|insufficient memory|MemoryError",
    re.IGNORECASE,
)
NO_COMMAND = "it has no `cmd` in the config. Add one."
_ANY_ERROR = re.compile(r"error|failed|fatal|abort|assert", re.IGNORECASE)
_LOG_PREFIX = re.compile(r"\x1b\[[0-9;]*m|^[\d.]{8,} [A-Z] ")


def ran_out_on_host(output: str) -> bool | None:
    """Whether it was RAM and not a GPU, if the output says."""
    lines = " ".join(line for line in output.splitlines() if OUT_OF_MEMORY.search(line))
    if re.search(r"cuda(?!_Host)|rocm|hipMalloc|vulkan|OutOfDevice", lines, re.IGNORECASE):
        return False
    return True if "CPU" in lines else None


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"


def explain(output: str, known: Mapping[str, str]) -> str:
    """A sentence or two on the likeliest cause. `known` has advice by the pattern of a line."""
    lines = [_LOG_PREFIX.sub("", line).strip()[:400] for line in output.splitlines()]
    lines = [line for line in lines if line]
    for pattern, advice in known.items():  # the telling line is seldom the last one
        if line := next((line for line in lines if re.search(pattern, line, re.I)), None):
            return f"It said: {line.rstrip('.')}. {advice}."
    if not lines:
        return "It printed nothing."
    errors = [line for line in lines[-20:] if _ANY_ERROR.search(line)]
    return f"Its last output was: {' | '.join((errors or lines)[-3:])}"


def port_taken(port: int) -> str:
    return f"another program is listening on its port {port}. Stop that, or use ${{PORT}}."


def unusable_program(name: str, error: OSError, how_to_install: str) -> str:
    if isinstance(error, FileNotFoundError):
        return f'the program "{name}" was not found. {how_to_install}.'
    if isinstance(error, PermissionError):
        return f'"{name}" is not executable. Run chmod +x on it.'
    return f'"{name}" could not be run: {error.strerror}.'
