"""An argument parser whose errors speak of the command that was typed."""

import argparse
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NoReturn

from swapper.cli import suggestions
from swapper.errors import printable, quote


class Parser(argparse.ArgumentParser):
    """The parser of one command, or of a group of commands."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.commands: dict[str, Parser] = {}

    def add_subparsers(self, **options: Any) -> Any:
        group = super().add_subparsers(**options)
        self.commands = group.choices
        return group

    def full_names(self) -> Iterator[str]:
        """Of all commands below this one, such as `models` and `models list`."""
        for name, command in self.commands.items():
            yield name
            yield from (f"{name} {below}" for below in command.full_names())

    def flags(self) -> list[str]:
        """The long flags that its usage shows."""
        words = (word.strip("[]()") for word in self.format_usage().split())
        return ["--help", *(word for word in words if word.startswith("--"))]

    def find(self, words: Sequence[str]) -> "Parser":
        """The command that the first words name. It exits if one of them names none."""
        command = self
        for count, word in enumerate(words):
            if not command.commands or word.startswith("-"):
                break
            if word not in command.commands:
                advice = suggestions.for_command(" ".join(words[:count]), word, self.full_names())
                command.refuse_word(word, command.commands, advice)
            command = command.commands[word]
        return command

    def refuse_word(self, word: str, choices: Collection[str], advice: str = "") -> NoReturn:
        advice = advice or f"Use one of: {', '.join(choices)}."
        self.exit(2, f"{self.prog}: there is no {quote(word)}. {advice}\n")

    def refuse_extra(self, words: Sequence[str], flags: Collection[str]) -> NoReturn:
        """Exit for the words that this command doesn't take, and suggest one of `flags`."""
        message = f"unrecognized arguments: {printable(' '.join(words))}"
        if advice := suggestions.for_flags(words, flags):
            message += f". {advice}"
        self.error(message)
