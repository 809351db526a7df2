"""How nodes show each other that they know the secret, without sending it."""

import base64
import hashlib
import hmac
import secrets
import time
from collections.abc import Iterable

import msgspec
from msgspec import UNSET, UnsetType

from swapper.cluster.state import VERSION

HEADER = "x-swapper-cluster"
CLOCK_TOLERANCE = 300
_MAC_SIZE = 32


class NodeToken(msgspec.Struct, frozen=True):
    """Good for one request to one node."""

    to: str
    path: str
    owner: str = ""  # the digest of the client's API key, which the entry node has checked
    model: str = ""
    at: float = msgspec.field(default_factory=time.time)
    nonce: str = msgspec.field(default_factory=lambda: secrets.token_hex(12))
    version: int = VERSION
    # The first release sends none of these, and passes over them.
    key_name: str | UnsetType = UNSET
    role: str | UnsetType = UNSET
    content: str | UnsetType = UNSET  # a digest of the method, query and body


def content_hasher(method: str, query: bytes) -> "hashlib._Hash":
    """Feed it the body."""
    return hashlib.sha256(b"%s %s\n" % (method.encode(), query))


class NodeAuth:
    def __init__(self, secret: str, node: str) -> None:
        self._secret, self._node = secret.encode(), node
        self._seen: dict[str, float] = {}  # nonces, oldest first

    def seal(self, purpose: bytes, data: bytes) -> bytes:
        return hmac.digest(self._secret, purpose + b" " + data, hashlib.sha256) + data

    def unseal(self, purpose: bytes, sealed: bytes) -> bytes:
        """Raises ValueError."""
        if not hmac.compare_digest(sealed, self.seal(purpose, sealed[_MAC_SIZE:])):
            raise ValueError("its cluster.secret differs")
        return sealed[_MAC_SIZE:]

    def header(self, given: NodeToken) -> str:
        return base64.b64encode(self.seal(b"pass", msgspec.json.encode(given))).decode()

    def sign(self, given: NodeToken, method: str, query: bytes, body: Iterable[bytes]) -> str:
        hasher = content_hasher(method, query)
        for chunk in body:
            hasher.update(chunk)
        return self.header(msgspec.structs.replace(given, content=hasher.hexdigest()))

    def accept(self, header: str, path: str) -> NodeToken:
        """Raises ValueError."""
        given = msgspec.json.decode(self.unseal(b"pass", base64.b64decode(header)), type=NodeToken)
        if abs((now := time.time()) - given.at) > CLOCK_TOLERANCE:
            raise ValueError("the two clocks are over five minutes apart")
        while self._seen and next(iter(self._seen.values())) < now - 2 * CLOCK_TOLERANCE:
            del self._seen[next(iter(self._seen))]
        is_for_this = (given.to, given.path, given.version) == (self._node, path, VERSION)
        if not is_for_this or given.nonce in self._seen:
            raise ValueError("it was made for another request")
        self._seen[given.nonce] = now
        return given

    def receipt(self, given: NodeToken) -> str:
        """What the answering node shows in return."""
        return self.seal(b"receipt", given.nonce.encode())[:_MAC_SIZE].hex()
