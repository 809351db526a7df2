"""A request on its way to a server, and that server."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from urllib.parse import unquote

from starlette.datastructures import Headers
from starlette.requests import Request

from swapper.api.dialects import dialect_of
from swapper.api.dialects.base import Dialect
from swapper.api.dialects.body import Body
from swapper.api.dialects.cache_options import read_conversation
from swapper.api.dialects.demands import demands_of
from swapper.api.guards.access import RawHeaders, without_keys
from swapper.api.relay import pieces, resumable
from swapper.api.relay.payloads import Payload, RawBody
from swapper.cache.conversations import Conversation
from swapper.config.sections import Peer
from swapper.config.types import Config
from swapper.engines import settings
from swapper.engines.capabilities import Ability
from swapper.engines.settings import Setting
from swapper.errors import Refusal, quote
from swapper.runtime import Lease, Runtime, Served
from swapper.scheduling.callers import Priority
from swapper.system.machine import Machine

PEERS_HEADER_TIMEOUT = 60
PRIORITY_HEADER = "X-Swapper-Priority"
# llama-server's other routes for audio and for embeddings empty their slot when they end.
_TAKE_ANY_SLOT = ("/v1/audio/transcriptions", "/audio/transcriptions", "/v1/systemone")


def for_peer(headers: RawHeaders, config: Config) -> RawHeaders:
    """Less swapper's keys, and what a browser has said of its page, which a peer may refuse."""

    def is_of_page(name: bytes) -> bool:
        is_fetch_metadata = name.startswith((b"sec-fetch-", b"access-control-request-"))
        return is_fetch_metadata or name in (b"origin", b"referer")

    return without_keys([pair for pair in headers if not is_of_page(pair[0])], config.api_keys)


@dataclass
class Outbound:
    """A client's request, as it will be sent on."""

    method: str
    path: str
    query: bytes
    headers: RawHeaders
    body: Payload
    dialect: Dialect | None = None  # if it generates text, and then the body is JSON
    chat: Body | None = None  # the body, as that dialect translates it
    is_poll: bool = False  # it neither loads the model nor keeps it loaded
    ttl: float | None = None  # for its model, afterwards
    name: str = ""  # by which its model was asked for, after any profile and selector
    reply_headers: RawHeaders = field(default_factory=list)

    @classmethod
    def of(cls, request: Request, path: str, body: Payload) -> "Outbound":
        return cls(
            method=request.method,
            path=path,
            query=request.scope["query_string"],
            headers=request.scope["headers"],
            body=body,
            dialect=dialect_of(path) if isinstance(body, Body) else None,
        )

    @property
    def wants_stream(self) -> bool:
        body = self.body
        return bool(self.dialect and isinstance(body, Body) and self.dialect.wants_stream(body))

    @property
    def chat_path(self) -> str:
        """The server's route for the translated chat request."""
        assert self.dialect
        assert isinstance(self.body, Body)
        return self.dialect.server_path(self.body)

    @property
    def server_path(self) -> str:
        return self.chat_path if self.chat else unquote(self.path)

    @property
    def embeds_or_ranks(self) -> bool:
        paths = pieces.EMBEDDING_PATHS | pieces.RANKING_PATHS
        return self.method == "POST" and self.server_path in paths

    def priority(self, of_key: Priority | None) -> Priority:
        """A request may only lower its key's. `of_key` is None with no keys. Raises Refusal."""
        asked = Headers(raw=self.headers).get(PRIORITY_HEADER, "").strip()
        if asked and asked.upper() not in Priority.__members__:
            message = f"{PRIORITY_HEADER} must be low, normal or high, and not {quote(asked)}."
            raise Refusal("invalid_request", message)
        if isinstance(self.body, Body) and self.body.get("service_tier") == "flex":
            return Priority.LOW
        if not asked:
            return of_key or Priority.NORMAL
        return min(Priority[asked.upper()], of_key or Priority.HIGH)

    @property
    def stream_name(self) -> str | None:
        """The name by which the client may ask for its streamed reply again."""
        if not self.wants_stream:
            return None
        names = (value for name, value in self.headers if name == resumable.HEADER)
        return next(names, b"").decode(errors="replace") or None

    def as_setting(self) -> Setting | None:
        """The request as a setting, if it changes its server for later requests."""
        path = unquote(self.path)
        body = self.body
        if self.method != "POST" or path not in settings.PATHS or not isinstance(body, RawBody):
            return None
        if (body.file.size or 0) > settings.LARGEST:
            return None
        return Setting(path, body.content_type, b"".join(body.read()))

    def demands(self) -> frozenset[Ability]:
        """What the request's model must be able to take, beside text."""
        if not (self.dialect and isinstance(self.body, Body)):
            return frozenset()
        return demands_of(self.dialect.as_chat(self.body) or self.body)

    def read_conversation(self) -> Conversation | None:
        """The conversation that the request continues, if it takes a slot. This sets `chat`."""
        if self.method == "POST" and unquote(self.path) in _TAKE_ANY_SLOT:
            return Conversation.in_any_slot()
        if not (self.dialect and isinstance(self.body, Body)):
            return None
        self.chat = self.chat or self.dialect.as_chat(self.body)
        spoken = dialect_of(self.chat_path) if self.chat else self.dialect
        headers = Headers(raw=self.headers)
        return read_conversation(headers, spoken, self.chat or self.body) if spoken else None


