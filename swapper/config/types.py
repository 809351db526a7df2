"""The config as frozen values. Each `key(...)` is a key of the file, spelled there in camelCase."""

from collections import Counter
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from swapper.config.decoding import Section, key
from swapper.config.listed import Listed
from swapper.config.macros import PORT
from swapper.config.sections import (
    NO_TUNNEL,
    Advertised,
    Ahead,
    ApiKey,
    Cluster,
    Compat,
    Cors,
    Discovery,
    Filters,
    Group,
    History,
    Hooks,
    Limits,
    Matrix,
    Ollama,
    ParkRoutes,
    Peer,
    Profile,
    PromptDefaults,
    Routing,
    Security,
    Selector,
    SlotTag,
    Snapshots,
    Timeouts,
    Upstream,
)
from swapper.config.values import (
    LOG_SOURCES,
    BudgetSize,
    Command,
    Context,
    Count,
    InheritedSeconds,
    LogLevel,
    LogSources,
    Origin,
    Positive,
    Preload,
    Seconds,
    SecondsOrLess,
    Secret,
    Size,
    Url,
    Variable,
)

COMFYUI = "comfyui_auto"  # the model behind /comfyui
WARM = "warm"  # a selector that needs no config
SNAPSHOTS_OFF = "snapshots are turned off in the config"
FOR_ITS_UI = "it belongs to llama-swap's own web page"


class Model(Section):
    id: str = ""
    port: int = field(default=0, compare=False)  # the first choice for ${PORT}; 0 without it
    found_at: Path | None = None  # its file, if it has no command in the config
    prompt_defaults: PromptDefaults = PromptDefaults()

    cmd: Command = key((), "The command that starts the server. No shell is involved.")
    cmd_stop: Command = key((), "Run in place of SIGTERM. ${PID} is the process's id.")
    proxy: Url = key(f"http://localhost:{PORT}", "Where that server listens.")
    env: tuple[Variable, ...] = key((), "NAME=value entries added to its environment.")
    check_endpoint: str = key("/health", "The path that answers 200 once it is ready, or none.")
    aliases: tuple[str, ...] = key((), "Other names for the model. * and ? make a pattern.")
    ttl: InheritedSeconds = key(None, "Unload after this long idle. 0: never. -1: globalTTL.")
    unload_timeout: Seconds = key(0, "Time from SIGTERM to SIGKILL. 0: the global value.")
    macros: dict[str, Any] = key({}, "Macros for this model only.")
    name: str = key("", "A name for listings.")
    description: str = key("", "A description for listings.")
    unlisted: bool = key(False, "Leave it out of /v1/models.")
    metadata: dict[str, Any] = key({}, "Shown in /v1/models.")
    capabilities: Advertised = key(Advertised(), "Shown in /v1/models.")
    use_model_name: str = key("", "Sent to the server as `model`.")
    filters: Filters = key(Filters(), "Changes to JSON requests.")
    concurrency_limit: int = key(0, "Refuse requests beyond this many, waiting or running.")
    timeouts: Timeouts = key(Timeouts(), "Towards the server.")
    send_loading_state: bool | None = key(None, "Overrides the global key.")
    compat: Compat = key(Compat(), "Allowances for particular servers.")
    capacities: dict[str, Count] = key({}, "What it takes of each pool.", lenient=True)
    evict_cost: Count = key(0, "With pools: its cost to unload.", name="evict_cost", lenient=True)
    disable_keep_alives: bool = key(
        False, "Each request has its own connection anyway.", lenient=True
    )
    health_check_timeout: SecondsOrLess = key(
        0, "", unused="as in llama-swap, the top-level one applies"
    )

    context: Context | None = key(None, "For a model without `cmd`: overrides discovered.context.")
    args: Command | tuple[str, ...] = key((), "For a model without `cmd`: follows discovered.args.")
    vram: Size | dict[str, Size] | None = key(None, "The memory it needs, or a size per device.")
    resident: bool = key(False, "Never unload it to make room for another model.")
    cpu_fallback: bool = key(False, "If it can't fit even alone, put fewer layers on the GPU.")
    slot_tags: dict[str, SlotTag] = key({}, "Slots reserved for requests that carry a tag.")
    rewrite_container: bool = key(True, "Add the slot folder to a docker run or podman run.")
    open_port: bool = key(False, "Its own port answers anyone, as a bare llama-server's does.")
    park: Literal["vllm", "sglang", "comfyui"] | ParkRoutes | None = key(
        None, "How its server frees the GPU and keeps running, so that it needn't be stopped."
    )
    preload: Preload | None = key(None, "idle: load it whenever its memory is free.")

    @property
    def launch(self) -> tuple[object, ...]:
        """What a running process can't take on without a restart."""
        command = self.cmd, self.cmd_stop, self.env, self.rewrite_container, self.park
        return *command, self.proxy, self.check_endpoint, self.open_port

    @property
    def fixed_address(self) -> str | None:
        """Models with the same fixed address can't run together."""
        if PORT in self.proxy:
            return None
        url = urlsplit(self.proxy)
        local = url.hostname in ("localhost", "127.0.0.1", "0.0.0.0", "::1", "::")
        return f"{'localhost' if local else url.hostname}:{url.port or url.scheme}"


