"""The nested parts of the config. See `types` for the top level and a model."""

from dataclasses import MISSING
from typing import Any, Literal

from swapper.config import peer_rules
from swapper.config.decoding import Section, key
from swapper.config.units import GIB, KIB, MIB
from swapper.config.values import (
    Address,
    BudgetSize,
    Call,
    Command,
    Context,
    Count,
    Depth,
    HttpToken,
    Names,
    NatsUrls,
    Origin,
    Pattern,
    Period,
    Positive,
    RefreshInterval,
    RoutePath,
    Seconds,
    Secret,
    Size,
    Url,
)

Role = Literal["user", "admin"]
Input = Literal["text", "audio", "image", "video"]
Output = Literal["text", "audio", "image", "video", "decisions"]
NO_REUSE = "swapper opens a connection for each request"
NO_TUNNEL = "swapper has no Tailcat tunnel. Reach it over a VPN or an SSH tunnel"


class LoraScale(Section):
    id: Count = key(MISSING, "The adapter's position among those that the model loads, from 0.")
    scale: float = key(1.0, "How strongly it applies.")


class SlotTag(Section):
    slots: tuple[Count, ...] | None = key(None, "The slots that carry the tag. Default: all.")
    lora: tuple[LoraScale, ...] | None = key(None, "Adapter scales for requests with the tag.")


class Snapshots(Section):
    dir: str = key("", "Their folder. Default: $XDG_CACHE_HOME/swapper.")
    max_size: Size = key(20 * GIB, "The most disk space that they may take.")
    ttl: Seconds = key(7 * 86400, "Delete one that has not been used for this long. 0: never.")
    memory: BudgetSize = key("auto", "The most RAM that they may take. auto: half of what is free.")
    memory_dir: str = key("/dev/shm", "A folder that lies in RAM.")
    flush_after: Seconds = key(
        900, "Move one from RAM to the disk once it has been idle this long."
    )


class Ahead(Section):
    evaluate: bool = key(True, "Evaluate a conversation's next turn while its user reads.")
    swap: bool = key(True, "Bring back the model that a caller usually asks for next.")


class History(Section):
    keep: Period = key(90 * 86400, "Erase a request's figures after this long. 0: never.")


class Discovered(Section):
    context: Context | None = key(None, "Its context in tokens. Default: what fits, up to 32768.")
    args: Command | tuple[str, ...] = key((), "More arguments for its llama-server.")


class Discovery(Discovered):
    stores: bool | None = key(None, "Also serve the models that other programs have fetched.")


class PromptDefaults(Section):
    """What an Ollama model adds to a chat."""

    system: str = ""
    messages: tuple[tuple[str, str], ...] = ()  # roles and texts, ahead of the request's
    stop: tuple[str, ...] = ()
    template: str = ""  # the Modelfile's, in Go's template language
    manifest: str = ""  # the path of the model's entry in Ollama's store


class Ollama(Section):
    listen: Address = key("", "Serve Ollama's API at this address too, such as 127.0.0.1:11434.")


class Filters(Section):
    strip_params: Names = key((), "Fields to remove from requests, separated by commas.")
    old_strip_params: Names = key((), "The old spelling of stripParams.", name="strip_params")
    set_params: dict[str, Any] = key(
        {}, "Fields to set in requests. A key may be a dotted path, and with a final ? a default."
    )
    set_params_by_id: dict[str, dict[str, Any]] = key(
        {},
        "Fields to set, by the name that was asked for. Each name is an alias.",
        name="setParamsByID",
    )


class Timeouts(Section):
    connect: Seconds = key(30, "For opening a connection to the server. 0: none.")
    response_header: Seconds | None = key(None, "For its reply to begin. Default: none; peers 60.")
    keepalive: Seconds = key(0, "", unused=NO_REUSE)
    idle_conn: Seconds = key(0, "", unused=NO_REUSE)
    tls_handshake: Seconds = key(0, "", unused="`connect` covers the handshake")
    expect_continue: Seconds = key(0, "", unused="swapper sends a body without asking first")


class Advertised(Section):
    inputs: tuple[Input, ...] = key((), "What it reads.", name="in")
    outputs: tuple[Output, ...] = key((), "What it makes.", name="out")
    tools: bool = key(False, "Whether it calls tools.")
    reranker: bool = key(False, "Whether it is a reranker.")
    context: Count = key(0, "Its context length.")
    embeddings: bool = key(False, "Whether it makes embeddings.", lenient=True)
    voices: tuple[str, ...] = key((), "What GET /v1/audio/voices answers.", lenient=True)
    disable_auto: bool = key(False, "List only what is written here.", lenient=True)