@dataclass(frozen=True, kw_only=True)
class Target:
    """The server that a request goes to: a model's, a peer, or another node."""

    machine: Machine
    url: str
    auth: dict[str, str]  # replaces the client's credentials, if not empty
    connect_timeout: float = 30
    header_timeout: float = 0
    may_keep_streams: bool = False  # else it is not told a stream's name
    may_report_progress: bool = False  # that ends its pings, so it takes swapper's keep-alives
    served: Served | None = None  # if it is a model of this machine
    sign: Callable[[str, bytes, Iterable[bytes]], str] | None = None  # method, query and body
    receipt: str | None = None  # what another node must answer with, to show that it is one
    own_names: tuple[str, ...] = ()  # that it may give as `model`, and clients can't ask for
    redact: Callable[[str], str] = str

    @classmethod
    def of_model(cls, served: Served, config: Config) -> "Target":
        model = served.model
        server = served.server
        # Without keys of swapper's own, the command's key is what guards its server.
        needs_clients_key = server.access.has_own_key and not config.api_keys
        names = (server.name_in_replies, model.use_model_name) if server.capabilities else ()
        return cls(
            machine=server.machine,
            url=server.url,
            auth={} if needs_clients_key else server.access.auth,
            connect_timeout=model.timeouts.connect,
            header_timeout=model.timeouts.response_header or 0,
            may_keep_streams=not server.shares_streams and len(config.api_keys) < 2,
            may_report_progress=bool(server.capabilities and config.keep_alive_after),
            served=served,
            own_names=tuple(n for n in names if n and model.id not in (n, config.aliases.get(n))),
            redact=config.redact,
        )

    @classmethod
    def of_peer(cls, peer: Peer, runtime: Runtime) -> "Target":
        header_timeout = peer.timeouts.response_header
        return cls(
            machine=runtime.machine,
            url=peer.proxy,
            auth=peer.auth,
            connect_timeout=peer.timeouts.connect,
            header_timeout=PEERS_HEADER_TIMEOUT if header_timeout is None else header_timeout,
            may_keep_streams=len(runtime.config.api_keys) < 2,
            redact=runtime.config.redact,
        )

    @property
    def lease(self) -> Lease | None:
        """The request's lease. One that only watches the model, or goes elsewhere, has none."""
        return self.served if isinstance(self.served, Lease) else None

    @property
    def is_llama(self) -> bool:
        return self.served is not None and self.served.server.capabilities is not None

    @property
    def is_known(self) -> bool:
        """Whether the server is known to write a whole reply, and the end of a stream, at once."""
        return bool(self.receipt or self.is_llama)
