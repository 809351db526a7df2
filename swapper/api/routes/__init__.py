"""The endpoints, in the order in which they are matched."""

from . import (
    admin,
    cluster,
    dashboard,
    embed,
    inference,
    listing,
    llama_swap,
    logs,
    ollama,
    ollama_listing,
    passthrough,
    peers,
    resuming,
    router_mode,
    sessions,
    usage,
)

_PARTS = (
    *(inference, resuming, listing, ollama, embed, ollama_listing, router_mode),
    *(admin, sessions, usage, llama_swap, peers, logs, dashboard, cluster, passthrough),
)
ROUTES = [route for part in _PARTS for route in part.routes]
