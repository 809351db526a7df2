"""llama-swap's flags, which are written as in Go: with one dash or two, and `=true` or `=false`."""

import re

from swapper.errors import CommandError

_WITH_VALUES = ("config", "config-dir", "listen", "tls-cert-file", "tls-key-file")
_SWITCHES = ("watch-config", "validate")
_FLAG = re.compile(r"--?([a-z-]+)(=.*)?", re.S)
_TRUE = (None, "=1", "=t", "=T", "=true", "=True", "=TRUE")
_FALSE = ("=0", "=f", "=F", "=false", "=False", "=FALSE")


def respelled(words: list[str]) -> list[str]:
    """The words with those flags as argparse takes them. Raises CommandError for the tunnel."""
    result = []
    for word in words:
        found = _FLAG.fullmatch(word)
        name, value = found.groups() if found else ("", None)
        if name == "listen-tailcat":
            cause = "swapper has no Tailcat tunnel"
            fix = "Remove the flag, and reach it through a VPN, or with -listen and apiKeys"
            raise CommandError(f"-listen-tailcat: {cause}. {fix}.")
        if name in _WITH_VALUES or name == "help":
            result.append(f"--{name}{value or ''}")
        elif name in _SWITCHES and value in _TRUE:
            result.append(f"--{name}")
        elif not (name in _SWITCHES and value in _FALSE):
            result.append(word)
    return result