class Compat(Section):
    ignore_websockets: bool = key(False, "Websockets neither load the model nor keep it loaded.")


class ParkRoutes(Section):
    sleep: Call = key(MISSING, "The call that frees its GPU memory, such as POST /sleep.")
    wake: Call | None = key(None, "The call that takes it back. None if a request does that.")


class Group(Section):
    members: tuple[str, ...] = key((), "Model ids.")
    swap: bool = key(True, "Its members run one at a time.")
    exclusive: bool = key(True, "A request for a member unloads the other groups.")
    persistent: bool = key(False, "Exclusive groups don't unload it.")


class Matrix(Section):
    vars: dict[str, str] = key({}, "Short names for model ids.")
    evict_costs: dict[str, Positive] = key({}, "How dear each is to unload.", name="evict_costs")
    sets: dict[str, str] = key({}, "Models that may run together, such as `(a | b) & c & +other`.")


class Capacity(Section):
    pools: dict[str, Positive] = key({}, "The size of each pool, in any unit.")


class RouterSettings(Section):
    groups: dict[str, Group] = key({}, "As the top-level key.")
    matrix: Matrix | None = key(None, "As the top-level key.")
    capacity: Capacity = key(Capacity(), "Pools that models' `capacities` must fit.", lenient=True)


class Router(Section):
    use: Literal["group", "matrix", "capacity"] = key("group", "Which of the settings applies.")
    settings: RouterSettings = key(RouterSettings(), "Groups, a matrix or pools.")


class Fifo(Section):
    priority: dict[str, int] = key({}, "By model. A higher one takes its turn sooner.")


class SchedulerSettings(Section):
    fifo: Fifo = key(Fifo(), "The queue's settings.")


class Scheduling(Section):
    use: Literal["fifo"] = key("fifo", "The only scheduler.")
    settings: SchedulerSettings = key(SchedulerSettings(), "Its settings.")


class Routing(Section):
    router: Router = key(Router(), "Which models may run together.")
    scheduler: Scheduling = key(Scheduling(), "The order of their turns.")


class OnStartup(Section):
    preload: tuple[str, ...] = key((), "Models to load, in order, at start and after a reload.")
    profile: str = key("", "The profile that is active at start and after a reload.", lenient=True)


class Hooks(Section):
    on_startup: OnStartup = key(OnStartup(), "What to do at start.", name="on_startup")


class Catalog(Section):
    path: RoutePath = key("", "Where the peer lists its models. Default: /v1/models.")
    refresh: RefreshInterval = key(0, "How often that is asked; 10 s at least. Default: 120 s.")
    limit: Count = key(0, "The most models that are taken from it. Default: 512.")
    transitive: bool = key(False, "Also take its aliases, and the models of its own peers.")


class Peer(Section):
    proxy: Url = key(MISSING, "The remote server's address.")
    models: tuple[str, ...] = key((), "Ids, and `add REGEX` or `remove REGEX`. Default: all.")
    catalog: Catalog | None = key(None, "How its list of models is fetched.", lenient=True)
    api_key: str = key("", "Sent in place of the client's key.")
    filters: Filters = key(Filters(), "Changes to requests.")
    timeouts: Timeouts = key(Timeouts(), "Towards the peer.")
    tailcat_key: Any = key(None, "", unused=NO_TUNNEL)

    @property
    def auth(self) -> dict[str, str]:
        """The headers that carry its key."""
        key = self.api_key
        return {"authorization": f"Bearer {key}", "x-api-key": key} if key else {}

    @property
    def named_models(self) -> tuple[str, ...]:
        return peer_rules.ids_among(self.models)

    @property
    def rules(self) -> tuple[peer_rules.Rule, ...]:
        """None of them if one is wrong, as the others could add what it was meant to remove."""
        try:
            return peer_rules.rules_among(self.models)
        except peer_rules.RuleError:
            return ()

    @property
    def catalog_settings(self) -> Catalog | None:
        """With the defaults filled in. None if the peer is not asked for its models."""
        if not (self.rules or self.catalog):
            return None
        given = self.catalog or Catalog()
        return Catalog(
            path=given.path or "/v1/models",
            refresh=given.refresh or 120,
            limit=given.limit or 512,
            transitive=given.transitive,
        )


class SelectorSettings(Section):
    spillover: Positive = key(1, "Requests on each live target before the next is started.")
    no_evict: bool = key(
        False, "With `fit`: refuse a request sooner than unload.", name="no_evict", lenient=True
    )


