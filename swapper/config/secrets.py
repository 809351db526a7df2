"""The values that must never be shown in a log, an error or a status."""

import re
from collections.abc import Mapping
from itertools import pairwise

from swapper.config.types import Config

_SECRET_NAME = re.compile(r"(KEYS?|TOKEN|SECRET|PASS(WORD|WD)?|CREDENTIALS?|AUTH)(_|$)", re.I)
_SECRET_FLAG = re.compile(r"--api[-_]key|--hf[-_]token|-hft|--token|--password")
_SETTING = re.compile(r"\d{1,7}|true|false|none", re.IGNORECASE)  # as in MAX_TOKEN=4096
SHORTEST = 4  # hiding every "x" would make output unreadable, and protect nothing


def find_secrets(config: Config, environ: Mapping[str, str]) -> frozenset[str]:
    secrets = {*config.api_keys, *(peer.api_key for peer in config.peers.values())}
    if config.cluster:
        logins = (re.findall(r"[:/]([^:/@]+)@", url) for url in config.cluster.servers)
        secrets.update([config.cluster.secret], *logins)
    variables = list(environ.items())
    for model in config.models.values():
        variables += model.env
        words = [part for word in model.cmd for part in re.split(r"[\s=]+", word)]
        for name, value in pairwise(words):
            if _SECRET_FLAG.fullmatch(name) or (name.isupper() and _SECRET_NAME.search(name)):
                secrets.update(value.strip("'\"").split(","))
    named = (value for name, value in variables if _SECRET_NAME.search(name))
    secrets.update(value for value in named if not _SETTING.fullmatch(value))
    return frozenset(secret for secret in secrets if len(secret) >= SHORTEST)
