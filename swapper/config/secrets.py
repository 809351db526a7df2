"""The values that must never be shown in a log, an error or a status."""

import os
import re
from collections.abc import Mapping
from itertools import pairwise

from swapper.config.types import Config

_PASSWORD = r"SECRET|PASS(WORD|WD|PHRASE)?"
_SECRET_NAME = re.compile(rf"(KEYS?|TOKEN|CREDENTIALS?|AUTH|{_PASSWORD})(_|$)", re.I)
_PASSWORD_NAME = re.compile(rf"({_PASSWORD})$", re.I)
_LOOKALIKE = re.compile(r"(ASK|BY|COM|MULTI)PASS|(MON|DON|HOT|TUR)KEYS?", re.I)
# Such a variable tells something about a secret, as AUTH_TYPE and TOKEN_FILE do.
_DESCRIBING_NAME = re.compile(
    r"_(FILE|PATH|DIR|SOCK|SOCKET|URL|URI|HOST|ENDPOINT|DOMAIN|TYPE|MODE|METHOD|SCHEME|FORMAT"
    r"|BACKEND|PROVIDER|SOURCE|STORE|HELPER|ALGORITHM|POLICY|NAME|USER|USERNAME|HEADER|PREFIX"
    r"|REQUIRED?|ENABLED?|TIMEOUT|TTL|LIMIT|LENGTH|PORT)$",
    re.I,
)
_SECRET_FLAG = re.compile(r"--api[-_]key|--hf[-_]token|-hft|--token|--password")
# A variable that is passed on or removed, so that the next word is not its value.
_ONLY_A_NAME = re.compile(r"(?<!\S)(-[eu]|--env|--unset|unset|export) [A-Z0-9_]+(?!\S)")

_SWITCH = re.compile(
    r"true|false|none|null|never|always|auto|default|(en|dis)abled?|required|optional", re.I
)
_NUMBER = re.compile(r"\d{1,7}")
_WORD = r"([A-Z]?[a-z]{1,15}|[A-Z]{1,15})\d{0,3}|\d{1,7}[a-z]{0,3}"
_WORDS = re.compile(rf"(https?://)?({_WORD})([-_./:]({_WORD}))*/?")
SHORTEST = 4  # hiding every "x" would make output unreadable, and protect nothing


def find_secrets(config: Config, environ: Mapping[str, str]) -> frozenset[str]:
    secrets = {*config.api_keys, *(peer.api_key for peer in config.peers.values())}
    if config.cluster:
        logins = (re.findall(r"[:/]([^:/@]+)@", url) for url in config.cluster.servers)
        secrets.update([config.cluster.secret], *logins)
    variables = list(environ.items())
    for model in config.models.values():
        variables += model.env
        words = re.split(r"[\s=]+", _ONLY_A_NAME.sub("", " ".join(model.cmd)))
        for name, quoted in pairwise(words):
            value = quoted.strip("'\"")
            if _SECRET_FLAG.fullmatch(name) or (name.isupper() and _holds_secret(name, value)):
                secrets.update(value.split(","))
    secrets.update(value for name, value in variables if _holds_secret(name, value))
    return frozenset(secret for secret in secrets if len(secret) >= SHORTEST)


def _holds_secret(name: str, value: str) -> bool:
    """Whether a variable's value must be hidden. In doubt it is."""
    if not _SECRET_NAME.search(_LOOKALIKE.sub("", name)) or _SWITCH.fullmatch(value):
        return False
    if _PASSWORD_NAME.search(name):  # people choose these, so they may look like anything
        return True
    if _NUMBER.fullmatch(value):  # as in MAX_TOKEN=4096
        return name.upper().endswith("KEY")
    if _DESCRIBING_NAME.search(name) and (_WORDS.fullmatch(value) or value.startswith("/")):
        return False
    return not _is_path(value)


def _is_path(value: str) -> bool:
    """A key in Base64 may begin with a slash too, but not with the name of a folder."""
    if value.startswith(("~/", "./", "../")):
        return True
    if re.match(r"[A-Za-z]:[\\/]|\.\.?\\", value):
        return True
    top = re.match(r"/[^/]+/", value)
    return top is not None and os.path.isdir(top[0])  # noqa: PTH112 (it never raises)
