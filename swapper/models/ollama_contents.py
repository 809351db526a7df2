"""The headers of a model's files, as Ollama's /api/show gives them. It blocks."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from swapper.config.types import Model
from swapper.engines.llama import flags, gguf
from swapper.engines.llama.command import resolve
from swapper.engines.llama.memory import memory_use

# As ggml numbers them.
_TENSOR_TYPES = (
    "F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS "
    "IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 - - - TQ1_0 TQ2_0 "
    "- - - MXFP4"
)
_TYPE_NAMES = dict(enumerate(_TENSOR_TYPES.split()))


@dataclass(frozen=True)
class Contents:
    metadata: dict[str, Any] = field(default_factory=dict)
    projector_metadata: dict[str, Any] = field(default_factory=dict)
    tensors: list[dict[str, Any]] = field(default_factory=list)  # a name, a type and a shape each


def read(model: Model, *, whole: bool) -> Contents:
    """Unless `whole`, each list in the metadata is None."""
    command = resolve.best_guess(model)
    if (files := memory_use.read_files(command)) is None:
        return Contents()
    header = files.model
    metadata = _without_lists(header)
    if whole:
        with contextlib.suppress(OSError, ValueError):
            metadata = gguf.read_header(Path(command.value(flags.MODEL) or ""), whole=True).metadata
    tensors = [
        {"name": name, "type": _TYPE_NAMES.get(kind, "unknown"), "shape": shape}
        for name, (kind, shape) in header.layouts.items()
    ]
    return Contents(metadata, _without_lists(files.projector) if files.projector else {}, tensors)


def _without_lists(header: gguf.Header) -> dict[str, Any]:
    metadata = {
        key: None if isinstance(value, list) or key in header.long_arrays else value
        for key, value in header.metadata.items()
    }
    return metadata | {"general.parameter_count": header.parameters}
