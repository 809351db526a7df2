"""How long a turn may go on while another model waits, so that it earns its swap.

The constants were chosen with `python -m benchmarks.turns`.
"""

from dataclasses import dataclass

# A client can see its reply's last event, and ask the next model, just before the reply ends here.
HANDOVER_MARGIN = 0.02


@dataclass(frozen=True)
class HoldPolicy:
    turn: float = 2.0  # swap costs after its load for which it still admits arrivals
    idle: float = 0.1  # swap costs for which it waits for its client's next request

    def closes_at(self, ready_at: float, cost: float) -> float:
        return ready_at + self.turn * cost

    def held_until(
        self, ready_at: float, cost: float, replied_at: float, gap: float | None, wanted_at: float
    ) -> float:
        """`gap` is how long its client last paused, and `wanted_at` when the other's wait began."""
        is_handover = wanted_at > replied_at - HANDOVER_MARGIN
        if is_handover or (gap is not None and gap > self.idle * cost):
            return 0.0
        return min(replied_at + self.idle * cost, self.closes_at(ready_at, cost))


STRICT = HoldPolicy(0, 0)
