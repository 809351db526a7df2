"""The prompts that swapper lays out itself, by a template in Go's language."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date

from swapper.api.dialects.base import Json
from swapper.errors import Refusal
from swapper.models import go_rendering, go_syntax


def fills_gaps(template: str) -> bool:
    return ".Suffix" in template


def for_gap(template: str, before: str, after: str) -> Json:
    """The fields of a completion request. Raises Refusal."""
    with _refusing():
        prompt = go_rendering.gap_prompt(go_syntax.parse(template), before, after, _facts(None))
    # The second field marks its cache as not worth keeping.
    return {"prompt": prompt, "input_suffix": ""}


def for_chat(template: str, turns: Sequence[go_rendering.Turn], think: bool | str | None) -> str:
    """Raises Refusal."""
    with _refusing():
        return go_rendering.chat_prompt(go_syntax.parse(template), turns, _facts(think))


def _facts(think: bool | str | None) -> Json:
    return {
        "Think": bool(think),
        "IsThinkSet": think is not None,
        "ThinkLevel": think if isinstance(think, str) else "",
        "currentDate": date.today().isoformat(),
    }


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except go_syntax.TemplateError as reason:
        raise Refusal("invalid_request", f"The `template` can't be used: {reason}.") from None
