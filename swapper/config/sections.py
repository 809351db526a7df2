"""The nested parts of the config. See `types` for the top level and a model."""

from dataclasses import MISSING
from typing import Any, Literal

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
    Names,
    NatsUrls,
    Pattern,
    Positive,
    Seconds,
    Secret,
    Size,
    Url,
)

Role = Literal["user", "admin"]
NO_REUSE = "swapper opens a connection for each request"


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


class Ollama(Section):
    listen: Address = key("", "Serve Ollama's API at this address too, such as 127.0.0.1:11434.")


class Filters(Section):
    strip_params: Names = key((), "Fields to remove from requests, separated by commas.")
    old_strip_params: Names = key((), "The old spelling of stripParams.", name="strip_params")
    set_params: dict[str, Any] = key({}, "Fields to set in requests. A key may be a dotted path.")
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
    inputs: tuple[Literal["text", "audio", "image"], ...] = key((), "What it reads.", name="in")
    outputs: tuple[Literal["text", "audio", "image"], ...] = key((), "What it makes.", name="out")
    tools: bool = key(False, "Whether it calls tools.")
    reranker: bool = key(False, "Whether it is a reranker.")
    context: Count = key(0, "Its context length.")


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


class RouterSettings(Section):
    groups: dict[str, Group] = key({}, "As the top-level key.")
    matrix: Matrix | None = key(None, "As the top-level key.")


class Router(Section):
    use: Literal["group", "matrix"] = key("group", "Which of the settings applies.")
    settings: RouterSettings = key(RouterSettings(), "Groups or a matrix.")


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


class Hooks(Section):
    on_startup: OnStartup = key(OnStartup(), "What to do at start.", name="on_startup")


class Peer(Section):
    proxy: Url = key(MISSING, "The remote server's address.")
    models: tuple[str, ...] = key(MISSING, "The models that it serves.")
    api_key: str = key("", "Sent in place of the client's key.")
    filters: Filters = key(Filters(), "Changes to requests.")
    timeouts: Timeouts = key(Timeouts(), "Towards the peer.")


class SelectorSettings(Section):
    spillover: Positive = key(1, "Requests on each live target before the next is started.")


class Selector(Section):
    strategy: Literal["pin", "warm", "spillover"] = key(MISSING, "How a target is chosen.")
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
