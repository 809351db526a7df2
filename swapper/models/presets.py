"""The presets file of llama.cpp's router mode, as a config. It blocks."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from swapper.config.decoding import nearest
from swapper.config.macros import PORT
from swapper.config.problems import ConfigError, Place, Report
from swapper.config.reader import Loaded
from swapper.config.sections import Discovery, Hooks, OnStartup
from swapper.config.types import Config, Model
from swapper.engines.llama.command import preset_flags, program
from swapper.engines.llama.command.preset_flags import Options

SHARED = "*"
_OWN_KEYS = ("version", "load-on-startup", "stop-timeout", "dedup-cache-models")
_SECTION = re.compile(r"\[\s*([^]]*?)\s*\]\s*([;#].*)?")
_SETTING = re.compile(r"([\w.-]+)\s*=\s*([^;#]*?)\s*([;#].*)?")


@dataclass
class _Preset:
    words: dict[str, list[str]] = field(default_factory=dict)  # by option
    own: dict[str, str] = field(default_factory=dict)
    aliases: tuple[str, ...] = ()
    has_source: bool = False


def read(path: Path) -> Loaded:
    """Raises ConfigError."""
    try:
        data = path.read_bytes()
        text = data.decode("utf-8-sig")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise ConfigError.at(Place(str(path)), "", f"can't read this file ({cause})") from None
    server = program.installed_server()
    if (options := program.inspect(Model(cmd=server)).options) is None:
        cause = "only llama-server's own help can tell what these keys mean, and it gives none"
        raise ConfigError.at(Place(str(path)), "", f"{cause}. {program.INSTALL_HINT}")
    report = Report(places={"": Place(str(path))})
    presets = _parse(text, str(path), options, report)
    report.raise_errors()
    shared = presets.pop(SHARED, _Preset())
    models = {name: _model(preset, shared, server) for name, preset in presets.items()}
    wanted = {name: (shared.own | p.own).get("load-on-startup", "0") for name, p in presets.items()}
    preload = tuple(
        name for name, value in wanted.items() if value.lower() not in preset_flags.FALSE
    )
    config = Config(
        models=models,
        discovered=Discovery(args=_flattened(shared.words), stores=True),
        hooks=Hooks(on_startup=OnStartup(preload=preload)),
    )
    return Loaded(config, report, {path: data})


def _parse(text: str, file: str, options: Options, report: Report) -> dict[str, _Preset]:
    name = "default"  # as the router calls what has no heading
    presets = {name: _Preset()}
    for number, line in enumerate(map(str.strip, text.splitlines()), start=1):
        place = Place(file, number)
        if heading := _SECTION.fullmatch(line):
            name = heading[1] or "default"
            presets[name] = _Preset()
            report.places[f"models.{name}"] = place
        elif setting := _SETTING.fullmatch(line):
            report.places[key := f"[{name}] {setting[1]}"] = place
            if problem := _set(presets[name], setting[1], setting[2], options):
                report.error(key, problem)
        elif line and line[0] not in ";#":
            raise ConfigError.at(
                place, "", "this is neither `[name]` nor `key = value`. Correct it"
            )
    if not presets["default"].words:
        del presets["default"]
    return presets


def _set(preset: _Preset, key: str, value: str, options: Options) -> str:
    """Returns what is wrong, if anything."""
    if key in _OWN_KEYS:
        preset.own[key] = value
        return (
            "write a number of seconds" if key == "stop-timeout" and not value.isdecimal() else ""
        )
    if (flag := preset_flags.flag_for(key, options)) is None:
        known = (*_OWN_KEYS, *(name.lstrip("-") for name in options))
        return f"this llama-server has no such flag{nearest(key, known) or '. Remove it'}"
    if preset_flags.is_one_of(flag, (preset_flags.ALIAS,), options):
        preset.aliases = tuple(filter(None, map(str.strip, value.split(","))))
    elif not preset_flags.is_one_of(flag, preset_flags.RESERVED, options):
        preset.words[options[flag].name] = preset_flags.words_for(flag, value, options)
        preset.has_source |= preset_flags.is_one_of(flag, preset_flags.SOURCES, options)
    return ""


def _model(preset: _Preset, shared: _Preset, server: tuple[str, ...]) -> Model:
    """One that names no file holds the settings for a model that is found."""
    timeout = int((shared.own | preset.own).get("stop-timeout", 0))
    model = Model(aliases=preset.aliases, unload_timeout=timeout)
    if preset.has_source:
        return replace(
            model, cmd=(*server, "--port", PORT, *_flattened(shared.words | preset.words))
        )
    return replace(model, args=_flattened(preset.words))


def _flattened(words: dict[str, list[str]]) -> tuple[str, ...]:
    return tuple(word for group in words.values() for word in group)
