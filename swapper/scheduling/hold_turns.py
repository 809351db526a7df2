"""How long a turn may go on while another model waits, so that it earns its swap.

The constants were chosen with `python -m benchmarks.turns`.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from swapper.scheduling.callers import Demand

# A client can see its reply's last event, and ask the next model, just before the reply ends here.
HANDOVER_MARGIN = 0.02
# In swap costs. Either way, swaps between two backlogs take less than a tenth of the time.
AMONG_BACKLOGS = 10.0
ABOVE_ALL_WAITERS = 20.0


@dataclass(frozen=True)
class HoldPolicy:
    turn: float = 2.0  # swap costs after its load for which it still admits arrivals
    idle: float = 0.1  # swap costs for which it waits for its client's next request

    def held_until(
        self, closes_at: float, cost: float, replied_at: float, gap: float | None, wanted_at: float
    ) -> float:
        """`gap` is how long its client last paused, and `wanted_at` when the other's wait began.

        An idle model doesn't wait for a client that was slow last time. Nor does it if the other
        was asked for only after its last reply, as when an architect hands over to its editor.
        """
        is_handover = wanted_at > replied_at - HANDOVER_MARGIN
        if is_handover or (gap is not None and gap > self.idle * cost):
            return 0.0
        return min(replied_at + self.idle * cost, closes_at)


def long_turn(ours: Demand, waiting: Iterable[Demand]) -> float:
    """The swap costs for which a turn goes on among several callers. 0 if it gets no long one.

    A waiting caller of the same priority that has no backlog ends the turn as usual.
    """
    length = ABOVE_ALL_WAITERS
    for theirs in waiting:
        if theirs.priority < ours.priority:
            continue
        if theirs.light >= ours.backlog or theirs.backlog > ours.backlog:
            return 0.0
        length = AMONG_BACKLOGS
    return length


STRICT = HoldPolicy(0, 0)
