"""Hashes. They name and validate what users have stored, so none may ever change."""

import hashlib
from pathlib import Path
from typing import Any, cast

import msgspec
import xxhash


def digest(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(parts, order="sorted"))


def key_digest(key: bytes) -> bytes:
    return hashlib.sha256(b"swapper owner " + key).digest()


def owner_for(key: str) -> str:
    """Whose caches an API key has."""
    return key_digest(key.encode()).hex()[:32]


def checksum(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return str(hashlib.file_digest(file, cast(Any, xxhash.xxh3_128)).hexdigest())


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
