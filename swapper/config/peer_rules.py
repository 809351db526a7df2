"""A peer's `models`: ids, and `add` and `remove` rules that choose from what the peer lists."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from swapper.config.values import parse_pattern

_RULE = re.compile(r"\s*(add|remove)[ \t](.*)", re.S)


@dataclass(frozen=True)
class Rule:
    adds: bool
    pattern: str


class RuleError(ValueError):
    def __init__(self, index: int, message: str) -> None:
        super().__init__(message)
        self.index = index  # of the entry


def ids_among(entries: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(entry for entry in entries if not _RULE.fullmatch(entry)))


def rules_among(entries: Sequence[str]) -> tuple[Rule, ...]:
    """With no entries at all, every model is added. Raises RuleError."""
    if not entries:
        return (Rule(adds=True, pattern=""),)
    rules: list[Rule] = []
    for index, entry in enumerate(entries):
        found = _RULE.fullmatch(entry + " ")
        if found is None:
            continue
        word = found[1]
        pattern = found[2].strip()
        if not pattern:
            raise RuleError(index, f"this rule has no pattern. Write it like `{word} qwen`")
        if word == "remove" and not rules:
            raise RuleError(index, "nothing has been added yet. Put a rule such as `add .` first")
        try:
            rules.append(Rule(adds=word == "add", pattern=parse_pattern(pattern)))
        except ValueError as error:
            raise RuleError(index, str(error)) from None
    return tuple(rules)


def choose(rules: Sequence[Rule], ids: Iterable[str]) -> list[str]:
    """The ids that the rules leave, sorted. The last rule that matches an id decides."""

    def is_added(id: str) -> bool:
        return next((rule.adds for rule in reversed(rules) if re.search(rule.pattern, id)), False)

    return sorted(filter(is_added, ids))
