"""Whether the keys may change as a config says, or a failed save may be what changed them. Pure.

A file that is cut short is often still valid. It then has no keys, the stump of one, or a key
without the lines that limit it. Each of those lets in somebody who was kept out before.
"""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from swapper.config.decoding import keys_of
from swapper.config.outline import Outline
from swapper.config.problems import ConfigError, Place
from swapper.config.sections import ApiKey, Role
from swapper.config.types import Config

Outlines = Mapping[str, Outline]  # by file, in the order in which they are merged
_SECTIONS_WITH_SECRETS = ("apiKeys", "macros", "cluster")
_CAUSE = "as a failed save leaves it"


@dataclass(frozen=True)
class Rights:
    role: Role
    models: tuple[str, ...] | None


@dataclass(frozen=True)
class KnownFile:
    digest: str
    key_count: int | None


@dataclass(frozen=True)
class KnownKeys:
    """What was last accepted. It holds no secret, so that it can be stored."""

    files: dict[str, KnownFile] = field(default_factory=dict)
    rights: dict[str, Rights] = field(default_factory=dict)  # by digest; also of removed keys
    cluster_secret: str = ""  # its digest

    @property
    def has_keys(self) -> bool:
        return any(file.key_count for file in self.files.values())

    def after(self, config: Config, outlines: Outlines) -> "KnownKeys":
        files = {name: KnownFile(o.digest, o.key_count) for name, o in outlines.items()}
        return KnownKeys(files, self.rights | _rights_in(config), _cluster_secret(config))


def check_change(known: KnownKeys, config: Config, outlines: Outlines) -> None:
    """Raises ConfigError. Where there were no keys, any is better than none."""
    if not known.has_keys:
        return
    if not config.api_keys:
        _check_removal(known, outlines)
    keys_so_far = 0
    for name, outline in outlines.items():
        keys_so_far += outline.key_count or 0
        if name in known.files and known.files[name].digest == outline.digest:
            continue
        _check_last_value(known, config, name, outline)
        if outline.key_count and outline.last_key_settings is not None:
            last_key = ApiKey.of(config.key_entries[keys_so_far - 1])
            _check_last_key(known, last_key, name, outline.last_key_settings)


def stumps(config: Config, in_force: Collection[str], earlier: Collection[str]) -> list[int]:
    """The positions of new keys that are how an earlier key, or a user's entry, begins."""
    wholes = [*earlier, *(f"{setting}: " for setting in keys_of(ApiKey))]
    secrets = (ApiKey.of(entry).secret for entry in config.key_entries)
    return [
        position
        for position, secret in enumerate(secrets)
        if in_force
        and secret not in in_force
        and any(whole != secret and whole.startswith(secret) for whole in wholes)
    ]


def _check_removal(known: KnownKeys, outlines: Outlines) -> None:
    """An `apiKeys: []` that stood beside another file's keys says nothing about losing those."""
    emptied = {name for name, outline in outlines.items() if outline.key_count == 0}
    had_list = {name for name, file in known.files.items() if file.key_count is not None}
    if emptied - had_list:
        return
    for name, file in known.files.items():
        if file.key_count and name not in emptied:
            state = "has lost its apiKeys" if name in outlines else "had apiKeys and is gone"
            cause = f"this file {state}, {_CAUSE}, so no request would need a key"
            fix = "Save it again; to have no keys, write `apiKeys: []` in it"
            raise ConfigError.at(Place(name), "", f"{cause}. {fix}")


def _check_last_value(known: KnownKeys, config: Config, file: str, outline: Outline) -> None:
    if not outline.ends_in_value or outline.open_section not in _SECTIONS_WITH_SECRETS:
        return
    if outline.open_section == "cluster":
        is_known = _cluster_secret(config) == known.cluster_secret
    else:
        is_known = _rights_in(config).items() <= known.rights.items()
    if not is_known:
        cause = f"a key has changed and this file ends in the middle of a line, {_CAUSE}"
        fix = "Save it again; if it is whole, end its last line with a line break"
        raise ConfigError.at(Place(file), outline.open_section, f"{cause}. {fix}")


def _check_last_key(known: KnownKeys, key: ApiKey, file: str, written: Collection[str]) -> None:
    before = known.rights.get(_digest(key.secret))
    if before is None:
        return
    if before.role == "user" and key.role == "admin" and "role" not in written:
        lost = "role"
        wanted = "role: admin"
    elif before.models is not None and key.models is None and key.role == "user":
        lost = "models"
        wanted = 'models: ["*"]'
    else:
        return
    cause = f"this file ends where its last key had `{lost}`, {_CAUSE}"
    fix = f"Save it again; to lift that limit, write `{wanted}`"
    raise ConfigError.at(Place(file), "apiKeys", f"{cause}. {fix}")


def _rights_in(config: Config) -> dict[str, Rights]:
    return {_digest(key.secret): Rights(key.role, key.models) for key in config.api_keys.values()}


def _cluster_secret(config: Config) -> str:
    return _digest(config.cluster.secret) if config.cluster else ""


def _digest(secret: str) -> str:
    text = f"swapper's known keys\0{secret}"
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()
