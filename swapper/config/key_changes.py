"""Whether the keys may change as a config says, or a failed save may be what changed them. Pure.

A file that is cut short is often still valid. It then has no keys, the stump of one, or a key
without the lines that limit it. Each of those lets in somebody who was kept out before.
"""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePath

from swapper.config.decoding import keys_of
from swapper.config.outline import Outline
from swapper.config.problems import ConfigError, Place
from swapper.config.sections import ApiKey, Role
from swapper.config.stumps import Trace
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
    traces: dict[str, Trace] = field(default_factory=dict)  # by digest; of the keys in force
    cluster_secret: str = ""  # its digest
    cluster_trace: Trace | None = None

    @property
    def has_keys(self) -> bool:
        return any(file.key_count for file in self.files.values())

    def after(self, config: Config, outlines: Outlines) -> "KnownKeys":
        files = {name: KnownFile(o.digest, o.key_count) for name, o in outlines.items()}
        secret = config.cluster.secret if config.cluster else ""
        return KnownKeys(
            files=files,
            rights=self.rights | _rights_in(config),
            traces={_digest(key): Trace.of(key) for key in config.api_keys},
            cluster_secret=_cluster_secret(config),
            cluster_trace=Trace.of(secret) if secret else None,
        )

    def moved_to(self, files: Collection[str]) -> "KnownKeys":
        """With each file under the path that its name has now, if it has kept its name."""
        paths = {PurePath(file).name: file for file in files}
        moved = {paths.get(PurePath(path).name, path): file for path, file in self.files.items()}
        if len(moved) < len(self.files):  # two had the same name
            return self
        return replace(self, files=moved)

    def among(self, secrets: Collection[str]) -> list[str]:
        """Those of these keys that were in force."""
        return [secret for secret in secrets if _digest(secret) in self.traces]


def check_change(known: KnownKeys, config: Config, outlines: Outlines, *, is_heir: bool) -> None:
    """Raises ConfigError. Where there were no keys, any is better than none.

    With `is_heir`, the known keys are those of a config that is gone, whose port this one takes.
    """
    if not known.has_keys:
        return
    if not config.api_keys:
        _check_removal(known, outlines, is_heir)
    keys_so_far = 0
    for name, outline in outlines.items():
        keys_so_far += outline.key_count or 0
        if name in known.files and known.files[name].digest == outline.digest:
            continue
        _check_last_value(known, config, name, outline)
        if outline.key_count and outline.last_key_settings is not None:
            last_key = ApiKey.of(config.key_entries[keys_so_far - 1])
            _check_last_key(known, last_key, name, outline.last_key_settings)


def stumps(known: KnownKeys, config: Config, earlier: Collection[str]) -> dict[str, str]:
    """The new secrets that are, or may be, how an old one begins, by setting and with the reason.

    `earlier` has the keys that this process has seen. Of any other there is only its trace.
    """
    if not known.has_keys:
        return {}
    at_hand = {*earlier, *known.among(config.api_keys)}
    wholes = [*at_hand, *(f"{setting}: " for setting in keys_of(ApiKey))]
    digests = set(map(_digest, at_hand))
    vanished = [trace for digest, trace in known.traces.items() if digest not in digests]
    found = {}
    for position, entry in enumerate(config.key_entries):
        secret = ApiKey.of(entry).secret
        if _digest(secret) in known.traces:
            continue
        if any(whole != secret and whole.startswith(secret) for whole in wholes):
            cause = f"this key is only the start of an earlier entry, {_CAUSE}"
            found[f"apiKeys.{position}"] = f"{cause}. Save it again, or choose another key"
        elif any(trace.may_begin_with(secret) for trace in vanished):
            found[f"apiKeys.{position}"] = _may_be_a_stump("key")
    secret = config.cluster.secret if config.cluster else ""
    if secret and known.cluster_trace and known.cluster_trace.may_begin_with(secret):
        found["cluster.secret"] = _may_be_a_stump("secret")
    return found


def _may_be_a_stump(kind: str) -> str:
    cause = f"this {kind} may be only the start of a longer one that is gone, {_CAUSE}"
    return f"{cause}. Save it again, or choose a {kind} that is as long as the old one"


def _check_removal(known: KnownKeys, outlines: Outlines, is_heir: bool) -> None:
    """An `apiKeys: []` that stood beside another file's keys says nothing about losing those."""
    emptied = {name for name, outline in outlines.items() if outline.key_count == 0}
    had_list = {name for name, file in known.files.items() if file.key_count is not None}
    if emptied - had_list:
        return
    for name, file in known.files.items():
        if not file.key_count or name in emptied:
            continue
        if is_heir and name not in outlines:
            cause = "this file had apiKeys and is gone, and what takes over its port has none"
            again = "If it was renamed, put its keys back"
            fix = f"{again}; to have no keys, serve a config with `apiKeys: []` in it"
        else:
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
