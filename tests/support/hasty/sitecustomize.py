"""With this folder on PYTHONPATH, `stallTimeout` alone bounds swapper's own calls to a server."""

from swapper.runtime.models import process

process.patience_for_calls = lambda stall_timeout: stall_timeout
