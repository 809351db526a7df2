"""Checks that span several keys."""

import re
from pathlib import Path

from swapper.config import peer_rules
from swapper.config.command import slips
from swapper.config.decoding import keys_of, nearest
from swapper.config.macros import PORT
from swapper.config.problems import Report
from swapper.config.sections import ApiKey, Discovery, Profile, Selector
from swapper.config.types import Config, Model, is_pattern

_GIVE_A_FOLDER = "Name the folder of models too, as in `swapper serve FOLDER --config FILE`"
_SERVE_STORES = "set `discovered: {stores: true}`"


def check_references(config: Config, report: Report) -> None:
    if not (config.models or config.peers or config.cluster or config.discovers_models):
        report.warn("models", "there are no models. Add one under `models`")
    if config.discovered != Discovery() and not (config.discovers_models or config.has_pulled):
        report.warn(
            "discovered",
            f"this has no effect without a folder. {_GIVE_A_FOLDER}, or {_SERVE_STORES}",
            "note",
        )
    for model in config.models.values():
        _check_command(model, report)
    _check_aliases(config, report)
    _check_shared_addresses(config, report)
    _check_selectors(config, report)
    _check_profiles(config, report)
    _check_keys(config, report)
    _check_folders(config, report)
    if config.default_model and not _is_callable(config.default_model, config):
        report_unknown("defaultModel", config.default_model, config, report)
    for index, name in enumerate(config.hooks.on_startup.preload):
        if not config.find(name):
            report.warn(f"hooks.on_startup.preload.{index}", unknown_model(name, config))
    _check_peers(config, report)
    if mistake := config.security.cors.mistake:
        report.warn("security.cors", f"{mistake}. Until then, `security.cors` is ignored")


def _check_peers(config: Config, report: Report) -> None:
    for name, peer in config.peers.items():
        try:
            peer_rules.rules_among(peer.models)
        except peer_rules.RuleError as error:
            outcome = "Until then, only the ids in this list are served"
            report.warn(f"peers.{name}.models.{error.index}", f"{error}. {outcome}")


def _is_callable(name: str, config: Config) -> bool:
    """In a cluster, any name may be another node's."""
    if (preferred := config.preferred_by_warm(name)) is not None:
        return not preferred or _is_model(preferred, config) or bool(config.cluster)
    return bool(config.cluster) or name in config.selectors or _is_model(name, config)


def _is_model(name: str, config: Config) -> bool:
    return config.destination(name) is not None or config.may_be_listed(name)


def _check_selectors(config: Config, report: Report) -> None:
    for name, selector in config.selectors.items():
        here = f"selectors.{name}"
        if name in config.models or name in config.aliases:
            report.error(here, "a model or an alias already has this name. Choose another")
        if not selector.targets:
            report.error(f"{here}.targets", "this list is empty. Name a model")
        if selector.settings.no_evict and selector.strategy != "fit":
            message = "this has an effect only with `strategy: fit`. Use that, or remove this"
            report.warn(f"{here}.settings.no_evict", message)
        _check_targets(here, selector, config, report)


def _check_targets(here: str, selector: Selector, config: Config, report: Report) -> None:
    strategy = selector.strategy
    earlier: set[str] = set()
    for index, target in enumerate(selector.targets):
        found = config.destination(target)
        key = f"{here}.targets.{index}"
        if target in config.selectors:
            report.error(key, "a selector can't target a selector. Name a model")
        elif not _is_model(target, config):
            report_unknown(key, target, config, report)
        elif not isinstance(found, Model):
            if strategy in ("warm", "fit"):
                cause = f"`{strategy}` can't tell if a peer's model is loaded"
                report.error(key, f"{cause}. Use `spillover`")
        elif strategy == "fit" and found.id in earlier:
            report.error(key, f'"{found.id}" is already a target. Remove one of the two')
        else:
            earlier.add(found.id)


def _check_profiles(config: Config, report: Report) -> None:
    wanted = config.hooks.on_startup.profile
    if wanted and not config.first_profile:
        known = (name for name, profile in config.profiles.items() if isinstance(profile, Profile))
        fix = nearest(wanted, known) or ". Name one of those under `profiles`"
        report.warn("hooks.on_startup.profile", f'there is no profile "{wanted}" with pins{fix}')
    for name, profile in config.profiles.items():
        if isinstance(profile, tuple):
            targets = {f"profiles.{name}.{index}": member for index, member in enumerate(profile)}
        else:
            targets = {f"profiles.{name}.pins.{pin}": to for pin, to in profile.pins.items() if to}
            if not profile.pins:
                report.error(f"profiles.{name}", "`pins` is empty. Add `name: model` lines")
        for key, target in targets.items():
            if not _is_callable(target, config):
                report_unknown(key, target, config, report)


