"""How fast a model has been lately. Pure."""

from typing import Any, NamedTuple

from swapper.telemetry.status import Speed

SHORTEST_TIMED_PROMPT = 32  # tokens; a shorter one's time is mostly overhead
FADING = 0.9  # what is left of the earlier requests' weight after each new one


class Timings(NamedTuple):
    """Sums over a model's requests, in which recent and long ones weigh the most."""

    prompt_tokens: float = 0
    prompt_seconds: float = 0
    reply_tokens: float = 0
    reply_seconds: float = 0

    def speed(self) -> Speed:
        return Speed(
            prompt=_rate(self.prompt_tokens, self.prompt_seconds),
            generation=_rate(self.reply_tokens, self.reply_seconds),
        )

    def after(self, record: dict[str, Any]) -> "Timings":
        """With a request's record, if this machine has answered it and it was timed."""
        if record["error"] or record["node"]:
            return self
        timings = self
        evaluated = record["tokens_evaluated"] or 0
        generated = record["tokens_generated"] or 0
        rate = record["tokens_per_second"]
        # Without a rate, the time of a longer reply's prompt can't be told from the rest.
        if evaluated >= SHORTEST_TIMED_PROMPT and (rate or generated <= 1):
            timings = timings._replace(
                prompt_tokens=self.prompt_tokens * FADING + evaluated,
                prompt_seconds=self.prompt_seconds * FADING + record["seconds"]["prompt"],
            )
        if rate:
            timings = timings._replace(
                reply_tokens=self.reply_tokens * FADING + generated,
                reply_seconds=self.reply_seconds * FADING + generated / rate,
            )
        return timings


def _rate(tokens: float, seconds: float) -> float | None:
    return tokens / seconds if seconds > 0 else None
