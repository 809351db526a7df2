"""Keeping keys apart in the prefix caches of vLLM and SGLang, which both take a `cache_salt`."""

import re
import secrets

from swapper.config.types import Model
from swapper.engines.capabilities import Fields
from swapper.system.hashing import digest

_TAKES_SALT = re.compile(r"vllm|sglang", re.IGNORECASE)
_PEPPER = secrets.token_hex()  # such a cache does not outlive swapper


def salt_fields(model: Model, owner: str) -> Fields:
    """The salt for a request that generates text. Empty for servers that might refuse it."""
    is_known = _TAKES_SALT.search(" ".join([*model.cmd, str(model.park)]))
    return {"cache_salt": digest(_PEPPER, owner)} if owner and is_known else {}
