"""The presets file of llama.cpp's router mode, as a config. It blocks."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from swapper.config.decoding import nearest
from swapper.config.macros import PORT
from swapper.config.problems import ConfigError, Place, Report
from swapper.config.reader import Loaded
from swapper.config.sections import Discovery, Hooks, OnStartup
from swapper.config.text import as_utf8
from swapper.config.types import Config, Model
from swapper.engines.llama.command import companions, preset_flags, program
from swapper.engines.llama.command.preset_flags import Options
from swapper.errors import quote
from swapper.models import ini, quants
from swapper.models.scan import Found

SHARED = "*"
_PRELOAD = "load-on-startup"
_STOP_TIMEOUT = "stop-timeout"
_OWN_KEYS = ("version", _PRELOAD, _STOP_TIMEOUT, "dedup-cache-models")


class SharedPreset(Discovery):
    """`[*]`, for the found models that have no section. A section's `args` hold it already."""

    load_on_startup: bool = False


@dataclass
class _Preset:
    words: dict[str, list[str]] = field(default_factory=dict)  # by option
    sources: set[str] = field(default_factory=set)  # the options among those that name a model
    own: dict[str, str] = field(default_factory=dict)
    aliases: tuple[str, ...] = ()

    def under(self, section: "_Preset") -> "_Preset":
        return _Preset(
            words=self.words | section.words,
            sources=self.sources | section.sources,
            own=self.own | section.own,
            aliases=section.aliases,
        )

    @property
    def preloads(self) -> bool:
        return bool(preset_flags.meaning_of(self.own.get(_PRELOAD, "")))

    @property
    def stop_timeout(self) -> int:
        digits = re.match(r"[0-9]{1,9}", self.own.get(_STOP_TIMEOUT, ""))
        return int(digits[0]) if digits else 0


def read(path: Path) -> Loaded:
    """Raises ConfigError."""
    try:
        data = as_utf8(path.read_bytes())
        text = data.decode()
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise ConfigError.at(Place(str(path)), "", f"can't read this file ({cause})") from None
    server = program.installed_server()
    if (options := program.inspect(Model(cmd=server)).options) is None:
        cause = "only llama-server's own help can tell what these keys mean, and it gives none"
        raise ConfigError.at(Place(str(path)), "", f"{cause}. {program.INSTALL_HINT}")
    report = Report(places={"": Place(str(path))})
    sections = _presets(ini.parse(text, str(path)), options, report)
    report.raise_errors()
    shared = sections.pop(SHARED, _Preset())
    presets = {}
    for name, section in sections.items():
        preset = shared.under(section)
        presets[name if preset.sources else _as_in_a_store(name)] = preset
    models = {name: _model(name, preset, server) for name, preset in presets.items()}
    preload = tuple(name for name, preset in presets.items() if preset.preloads)
    args = _flattened({o: words for o, words in shared.words.items() if o not in shared.sources})
    config = Config(
        models=models,
        discovered=SharedPreset(args=args, stores=True, load_on_startup=shared.preloads),
        hooks=Hooks(on_startup=OnStartup(preload=preload)),
        unload_timeout=shared.stop_timeout or Config.unload_timeout,
    )
    return Loaded(config, report, {path: data})


def with_found(config: Config, folder: Mapping[str, Found], ids: Collection[str]) -> Config:
    """What a presets file gains from the found models. Any other config stays as it is.

    `folder` has those of the folders by the router's names, and `ids` has the ids of all.
    """
    if not isinstance(config.discovered, SharedPreset):
        return config
    models = dict(config.models)
    taken = {*ids, *models, *(alias for model in models.values() for alias in model.aliases)}
    for name in sorted((name for name in models if models[name].cmd), reverse=True):
        model = models[name]
        if found := folder.get(name):  # the section replaces only the folder's weights
            projector = found.projector.path if found.projector else None
            words = companions.projector_words(model.cmd, projector)
            words += companions.draft_words(model.cmd, found.draft, ())
            model = replace(model, cmd=(*model.cmd, *words))
        if (listed := _as_the_router_lists(name)) not in taken:
            taken.add(listed)
            model = replace(model, aliases=(*model.aliases, listed))
        models[name] = model
    hooks = config.hooks
    if config.discovered.load_on_startup:
        preload = (*hooks.on_startup.preload, *(name for name in folder if name not in models))
        hooks = Hooks(on_startup=OnStartup(preload=preload))
    return replace(config, models=models, hooks=hooks)


