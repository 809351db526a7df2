"""Requests that change a running server for all later ones. Its next process gets them again."""

from collections.abc import Sequence
from dataclasses import dataclass

LORA_SCALES = "/lora-adapters"
# Each of these replaces all that its route has set before.
_REPLACING = frozenset({LORA_SCALES, "/load"})  # the second is whisper.cpp's, for another model
_ADDING = frozenset(
    {
        "/props",
        "/v1/load_lora_adapter",  # vLLM
        "/v1/unload_lora_adapter",
        "/load_lora_adapter",  # SGLang
        "/unload_lora_adapter",
        "/sdapi/v1/options",
    }
)
PATHS = _REPLACING | _ADDING
LARGEST = 1 << 20  # bytes; a larger body is an upload, and no setting


@dataclass(frozen=True)
class Setting:
    """A POST that the server has accepted."""

    path: str
    content_type: str | None
    body: bytes


def with_setting(earlier: Sequence[Setting], new: Setting) -> list[Setting]:
    """The requests that bring a new process to the same state, in their order."""

    def is_outdated(old: Setting) -> bool:
        return old == new or (old.path == new.path and new.path in _REPLACING)

    return [*(old for old in earlier if not is_outdated(old)), new]
