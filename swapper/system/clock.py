"""The machine's clock. It is apart from `Machine`, as much needs the time and nothing else."""

import time


class Clock:
    def now(self) -> float:
        """Seconds that never go back, for durations and deadlines."""
        return time.perf_counter()  # on Windows, `monotonic` moves in steps of 16 ms

    def wall(self) -> float:
        """Unix time, for what is shown or stored."""
        return time.time()

    def wall_at(self, moment: float) -> float:
        """The Unix time of a moment that `now` gave."""
        return moment + self.wall() - self.now()
