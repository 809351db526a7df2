"""What somebody may have meant by a command or a flag that swapper doesn't have. Pure."""

import difflib
from collections.abc import Collection, Iterable, Sequence

from swapper.system.storage import homes

# The words of other programs, by the command of swapper's that does the same.
_SYNONYMS = {
    "serve": ("start", "server"),
    "run": ("chat",),
    "pull": ("download", "fetch", "get", "models download", "models add"),
    "usage": ("history", "stats"),
    "resume": ("unpause",),
    "models list": ("ls", "models ls"),
    "models show": ("show", "info", "inspect", "models info", "models inspect"),
    "models unload": ("models stop", "kill"),
    "models remove": ("delete", "models rm", "models delete", "models uninstall"),
    "config check": ("validate", "config validate"),
    "engine install": ("install", "engine update", "engine upgrade"),
    "sessions list": ("sessions ls",),
    "sessions forget": ("sessions rm", "sessions remove", "sessions delete", "sessions clear"),
    "service uninstall": ("service remove", "service rm", "service delete"),
}
# What no one command does.
_ADVICE = {
    ("uninstall",): (
        "`swapper service uninstall` removes its service, and `swapper rm NAME` a model. "
        'To remove swapper itself, see "Removing it" in docs/getting-started.md.'
    ),
    ("update", "upgrade"): (
        "`swapper pull NAME` updates a model, and `swapper engine install` updates llama.cpp. "
        'For swapper itself, see "Upgrading" in docs/getting-started.md.'
    ),
    ("engine uninstall", "engine remove", "engine rm"): (
        f"To remove it, delete {homes.SHOWN_ENGINES}."
    ),
    ("restart", "service start", "service stop", "service restart", "service status"): (
        "For the service, use systemctl, as in `systemctl --user restart swapper`."
    ),
    ("create", "cp", "push", "upload", "models create", "models push", "models upload"): (
        "swapper makes and uploads no models. `swapper serve PATH` serves your own files."
    ),
}
_ROUTERS_FLAGS = ("--models-dir", "--models-preset")


def mistyped(word: str, names: Iterable[str]) -> str | None:
    """The name of which the word may be a slip.

    It must begin with the same letter, as `uninstall` is no slip for `install`.
    """
    word = word.lower()
    candidates = [name for name in names if name[:1] == word[:1]]
    close = difflib.get_close_matches(word, candidates, n=1, cutoff=0.7)
    return next(iter(close), None)


def for_command(group: str, word: str, commands: Iterable[str]) -> str:
    """A sentence or two, or nothing. `group` is what stood before the word, such as `models`."""
    advice = _advice_by_words(list(commands))
    prefix = f"{group} ".lstrip()
    in_group = [words.removeprefix(prefix) for words in advice if words.startswith(prefix)]
    meant = mistyped(word, (words for words in in_group if " " not in words))
    for words in (prefix + word.lower(), word.lower(), f"{prefix}{meant or ''}"):
        if words in advice:
            return advice[words]
    return ""


def _advice_by_words(commands: Collection[str]) -> dict[str, str]:
    """A command also goes by its last word alone, unless that has another meaning."""
    meanings = {command.split()[-1]: command for command in reversed(list(commands))}
    meanings |= {words: command for command, known in _SYNONYMS.items() for words in known}
    meanings |= {command: command for command in commands}
    advice = {words: f"Did you mean `swapper {command}`?" for words, command in meanings.items()}
    return advice | {words: text for known, text in _ADVICE.items() for words in known}


def for_flags(words: Sequence[str], flags: Iterable[str]) -> str:
    """A sentence on the first of the words that is like a known flag, or nothing."""
    names = [flag.lstrip("-") for flag in flags]
    for word in words:
        if word.startswith(_ROUTERS_FLAGS):
            return "Write `swapper serve FOLDER --config PRESETS.ini`"
        meant = mistyped(word.lstrip("-").partition("=")[0], names)
        if meant and word.startswith("-"):
            return f"Did you mean `--{meant}`?"
    return ""
