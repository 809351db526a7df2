"""How fast a model has been lately. Pure."""

from typing import Any, NamedTuple

from swapper.telemetry.rate import Rate
from swapper.telemetry.status import Speed

SHORTEST_TIMED_PROMPT = 32  # tokens; a shorter one's time is mostly overhead


class Timings(NamedTuple):
    """Sums over a model's requests, in which recent and long ones weigh the most."""

    prompt_tokens: float = 0
    prompt_seconds: float = 0
    reply_tokens: float = 0
    reply_seconds: float = 0

    def _rates(self) -> tuple[Rate, Rate]:
        prompt = Rate(self.prompt_tokens, self.prompt_seconds)
        reply = Rate(self.reply_tokens, self.reply_seconds)
        return prompt, reply

    def speed(self) -> Speed:
        prompt, reply = self._rates()
        return Speed(prompt=prompt.per_second(), generation=reply.per_second())

    def after(self, record: dict[str, Any]) -> "Timings":
        """With a request's record, if this machine has answered it and it was timed."""
        if record["error"] or record["node"]:
            return self
        prompt, reply = self._rates()
        evaluated = record["tokens_evaluated"] or 0
        generated = record["tokens_generated"] or 0
        rate = record["tokens_per_second"]
        # Without a rate, the time of a longer reply's prompt can't be told from the rest.
        if evaluated >= SHORTEST_TIMED_PROMPT and (rate or generated <= 1):
            prompt.add(evaluated, record["seconds"]["prompt"])
        if rate:
            reply.add(generated, generated / rate)
        return Timings(prompt.amount, prompt.seconds, reply.amount, reply.seconds)