def _presets(sections: list[ini.Section], options: Options, report: Report) -> dict[str, _Preset]:
    presets: dict[str, _Preset] = {}
    for section in sections:
        report.places[f"models.{section.name}"] = section.place
        if section.name in presets:
            report.places[heading := f"[{section.name}]"] = section.place
            report.warn(heading, "this replaces an earlier section of the same name. Merge them")
        preset = _preset(section, options, report)
        if section.name != ini.DEFAULT or preset.words:
            presets[section.name] = preset
    return presets


def _preset(section: ini.Section, options: Options, report: Report) -> _Preset:
    """Of two keys for one flag, the router takes the later one in the alphabet."""
    preset = _Preset()
    keys: dict[str, str] = {}  # the one that holds, by option
    for setting in section.settings:
        at = f"[{section.name}] {setting.key}"
        report.places[at] = setting.place
        if setting.key in _OWN_KEYS:
            preset.own[setting.key] = setting.value
            if setting.key == _STOP_TIMEOUT and not setting.value.isdecimal():
                report.warn(at, "write a whole number of seconds")
            if setting.key == _PRELOAD and preset_flags.meaning_of(setting.value) is None:
                report.warn(at, "write true or false")
        elif flag := preset_flags.flag_for(setting.key, options):
            option = options[flag].name
            if option in keys:
                report.warn(at, f"`{keys[option]}` sets the same flag above. Keep one of the two")
            if doubt := _doubt_about(setting, flag, options):
                report.warn(at, doubt)
            if setting.key >= keys.get(option, ""):
                keys[option] = setting.key
                _set(preset, flag, setting.value, options)
        else:
            known = (*_OWN_KEYS, *(name.lstrip("-") for name in options))
            hint = nearest(setting.key, known) or ". Remove it"
            report.error(at, f"this llama-server has no such flag{hint}")
    return preset


def _doubt_about(setting: ini.Setting, flag: str, options: Options) -> str:
    """Why a setting may not do what it seems to say, here or in the router."""
    if not options[flag].values:
        return "write true or false" if preset_flags.meaning_of(setting.value) is None else ""
    if re.fullmatch(r"\"[^\"]*\"|'[^']*'", setting.value):
        return "the quotes are part of the value, as in llama.cpp's router. Leave them out"
    if not setting.seems_cut:
        return ""
    mark = setting.comment.strip()[0]
    fix = "Put a space before a comment, or use a YAML config for such a value"
    if preset_flags.is_one_of(flag, (preset_flags.SAMPLERS,), options):
        fix = preset_flags.SAMPLERS_FIX
    cause = f"{mark} begins a comment, as it does in llama.cpp's router"
    return f"the value is cut to {quote(setting.value)}: {cause}. {fix}"


def _set(preset: _Preset, flag: str, value: str, options: Options) -> None:
    if preset_flags.is_one_of(flag, (preset_flags.ALIAS,), options):
        preset.aliases = tuple(filter(None, map(str.strip, value.split(","))))
    elif not preset_flags.is_one_of(flag, preset_flags.RESERVED, options):
        preset.words[options[flag].name] = preset_flags.words_for(flag, value, options)
        if preset_flags.is_one_of(flag, preset_flags.SOURCES, options):
            preset.sources.add(options[flag].name)


def _model(name: str, preset: _Preset, server: tuple[str, ...]) -> Model:
    """One that names no file holds the settings for a model that is found."""
    aliases = tuple(alias for alias in preset.aliases if alias != name)
    model = Model(aliases=aliases, unload_timeout=preset.stop_timeout)
    if preset.sources:
        return replace(model, cmd=(*server, "--port", PORT, *_flattened(preset.words)))
    return replace(model, args=_flattened(preset.words))


def _as_in_a_store(name: str) -> str:
    """A store knows its models in lower case, and with just the quantisation in capitals."""
    repository, _, tag = name.rpartition(":")
    if "/" in repository and not name.islower() and quants.QUANT.fullmatch(tag):
        return f"{repository}:{tag.upper()}"
    return name


def _as_the_router_lists(name: str) -> str:
    """It keeps only the last word of what follows a colon, in capitals."""
    repository, colon, tag = name.rpartition(":")
    return f"{repository}:{quants.last_word(tag) or tag.upper()}" if colon else name


def _flattened(words: dict[str, list[str]]) -> tuple[str, ...]:
    return tuple(word for group in words.values() for word in group)
