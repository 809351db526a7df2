"""The keys of a router-mode preset, as the installed llama-server's flags."""

import re
from collections.abc import Mapping

from swapper.engines.llama import flags
from swapper.engines.llama.flags import Flag, Option

Options = Mapping[str, Option]
ALIAS = Flag(("--alias",))
SOURCES = (flags.MODEL, flags.HUB_REPO, Flag(("--model-url",)), Flag(("--docker-repo",)))
# The router keeps these from its models too.
_ITS_OWN = """
    --host --ssl-key-file --ssl-cert-file --log-colors --connect --connect-code
    --models-dir --models-max --models-memory-margin --models-preset --models-autoload
    --mcp-servers-config --mcp-servers-json
"""
RESERVED = (flags.PORT, flags.API_KEY, flags.API_KEY_FILE, Flag(tuple(_ITS_OWN.split())))
SAMPLERS = Flag(("--samplers",))
SAMPLERS_FIX = "Use sampling-seq, which takes a letter for each sampler"
_MEANINGS = dict.fromkeys(("on", "enabled", "true", "1", "yes"), True)
_MEANINGS |= dict.fromkeys(("off", "disabled", "false", "0", "no"), False)


def meaning_of(value: str) -> bool | None:
    """Of a switch's value. None if it is neither a yes nor a no."""
    return _MEANINGS.get(value.lower())


def flag_for(key: str, options: Options) -> str | None:
    """The flag for a preset's key, which is a long flag, a short one, or its variable."""
    if named := next((name for name in (f"--{key}", f"-{key}") if name in options), None):
        return named
    if flag := _flag_with_variable(key, options):
        return flag
    positive = _flag_with_variable(key.replace("LLAMA_ARG_NO_", "LLAMA_ARG_", 1), options)
    return _opposite(positive, options) if positive else None


def _flag_with_variable(name: str, options: Options) -> str | None:
    variable = re.compile(rf"\(env: {re.escape(name)}\)")
    return next((flag for flag in options if variable.search(options[flag].description)), None)


def is_one_of(flag: str, wanted: tuple[Flag, ...], options: Options) -> bool:
    return any(options.get(name) is options[flag] for other in wanted for name in other.names)


def words_for(flag: str, value: str, options: Options) -> list[str]:
    """A flag and its value, in the long form."""
    if options[flag].values:
        return [next((n for n in _names(flag, options) if n.startswith("--")), flag), value]
    own = _long_form(flag, options)
    opposite = _opposite(flag, options)
    is_on = meaning_of(value)
    if is_on is None:  # the router then takes the positive one of a pair
        is_on = not (opposite and own.startswith("--no-"))
    if is_on:
        return [own]
    return [opposite] if opposite else []


def _names(flag: str, options: Options) -> list[str]:
    return [name for name, option in options.items() if option is options[flag]]


def _long_form(switch: str, options: Options) -> str:
    """The help lists a switch's short and long names, and then its opposite's."""
    names = _names(switch, options)
    return next((name for name in names[names.index(switch) :] if name.startswith("--")), switch)


def _opposite(switch: str, options: Options) -> str | None:
    is_negative = _long_form(switch, options).startswith("--no-")
    long = (name for name in _names(switch, options) if name.startswith("--"))
    return next((name for name in long if name.startswith("--no-") != is_negative), None)
