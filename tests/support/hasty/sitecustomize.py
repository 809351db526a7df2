"""With this folder on PYTHONPATH, `stallTimeout` alone bounds swapper's own calls to a server."""

from swapper.runtime import instance

instance.HEALTH_PATIENCE = 0
