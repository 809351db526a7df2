"""What another server says of a model in its own list."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from swapper.config.sections import Advertised


@dataclass(frozen=True, kw_only=True)
class Listed:
    """Peers' lists are stored with these fields."""

    id: str
    is_second_hand: bool = False  # an alias there, or a model of that server's own peers
    name: str = ""
    description: str = ""
    owner: str = ""
    status: str = ""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    capabilities: Advertised = Advertised()
