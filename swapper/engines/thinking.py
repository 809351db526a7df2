"""What the words of a Jinja chat template say of its model's thinking. Pure."""

import re
from dataclasses import dataclass

_THINKS = re.compile(r"enable_thinking|reasoning_effort|reasoning_content|<think>|\[THINK\]")
_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max", "ultra")
_USUAL_LEVELS = ("low", "medium", "high")
_QUOTED = re.compile(rf"""['"]({"|".join(_LEVELS)})['"]""")
_DEFAULT_LEVEL = re.compile(
    rf"reasoning_effort\s*(?:=(?!=)|\|\s*default\()[^%}}]*?{_QUOTED.pattern}"
)


@dataclass(frozen=True)
class Choices:
    """What a request may ask of a model's thinking."""

    levels: tuple[str, ...]
    has_switch: bool
    default: bool | str


def can_think(template: str) -> bool:
    return _THINKS.search(template) is not None


def choices_in(template: str) -> Choices:
    has_switch = "enable_thinking" in template
    if "reasoning_effort" not in template:
        return Choices((), has_switch, can_think(template))
    named = set(_QUOTED.findall(template))
    default = _DEFAULT_LEVEL.search(template)
    if not named or (default and named == {default[1]}):  # it writes any level into the prompt
        named.update(_USUAL_LEVELS)
    levels = tuple(level for level in _LEVELS if level in named)
    return Choices(levels, has_switch, default[1] if default else True)
