"""How nodes show each other that they know the secret, without sending it."""

import base64
import hashlib
import hmac
import secrets
from collections.abc import Iterable

import msgspec

from swapper.cluster.state import VERSION
from swapper.config.sections import Role
from swapper.scheduling.callers import Priority
from swapper.service.callers import Caller
from swapper.system.clock import Clock

HEADER = "x-swapper-cluster"
CLOCK_TOLERANCE = 300
_MAC_SIZE = 32


class NodeToken(msgspec.Struct, frozen=True, kw_only=True):
    """What a node signs for a request. It is good for that one request to that one node."""

    to: str
    path: str
    # The client's API key, which the entry node has checked.
    owner: str  # its digest
    key_name: str
    role: Role
    priority: Priority | None
    concurrency: int
    model: str  # empty unless it asks a model
    content: str  # a digest of the method, query and body, which `NodeAuth.sign` fills in
    at: float
    nonce: str
    version: int


def content_hasher(method: str, query: bytes) -> "hashlib._Hash":
    """The hash of a request's content, to which its body must still be added."""
    return hashlib.sha256(b"%s %s\n" % (method.encode(), query))


class NodeAuth:
    def __init__(self, secret: str, node: str, clock: Clock) -> None:
        self._secret = secret.encode()
        self._node = node
        self._clock = clock
        self._seen: dict[str, float] = {}  # nonces, oldest first

    def seal(self, purpose: bytes, data: bytes) -> bytes:
        return hmac.digest(self._secret, purpose + b" " + data, hashlib.sha256) + data

    def unseal(self, purpose: bytes, sealed: bytes) -> bytes:
        """Raises ValueError."""
        if not hmac.compare_digest(sealed, self.seal(purpose, sealed[_MAC_SIZE:])):
            raise ValueError("its cluster.secret differs")
        return sealed[_MAC_SIZE:]

    def token(self, to: str, path: str, caller: Caller, model: str = "") -> NodeToken:
        """A new token for a request that this node makes for the caller."""
        return NodeToken(
            to=to,
            path=path,
            owner=caller.owner,
            key_name=caller.name,
            role=caller.role,
            priority=caller.priority,
            concurrency=caller.concurrency,
            model=model,
            content="",
            at=self._clock.wall(),
            nonce=secrets.token_hex(12),
            version=VERSION,
        )

    def sign(self, given: NodeToken, method: str, query: bytes, body: Iterable[bytes]) -> str:
        """The value of the request's `HEADER`."""
        hasher = content_hasher(method, query)
        for chunk in body:
            hasher.update(chunk)
        whole = msgspec.structs.replace(given, content=hasher.hexdigest())
        return base64.b64encode(self.seal(b"pass", msgspec.json.encode(whole))).decode()

    def accept(self, header: str, path: str) -> NodeToken:
        """The token in a request's `HEADER`, with its content unchecked. Raises ValueError."""
        given = msgspec.json.decode(self.unseal(b"pass", base64.b64decode(header)), type=NodeToken)
        now = self._clock.wall()
        if abs(now - given.at) > CLOCK_TOLERANCE:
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
