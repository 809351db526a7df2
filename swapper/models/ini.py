"""The grammar of llama.cpp's presets file. Pure.

It has no quotes and no escapes, and a ; or # begins a comment wherever it stands. Beyond that
grammar, a line may be indented and a heading may have spaces inside its brackets.
"""

import re
from dataclasses import dataclass, field

from swapper.config.problems import ConfigError, Place

DEFAULT = "default"  # as the router calls what has no heading
_NEWLINE = re.compile(r"\r\n|\n|\r")
_SECTION = re.compile(r"\[[ \t]*([^]]*?)[ \t]*\][ \t]*([;#].*)?")
_SETTING = re.compile(r"([\w.-]+)\s*=\s*([^;#]*?)(\s*[;#].*)?")


@dataclass(frozen=True)
class Setting:
    key: str
    value: str
    place: Place
    comment: str  # with the spaces before it

    @property
    def seems_cut(self) -> bool:
        """Whether its comment looks like the rest of its value."""
        if not self.comment:
            return False
        is_open = self.value.count('"') % 2 == 1 or self.value.count("{") > self.value.count("}")
        return is_open or self.comment[0] in ";#"


@dataclass
class Section:
    name: str
    place: Place
    settings: list[Setting] = field(default_factory=list)


def parse(text: str, file: str) -> list[Section]:
    """In the file's order, after one for what has no heading. Raises ConfigError."""
    sections = [Section(DEFAULT, Place(file))]
    for number, line in enumerate(map(str.strip, _NEWLINE.split(text)), start=1):
        place = Place(file, number)
        if heading := _SECTION.fullmatch(line):
            sections.append(Section(heading[1] or DEFAULT, place))
        elif setting := _SETTING.fullmatch(line):
            sections[-1].settings.append(Setting(setting[1], setting[2], place, setting[3] or ""))
        elif line and line[0] not in ";#":
            cause = "this is neither `[name]` nor `key = value`. Correct it"
            raise ConfigError.at(place, "", cause)
    return sections
