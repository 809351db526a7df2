"""Why a child died, from its exit code and its output."""

import re
import shutil
import signal
from collections.abc import Sequence

from swapper.engines.llama.refused_flags import REPLACEMENTS

_OUT_OF_MEMORY = re.compile(
    r"failed to allocate|unable to allocate|out of memory|OutOf(Device|Host)Memory|bad_alloc"
    r"|cannot allocate memory|insufficient memory|MemoryError",
    re.IGNORECASE,
)
# The telling line is seldom the last one, so these are looked for first.
_KNOWN = [
    (re.compile(pattern, re.IGNORECASE), advice)
    for pattern, advice in (
        ("failed to open GGUF file '[~$]", "No shell expands ~ or $ here; write ${env.HOME}"),
        ("failed to open GGUF file", "Check the path after -m"),
        ("invalid magic characters", "That file is not a GGUF model"),
        ("not within the file bounds", "The model file is incomplete; download it again"),
        ('error while handling argument "-fa"', "Newer builds need `-fa on`"),
        *((f"invalid argument: {flag}$", advice) for flag, advice in REPLACEMENTS.items()),
        ("failed to parse server config file", "Correct that file"),
        ("invalid argument: |error while handling argument", "Check that flag in `cmd`"),
        ("couldn't bind HTTP server socket", "Another program holds its port"),
        (_OUT_OF_MEMORY.pattern, "Lower -c or -ngl, or free some memory"),
    )
]
_ANY_ERROR = re.compile(r"error|failed|fatal|abort|assert", re.IGNORECASE)
_LOG_PREFIX = re.compile(r"\x1b\[[0-9;]*m|^[\d.]{8,} [A-Z] ")


def ran_out_of_memory(output: str) -> bool:
    return bool(_OUT_OF_MEMORY.search(output))


def ran_out_on_host(output: str) -> bool | None:
    """Whether it was RAM and not a GPU, if the output says."""
    lines = " ".join(line for line in output.splitlines() if _OUT_OF_MEMORY.search(line))
    if re.search(r"cuda(?!_Host)|rocm|hipMalloc|vulkan|OutOfDevice", lines, re.IGNORECASE):
        return False
    return True if "CPU" in lines else None


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"


def explain(output: str) -> str:
    """A sentence or two on the likeliest cause."""
    lines = [_LOG_PREFIX.sub("", line).strip()[:400] for line in output.splitlines()]
    lines = [line for line in lines if line]
    for pattern, advice in _KNOWN:
        if line := next((line for line in lines if pattern.search(line)), None):
            return f"It said: {line.rstrip('.')}. {advice}."
    if not lines:
        return "It printed nothing."
    errors = [line for line in lines[-20:] if _ANY_ERROR.search(line)]
    return f"Its last output was: {' | '.join((errors or lines)[-3:])}"


def missing_program(name: str) -> str:
    fix = "Install it, or give its full path"
    if name == "llama-server" and shutil.which("llama"):
        fix = "Write `llama serve` in its place, which is on PATH"
    elif "llama-server" in name:
        fix = INSTALL_HINT
    return f'the program "{name}" was not found. {fix}'


def unusable_program(argv: Sequence[str], error: OSError) -> str:
    if isinstance(error, FileNotFoundError):
        return f"{missing_program(argv[0])}."
    if isinstance(error, PermissionError):
        return f'"{argv[0]}" is not executable. Run chmod +x on it.'
    return f'"{argv[0]}" could not be run: {error.strerror}.'


INSTALL_HINT = (
    "Install it with `brew install llama.cpp` or `conda install -c conda-forge llama.cpp`, "
    "or put your own build on PATH"
)
