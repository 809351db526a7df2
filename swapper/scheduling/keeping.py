"""Which of the running models are most worth keeping. Pure."""

import math
from collections.abc import Sequence
from typing import NamedTuple

# Load times are noisy, so two count as similar within this factor and these seconds.
SIMILAR_FACTOR = 2.0
SIMILAR_SECONDS = 0.5


class Standing(NamedTuple):
    name: str
    busyness: int
    evict_cost: int  # as configured
    return_seconds: float  # that its return is likely to cost
    last_used: float


def return_seconds(load_seconds: float | None, others_loaded_for: float) -> float:
    """A dear model is kept until the loads since its last use have cost as much as its own."""
    return max(0.0, (load_seconds or 0.0) - others_loaded_for)


def best_first(standings: Sequence[Standing]) -> list[str]:
    """Busy before idle, then dear to bring back, and among similar costs the recently used."""
    costs: dict[str, float] = {}
    dearest_similar = math.inf
    for standing in sorted(standings, key=lambda other: other.return_seconds, reverse=True):
        if standing.return_seconds * SIMILAR_FACTOR + SIMILAR_SECONDS < dearest_similar:
            dearest_similar = standing.return_seconds
        costs[standing.name] = dearest_similar

    def worth(standing: Standing) -> tuple[float, ...]:
        return standing.busyness, standing.evict_cost, costs[standing.name], standing.last_used

    return [standing.name for standing in sorted(standings, key=worth, reverse=True)]
