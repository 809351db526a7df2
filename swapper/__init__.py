"""swapper's interface is its CLI, config and HTTP API. The Python modules are internal."""

__version__ = "0.2.0"
