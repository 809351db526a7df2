"""The endpoints, in the order in which they are matched."""

from . import admin, cluster, dashboard, inference, listing, llama_swap, logs, passthrough, resuming

_PARTS = inference, resuming, listing, admin, llama_swap, logs, dashboard, cluster, passthrough
ROUTES = [route for part in _PARTS for route in part.routes]
