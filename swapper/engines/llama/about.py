"""What a model's files say of it. It blocks."""

import contextlib
from pathlib import Path

from swapper.config.types import Model
from swapper.engines.base import About
from swapper.engines.capabilities import Ability
from swapper.engines.llama import flags
from swapper.engines.llama.command import from_ollama, resolve
from swapper.engines.llama.memory import memory_use
from swapper.system.storage import stamps

# As general.file_type numbers them.
_FILE_TYPES = (
    "F32 F16 Q4_0 Q4_1 - - - Q8_0 Q5_0 Q5_1 Q2_K Q3_K_S Q3_K_M Q3_K_L Q4_K_S Q4_K_M Q5_K_S Q5_K_M "
    "Q6_K IQ2_XXS IQ2_XS Q2_K_S IQ3_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ3_M IQ2_S IQ2_M IQ4_XS IQ1_M "
    "BF16 - - - TQ1_0 TQ2_0 MXFP4"
)


def about(model: Model) -> About:
    command = resolve.best_guess(model)
    if (files := memory_use.read_files(command)) is None:
        return About()
    header = files.model
    (stamp,) = stamps([Path(command.value(flags.MODEL) or "")])
    template = header.metadata.get("tokenizer.chat_template")
    if "{" in (given := command.value(from_ollama.TEMPLATE) or ""):  # or else it is a name
        template = given
    file_type = header.metadata.get("general.file_type")
    if path := command.value(flags.TEMPLATE_FILE):
        with contextlib.suppress(OSError):
            template = Path(path).read_text("utf-8", "replace")
    headers = [header, files.projector] if files.projector else [header]
    return About(
        metadata=header.metadata,
        size=sum(sum(part.tensors.values()) for part in headers),
        modified_at=stamp[1] / 1e9 if stamp else 0,
        parameters=header.parameters,
        quantisation=_quantisation(file_type),
        template=template if isinstance(template, str) else "",
        has_projector=files.projector is not None,
        sampling=from_ollama.parameters_in(command),
    )


def _quantisation(file_type: object) -> str:
    names = _FILE_TYPES.split()
    return names[file_type] if isinstance(file_type, int) and 0 <= file_type < len(names) else ""


def abilities_in_files(model: Model) -> frozenset[Ability] | None:
    files = memory_use.read_files(resolve.best_guess(model))
    if files is None:
        return None
    encoders = files.projector.metadata if files.projector else {}
    able: dict[Ability, object] = {
        "tools": "tools" in about(model).template,
        "image": encoders.get("clip.has_vision_encoder"),
        "audio": encoders.get("clip.has_audio_encoder"),
    }
    return frozenset(ability for ability, has in able.items() if has)
