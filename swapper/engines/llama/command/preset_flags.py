"""The keys of a router-mode preset, as the installed llama-server's flags."""

import re
from collections.abc import Mapping

from swapper.engines.llama import flags
from swapper.engines.llama.flags import Flag, Option

Options = Mapping[str, Option]
FALSE = ("off", "disabled", "false", "0")
ALIAS = Flag(("--alias",))
SOURCES = (flags.MODEL, flags.HUB_REPO, Flag(("--model-url",)), Flag(("--docker-repo",)))
# The router sets or removes these too.
RESERVED = (flags.PORT, flags.API_KEY, flags.API_KEY_FILE, Flag(("--host",)))


def flag_for(key: str, options: Options) -> str | None:
    """The flag for a preset's key, which is a long flag, a short one, or its variable."""
    if named := next((name for name in (f"--{key}", f"-{key}") if name in options), None):
        return named
    variable = re.compile(rf"\(env: {re.escape(key)}\)")
    return next((name for name in options if variable.search(options[name].description)), None)


def is_one_of(flag: str, wanted: tuple[Flag, ...], options: Options) -> bool:
    return any(options.get(name) is options[flag] for other in wanted for name in other.names)


def words_for(flag: str, value: str, options: Options) -> list[str]:
    """A flag and its value, in the long form. The help lists a switch, and then its opposite."""
    names = [name for name, option in options.items() if option is options[flag]]
    if options[flag].values:
        return [next((name for name in names if name.startswith("--")), flag), value]
    long = [name for name in names if name.startswith("--")]
    own = next((name for name in names[names.index(flag) :] if name in long), flag)
    opposites = (name for name in long if name.startswith("--no-") != own.startswith("--no-"))
    return [own] if value.lower() not in FALSE else list(opposites)[:1]