@dataclass(frozen=True)
class PeerModel:
    peer_id: str
    name: str  # as the peer knows it
    peer: Peer
    listed: Listed | None = None  # if the peer has been asked, and lists it

    @property
    def id(self) -> str:
        return f"{self.peer_id}/{self.name}"


class Config(Section):
    secrets: frozenset[str] = field(default=frozenset(), repr=False)
    combinations: tuple[frozenset[str], ...] | None = None  # what the matrix lets run together
    pools: dict[str, int] = field(default_factory=dict)  # of the capacity router, if that is used
    evict_costs: dict[str, int] = field(default_factory=dict)
    discovers_models: bool = False  # in folders or stores
    has_pulled: bool = False  # at some time, so that such models are served too
    unusable: dict[str, str] = field(default_factory=dict)  # models in a store, with the reason
    # By peer, the rows of its list that are to be served. The runtime fills this in.
    peer_lists: dict[str, tuple[Listed, ...]] = field(default_factory=dict, compare=False)

    models: dict[str, Model] = key({}, "The models, by the id that clients ask for.")
    macros: dict[str, Any] = key({}, "Values that ${name} stands for.")
    start_port: Positive = key(5800, "The first value of ${PORT}.")
    health_check_timeout: SecondsOrLess = key(
        120, "How long a model may take to load; 15 s at least."
    )
    global_ttl: Seconds = key(0, "The ttl of models that give none.", name="globalTTL")
    unload_timeout: Seconds = key(10, "Time from SIGTERM to SIGKILL when a model is stopped.")
    log_level: LogLevel = key("info", "The least that is logged: debug, info, warn or error.")
    key_entries: tuple[Secret | ApiKey, ...] = key(
        (), "Keys that clients must present. A plain string is an admin's.", name="apiKeys"
    )
    groups: dict[str, Group] = key({}, "Which models may run together.")
    matrix: Matrix | None = key(None, "Which models may run together, as expressions.")
    routing: Routing = key(Routing(), "The newer spelling of groups and matrix, and priorities.")
    hooks: Hooks = key(Hooks(), "Models to preload, and the first profile.")
    peers: dict[str, Peer] = key({}, "Remote servers whose models are offered here too.")
    selectors: dict[str, Selector] = key({}, "Names that stand for one of several models.")
    profiles: dict[str, Profile | tuple[str, ...]] = key({}, "Sets of renames to switch between.")
    upstream: Upstream = key(Upstream(), "Settings of the /upstream routes.")
    send_loading_state: bool = key(False, "Show a waiting chat stream its progress as reasoning.")
    include_aliases_in_list: bool = key(False, "Give aliases their own rows in /v1/models.")
    log_time_format: str = key("", "A Go layout name, such as rfc3339. Default: the time of day.")
    log_to_stdout: LogSources = key("proxy", "both, none, or a list of proxy, upstream and http.")
    global_concurrency_limit: Count = key(
        0, "Refuse inference requests beyond this many, over all models.", lenient=True
    )
    max_request_body_mb: Positive | None = key(
        None, "The largest body for a model, in MiB.", name="maxRequestBodyMB", lenient=True
    )
    security: Security = key(Security(), "Settings for browsers.", lenient=True)
    metrics_max_in_memory: Count = key(1000, "How many finished requests are remembered.")
    log_requests: Any = key(None, "", unused="every request is logged")
    capture_buffer: Any = key(None, "", unused="swapper never records prompts or replies")
    store: Any = key(None, "", unused="swapper needs no database, and keeps no captures")
    helpagent: Any = key(
        None, "", unused="swapper has no help agent, and no /api/mcp", lenient=True
    )
    tailcat: Any = key(None, "", unused=NO_TUNNEL, lenient=True)
    performance: Any = key(None, "", unused=FOR_ITS_UI)
    ui: Any = key(None, "", unused=FOR_ITS_UI)

    budget: BudgetSize | dict[str, BudgetSize] | None = key(
        None, "The memory that models may take together: auto, a size, or one of them per device."
    )
    discovered: Discovery = key(Discovery(), "For every model that was found as a file.")
    default_model: str = key("", "The model for requests that name none.")
    ollama: Ollama = key(Ollama(), "Ollama's API, which is always served under /ollama.")
    session_cookie: bool = key(False, "Hand out the cookie swapper_session.")
    snapshots: Snapshots | bool = key(Snapshots(), "Saved KV caches; false turns them off.")
    fair_share: bool = key(True, "Callers take turns; false keeps one queue for each model.")
    ahead: Ahead | bool = key(Ahead(), "Work that is done while users read; false turns it off.")
    history: History | bool = key(History(), "The figures of past requests; false keeps none.")
    log_format: Literal["text", "json"] = key("text", "How the log is printed.")
    limits: Limits = key(Limits(), "Caps on sizes and counts, well above real use.")
    cluster: Cluster | None = key(None, "Join other machines, through NATS.")
    hold_turns: bool = key(
        True, "Let a turn earn its swap. false: it gives way once it has drained."
    )
    keep_alive_after: Seconds = key(30, "Send a waiting stream its 200 and keep-alives after this.")
    stall_timeout: Seconds = key(600, "End a stream that has stopped moving for this long.")
    shutdown_timeout: Seconds = key(300, "How long a shutdown waits for running replies.")
    allowed_origins: tuple[Origin, ...] = key((), "Web origins that may call swapper with no key.")
    allowed_hosts: tuple[str, ...] = key((), "Host names by which browsers may reach it.")

    @cached_property
    def api_keys(self) -> dict[str, ApiKey]:
        """By what the client sends."""
        return {entry.secret: entry for entry in map(ApiKey.of, self.key_entries)}

    @cached_property
    def aliases(self) -> dict[str, str]:
        aliases = {alias: model.id for model in self.models.values() for alias in model.aliases}
        for profile, members in self.profiles.items():  # the old form, called as profile:model
            for name in members if isinstance(members, tuple) else ():
                if (found := name if name in self.models else aliases.get(name)) is not None:
                    aliases.setdefault(f"{profile}:{name}", found)
                    aliases.setdefault(f"{profile}:{found}", found)
        return aliases

    @cached_property
    def peer_models(self) -> dict[str, PeerModel]:
        """By `peer/model`, and by the bare name where only one peer has it.

        What a peer lists can't take a name away from anything that the config has.
        """
        named: list[PeerModel] = []
        chosen: list[PeerModel] = []
        for id, peer in self.peers.items():
            rows = {row.id: row for row in self.peer_lists.get(id, ())}
            named += (PeerModel(id, n, peer, rows.pop(n, None)) for n in peer.named_models)
            chosen += (PeerModel(id, row.id, peer, row) for row in rows.values())
        found = _by_sole_name(named) | {model.id: model for model in named}

        taken = {*self.models, *self.aliases, *self.selectors}
        taken.update(*(p.pins for p in self.profiles.values() if isinstance(p, Profile)))
        for model in chosen:
            if model.id not in taken:
                found.setdefault(model.id, model)
        served = [model for model in [*named, *chosen] if found.get(model.id) is model]
        for name, model in _by_sole_name(served).items():
            if name.partition(":")[0] != WARM and not self.find(name):
                found.setdefault(name, model)
        return found

    @cached_property
    def ports(self) -> frozenset[int]:
        """The ports that some model counts on."""
        fixed = (urlsplit(m.proxy).port or 0 for m in self.models.values() if m.fixed_address)
        return frozenset({*fixed, *(model.port for model in self.models.values())})

    @cached_property
    def group_of(self) -> dict[str, str]:
        return {member: name for name, group in self.groups.items() for member in group.members}

    @cached_property
    def alias_patterns(self) -> list[str]:
        """Longest first, so that `claude-haiku-*` wins over `claude-*`."""
        return sorted((a for a in self.aliases if is_pattern(a)), key=len, reverse=True)

    @cached_property
    def printed_logs(self) -> frozenset[str]:
        """Those of proxy, upstream and http that go to standard output."""
        if self.log_to_stdout == "both":
            return LOG_SOURCES
        return LOG_SOURCES.intersection(self.log_to_stdout.split(","))

    @cached_property
    def cors(self) -> Cors:
        """The defaults, if `security.cors` has a mistake."""
        return Cors() if self.security.cors.mistake else self.security.cors

    @property
    def first_profile(self) -> str | None:
        """The one that is active at start and after a reload."""
        name = self.hooks.on_startup.profile
        return name if isinstance(self.profiles.get(name), Profile) else None

    @property
    def snapshot_settings(self) -> Snapshots:
        """The defaults, where `snapshots` is only true or false."""
        return self.snapshots if isinstance(self.snapshots, Snapshots) else Snapshots()

    @property
    def ahead_settings(self) -> Ahead:
        if isinstance(self.ahead, Ahead):
            return self.ahead
        return Ahead(evaluate=self.ahead, swap=self.ahead)

    @property
    def history_settings(self) -> History | None:
        if isinstance(self.history, History):
            return self.history
        return History() if self.history else None

    @property
    def why_no_snapshots(self) -> str | None:
        if not self.snapshots:
            return SNAPSHOTS_OFF
        return "snapshots.maxSize is 0" if self.snapshot_settings.max_size == 0 else None

    def may_be_a_file(self, name: str) -> bool:
        """Then it is no mistake if there is no such model: its file may have gone."""
        return self.discovers_models or (self.has_pulled and "/" in name)

    def may_be_listed(self, name: str) -> bool:
        """Whether it names a model of a peer whose models are only known once it has been asked."""
        prefixes = (f"{id}/" for id, peer in self.peers.items() if peer.rules)
        return any(name.startswith(prefix) and name != prefix for prefix in prefixes)

    def redact(self, text: str) -> str:
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, "[secret]")
        return text

    def find(self, name: str) -> Model | None:
        """The model with this id, else this alias, else a pattern that matches."""
        if name in self.models:
            return self.models[name]
        if name not in self.aliases:
            name = next((p for p in self.alias_patterns if fnmatchcase(name, p)), name)
        return self.models[self.aliases[name]] if name in self.aliases else None

    def preferred_by_warm(self, name: str) -> str | None:
        """NAME for `warm:NAME`, empty for `warm`, and None for any other or a configured name."""
        first, _, preferred = name.partition(":")
        is_taken = first != WARM or name in self.selectors or self.destination(name, patterns=False)
        return None if is_taken else preferred

    def destination(self, name: str, *, patterns: bool = True) -> Model | PeerModel | None:
        """As `find`, with the peers' models ahead of patterns."""
        if name in self.models or name in self.aliases:
            return self.find(name)
        return self.peer_models.get(name) or (self.find(name) if patterns else None)


def _by_sole_name(models: list[PeerModel]) -> dict[str, PeerModel]:
    offers = Counter(model.name for model in models)
    return {model.name: model for model in models if offers[model.name] == 1}


def is_pattern(alias: str) -> bool:
    return "*" in alias or "?" in alias
