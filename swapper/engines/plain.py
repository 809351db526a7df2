"""The engine of a command that no other engine claims, such as vLLM's or whisper-server's."""

from swapper.engines.base import Engine
from swapper.engines.llama.command import identity, resolve


class PlainEngine(Engine):
    """It adds only the names of stored memory figures, which one hash gives for every server."""

    def fingerprint(self) -> str:
        return identity.launch_identity(self.model)

    def earlier_fingerprint(self) -> str:
        """The name of a figure that was stored while a container counted as llama-server's."""
        return resolve.fingerprint(self.model, resolve.server_of(self.model))
