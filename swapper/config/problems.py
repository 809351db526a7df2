"""What is wrong with a config, and where."""

from dataclasses import dataclass, field, replace
from typing import Literal

Kind = Literal["problem", "note", "missing program"]  # of a warning. A note calls for no action


@dataclass(frozen=True, slots=True)
class Place:
    file: str
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


def describe(place: Place, key: str, message: str) -> str:
    sentence = message if message.endswith("?") else f"{message}."
    return f"{place}: {key}: {sentence}" if key else f"{place}: {sentence}"


class ConfigError(Exception):
    def __init__(self, *errors: str) -> None:
        super().__init__("\n".join(errors))
        self.errors = errors

    @classmethod
    def at(cls, place: Place, key: str, message: str) -> "ConfigError":
        return cls(describe(place, key, message))


@dataclass
class Report:
    """Collects every problem, so that one run shows them all."""

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    places: dict[str, Place] = field(default_factory=dict)  # by dotted key
    kinds: dict[str, Kind] = field(default_factory=dict)  # by warning
    excused: dict[str, list[str]] = field(default_factory=dict)  # errors, by the ignored key

    def copy(self) -> "Report":
        return replace(
            self, errors=list(self.errors), warnings=list(self.warnings), kinds=dict(self.kinds)
        )

    def place_of(self, key: str) -> Place:
        while key and key not in self.places:
            key = key.rpartition(".")[0]
        return self.places.get(key, Place("config"))

    def error(self, key: str, message: str) -> None:
        self.errors.append(describe(self.place_of(key), key, message))

    def warn(self, key: str, message: str, kind: Kind = "problem") -> None:
        warning = describe(self.place_of(key), key, message)
        self.warnings.append(warning)
        self.kinds[warning] = kind

    def excuse(self, key: str, first_error: int) -> bool:
        """Make warnings of the errors from this one on. Returns whether there were any."""
        errors = self.errors[first_error:]
        del self.errors[first_error:]
        for error in errors:
            warning = f"{error} Until then, `{key}` is ignored."
            self.warnings.append(warning)
            self.kinds[warning] = "problem"
        if errors:
            self.excused[key] = errors
        return bool(errors)

    def raise_errors(self) -> None:
        if self.errors:
            raise ConfigError(*self.errors)
