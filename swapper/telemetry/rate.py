"""How fast some work has gone lately. Pure."""

from dataclasses import dataclass

FADING = 0.9  # what is left of the earlier jobs' weight after each new one


@dataclass
class Rate:
    """Recent work per second, in which large jobs weigh more than small ones."""

    amount: float = 0.0
    seconds: float = 0.0

    def add(self, amount: float, seconds: float) -> None:
        self.amount = self.amount * FADING + amount
        self.seconds = self.seconds * FADING + seconds

    def per_second(self) -> float | None:
        return self.amount / self.seconds if self.seconds > 0 else None

    def time_for(self, amount: float) -> float | None:
        return amount * self.seconds / self.amount if self.amount else None