class Selector(Section):
    strategy: Literal["pin", "warm", "spillover", "fit"] = key(MISSING, "How a target is chosen.")
    targets: tuple[str, ...] = key(MISSING, "Models, aliases or peers' models.")
    settings: SelectorSettings = key(SelectorSettings(), "The strategy's settings.")
    name: str = key("", "A name for listings.")
    description: str = key("", "A description for listings.")
    unlisted: bool = key(False, "Leave it out of /v1/models.")
    metadata: dict[str, Any] = key({}, "Shown in listings.")


class Profile(Section):
    pins: dict[str, str | None] = key(MISSING, "Names to redirect while active; null disables one.")
    description: str = key("", "A description for listings.")


class Upstream(Section):
    ignore_paths: tuple[Pattern, ...] = key(
        (r".*\.(js|json|css|png|gif|jpg|jpeg|ico|txt)$",),
        "Paths under /upstream that load no model.",
    )


class Cors(Section):
    allowed_origins: tuple[Origin, ...] = key((), "Web origins that may call swapper.")
    allow_credentials: bool = key(False, "Let their pages send cookies and saved passwords.")
    allow_private_network: bool = key(False, "Let public pages reach a private address.")
    allowed_methods: tuple[HttpToken, ...] = key((), "The methods that a preflight allows.")
    allowed_headers: tuple[HttpToken, ...] = key((), "Its headers. Default: those asked for.")
    exposed_headers: tuple[HttpToken, ...] = key((), "Reply headers that pages may read.")
    max_age: Count = key(0, "Seconds for which a preflight holds. Default: 86400.")

    @property
    def mistake(self) -> str:
        """Why these settings can't be used, with the fix, if so."""
        if not self.allowed_origins and self != Cors():
            return "`allowedOrigins` is missing. List the sites that these settings are for"
        if "*" in self.allowed_origins and (self.allow_credentials or self.allow_private_network):
            cause = "`allowCredentials` and `allowPrivateNetwork` would let in every site"
            return f'{cause}. List your sites in place of "*"'
        return ""


class Security(Section):
    cors: Cors = key(Cors(), "What pages of other sites may do.")


class ApiKey(Section):
    secret: Secret = key(MISSING, "What the client sends.", name="key")
    name: str = key("", "What logs, metrics and request records call it.")
    role: Role = key("user", "A user may call its models. An admin may do everything.")
    models: tuple[str, ...] | None = key(None, "The models of a user. Default: all.")
    priority: Literal["low", "normal", "high"] = key("normal", "A higher one goes first.")
    concurrency: Positive | None = key(None, "Its requests that are served at once; more wait.")

    @classmethod
    def of(cls, entry: "str | ApiKey") -> "ApiKey":
        return cls(secret=entry, role="admin") if isinstance(entry, str) else entry


class Limits(Section):
    body_size: Size = key(64 * MIB, "A JSON body.")
    upload_size: Size = key(4 * GIB, "A body that is spooled to disk.")
    json_depth: Depth = key(128, "Levels of nesting in a JSON body.")
    json_values: Positive = key(2_000_000, "Names and values in a JSON body.")
    json_objects: Positive = key(250_000, "Objects and lists in a JSON body.")
    header_size: Size = key(128 * KIB, "The address and headers of a request.")
    body_timeout: Seconds = key(600, "The time in which a body must arrive. 0: any.")
    queued_requests: Positive = key(10_000, "Open requests, waiting or running.")
    queued_bytes: Size = key(2 * GIB, "Their JSON bodies together.")
    user_requests: Positive = key(1000, "Open requests of one key with the role user.")
    user_bytes: Size = key(256 * MIB, "Their JSON bodies together.")
    matrix_combinations: Positive = key(100_000, "Steps in writing out a matrix's combinations.")


class Cluster(Section):
    name: str = key(MISSING, "This node's name, which no other has.")
    nats: NatsUrls | tuple[NatsUrls, ...] = key(MISSING, "The NATS server, or several.")
    advertise: Url = key(MISSING, "The address at which the other nodes reach this one.")
    secret: Secret = key(MISSING, "Long, random, and the same on every node.")
    bucket: str = key("swapper", "The key-value bucket. Each cluster on one NATS needs its own.")
    replicas: Positive = key(1, "The bucket's copies, when it is made: 3 on a three-server NATS.")
    credentials: str = key("", "A NATS .creds file. A password or token goes in the URL.")
    tls_ca: str = key("", "The authority that signed NATS's certificate.")
    tls_cert: str = key("", "A client certificate for NATS.")
    tls_key: str = key("", "Its key.")

    @property
    def servers(self) -> list[str]:
        listed = [self.nats] if isinstance(self.nats, str) else self.nats
        return [url.strip() for urls in listed for url in urls.split(",")]