def _check_keys(config: Config, report: Report) -> None:
    """A slip here would give somebody more than was meant, so it is an error."""
    if not config.key_entries:
        _check_stray_keys(config, report)
    for index, entry in enumerate(config.key_entries):
        here = f"apiKeys.{index}"
        secret = entry if isinstance(entry, str) else entry.secret
        if config.api_keys[secret] != ApiKey.of(entry):
            report.error(here, "this key is listed again further down. Keep one of the two")
        if isinstance(entry, str):
            if entry.startswith("key:"):
                report.warn(
                    here, "this is an admin's key that begins with `key:`. Is a space missing?"
                )
            continue
        earlier = map(ApiKey.of, config.key_entries[:index])
        if entry.name and any(other.name == entry.name for other in earlier):
            report.warn(f"{here}.name", "another key has this name, so the two can't be told apart")
        written = {p.removeprefix(f"{here}.") for p in report.places if p.startswith(f"{here}.")}
        for name in sorted(n for n in written if n.partition(".")[0] not in keys_of(ApiKey)):
            fix = nearest(name, keys_of(ApiKey)) or ". Use key, name, role and models"
            report.error(f"{here}.{name}", f"an API key has no such setting{fix}")
        if entry.name in config.api_keys:
            report.error(f"{here}.name", "this is a key, and names are logged. Choose another")
        if entry.models is None and "models" in written:
            report.error(f"{here}.models", "this is empty. Name some, or leave it out for all")
        if "" in (entry.models or ()):
            report.error(f"{here}.models", "one of these names is empty. Name a model there")
        if entry.models is not None and entry.role == "admin":
            report.error(f"{here}.models", "an admin may use every model. Write `role: user`")
        for number, name in enumerate(entry.models or ()):
            pins = (p.pins for p in config.profiles.values() if isinstance(p, Profile))
            if not (is_pattern(name) or _is_callable(name, config) or any(name in p for p in pins)):
                report.warn(f"{here}.models.{number}", unknown_model(name, config))


def _check_stray_keys(config: Config, report: Report) -> None:
    indented = {f"models.{name}.apiKeys" for name in config.models}
    for key in report.places:
        letters = re.sub(r"[\W_]", "", key).lower()
        if key in indented or (key != "apiKeys" and letters in ("apikey", "apikeys")):
            fix = 'Write "apiKeys", at the start of its line'
            report.error(key, f"this is ignored, so no request would need a key. {fix}")


def _check_folders(config: Config, report: Report) -> None:
    settings = config.snapshot_settings
    for name, folder in (("dir", settings.dir), ("memoryDir", settings.memory_dir)):
        try:
            Path(folder).expanduser()
        except RuntimeError:
            report.error(f"snapshots.{name}", "there is no such home folder. Write the whole path")


def report_unknown(key: str, name: str, config: Config, report: Report) -> None:
    """Deleting one model's file must not stop the others."""
    tell = report.warn if config.may_be_a_file(name) else report.error
    tell(key, unknown_model(name, config))


def unknown_model(name: str, config: Config) -> str:
    usual = (
        "Is its file gone?" if config.may_be_a_file(name) else "Name one of those under `models`"
    )
    fix = nearest(name, config.models) or f". {usual}"
    return f'there is no model "{name}"{fix}'


def _check_command(model: Model, report: Report) -> None:
    here = f"models.{model.id}"
    if not model.cmd and PORT not in model.proxy:
        report.warn(here, "there is no `cmd`, so requests for this model will fail. Add one")
    for slip in slips(model.cmd):
        report.warn(f"{here}.cmd", slip)
    if model.port > 65535:
        report.error("startPort", f'"{model.id}" would get port {model.port}. Start lower')
    if not model.port and PORT in model.proxy and not model.cmd:
        fix = "Add the command that starts this model's server"
        report.error(here, f"there is no `cmd`. {fix}. Is it a found file? {_GIVE_A_FOLDER}")
    elif not model.port and PORT in model.proxy:
        fixed = "give its fixed address as `proxy: http://127.0.0.1:9000`"
        fix = f"Add `--port {PORT}` to `cmd`, or {fixed}"
        report.error(f"{here}.cmd", f"swapper can't tell where this model listens. {fix}")
    elif not model.port and any(PORT in value for _, value in model.env):
        report.error(f"{here}.env", f"{PORT} is set only where `cmd` uses it. Use it there too")


def _check_aliases(config: Config, report: Report) -> None:
    owners: dict[str, str] = {}
    for model in config.models.values():
        for alias in model.filters.set_params_by_id:
            if alias != model.id and alias in config.models:
                key = f"models.{model.id}.filters.setParamsByID.{alias}"
                report.error(key, "this is another model's id. Choose another name")
        if model.id in model.aliases and f"models.{model.id}.aliases" in report.places:
            message = f'"{model.id}" is its id already. Remove it from this list'
            report.warn(f"models.{model.id}.aliases", message, "note")
        for alias in model.aliases:
            if owners.setdefault(alias, model.id) != model.id:
                clash = f'"{alias}" is already an alias of "{owners[alias]}"'
                report.error(f"models.{model.id}.aliases", f"{clash}. Remove one of the two")


def _check_shared_addresses(config: Config, report: Report) -> None:
    residents = {m.fixed_address: m.id for m in config.models.values() if m.resident}
    for model in config.models.values():
        if model.fixed_address and residents.get(model.fixed_address, model.id) != model.id:
            cause = f'the resident model "{residents[model.fixed_address]}" keeps this address'
            message = f"{cause}, so this one could never start. Use {PORT}, or another port"
            report.error(f"models.{model.id}.proxy", message)
