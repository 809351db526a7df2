"""All that is known of one model, for `swapper models show`."""

from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from swapper.config.decoding import keys_of
from swapper.config.types import Config, Model
from swapper.engines import engine_for
from swapper.system.storage import stamps
from swapper.telemetry.status import ModelStatus

Json = dict[str, Any]
_SHOWN_APART = ("cmd", "aliases")


class ModelFile(Struct, frozen=True, kw_only=True):
    path: str
    bytes: int


class ModelDetails(Struct, frozen=True, kw_only=True):
    status: ModelStatus
    architecture: str | None
    parameters: int | None
    quantisation: str | None
    weights_bytes: int | None
    trained_context: int | None
    # These are None for a user.
    command: list[str] | None
    files: list[ModelFile] | None
    settings: Json | None  # those that are not the default, by their keys in the config


def describe(model: Model, config: Config, status: ModelStatus) -> ModelDetails:
    """It reads the model's files, and so blocks."""
    engine = engine_for(model)
    about = engine.about()
    architecture = about.metadata.get("general.architecture")
    trained_context = about.metadata.get(f"{architecture}.context_length")
    paths = engine.weights()
    found = zip(paths, stamps(paths), strict=True)
    return ModelDetails(
        status=status,
        architecture=architecture if isinstance(architecture, str) else None,
        parameters=about.parameters or None,
        quantisation=about.quantisation or None,
        weights_bytes=about.size or None,
        trained_context=trained_context if isinstance(trained_context, int) else None,
        command=[config.redact(word) for word in model.cmd],
        files=[ModelFile(path=config.redact(str(path)), bytes=s[0]) for path, s in found if s],
        settings=settings_of(model, config.redact),
    )


def for_user(details: ModelDetails) -> ModelDetails:
    """Without what tells of the machine or the config."""
    return replace(details, command=None, files=None, settings=None)


def settings_of(model: Model, redact: Callable[[str], str]) -> Json:
    """`env` has only its variables' names, as any value may be a secret."""
    plain = Model(ttl=0, unload_timeout=Config.unload_timeout, send_loading_state=False)
    settings = _changed(model, plain, redact)
    if model.env:
        settings["env"] = [name for name, _ in model.env]
    return {key: value for key, value in settings.items() if key not in _SHOWN_APART}


def _changed(section: Any, plain: Any, redact: Callable[[str], str]) -> Json:
    """The keys in which a section of the config differs from `plain`, if there is such a one."""
    changed = {}
    for key, field in keys_of(type(section)).items():
        value = getattr(section, field.name)
        usual = getattr(plain, field.name, field.default)
        if value != usual:
            changed[key] = _as_json(value, usual, redact)
    return changed


def _as_json(value: Any, usual: Any, redact: Callable[[str], str]) -> Any:
    if is_dataclass(value):
        return _changed(value, usual, redact)
    if isinstance(value, dict):
        return {redact(str(key)): _as_json(item, None, redact) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item, None, redact) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str):
        return redact(value)
    return value
