"""Which of llama-server's ways to choose tokens can go on from a reply's text alone. Pure.

For each request the server makes its samplers anew, and shows them the prompt. That restores the
penalties, DRY and the reasoning budget. It does not restore a seed's random numbers, what mirostat
and adaptive-p have learned, or where the reply's last line began.
"""

from typing import Any

from swapper.engines.capabilities import Fields

SETTINGS = (
    "seed",
    "temperature",
    "dynatemp_range",
    "xtc_probability",
    "samplers",
    "mirostat",
    "adaptive_target",
    "n_indent",
)
_RANDOM_SEEDS = (None, -1, 2**32 - 1)


def defaults_in(props: Any) -> Fields:
    """What a server's command and model have set, from its answer to /props."""
    found = props["default_generation_settings"].get("params") if props else None
    return found if isinstance(found, dict) else {}


def keeps_state(settings: Fields) -> bool:
    """Whether a reply that is continued from its text would go another way."""
    if _number(settings, "n_indent", 0) > 0:
        return True
    if _is_greedy(settings):
        return False
    learns = _number(settings, "mirostat", 0) > 0 or _number(settings, "adaptive_target", -1) >= 0
    return learns or settings.get("seed") not in _RANDOM_SEEDS


def _is_greedy(settings: Fields) -> bool:
    """Whether chance has no part in it. `samplers` is a list of names, or a text of letters."""
    chain = settings.get("samplers", ["temperature"])
    if isinstance(chain, str):
        has_temperature = "t" in chain
    else:
        has_temperature = isinstance(chain, list) and "temperature" in chain
    return (
        has_temperature
        and _number(settings, "temperature", 1) <= 0
        and _number(settings, "dynatemp_range", 0) <= 0
        and _number(settings, "xtc_probability", 0) <= 0
    )


def _number(settings: Fields, name: str, default: float) -> float:
    value = settings.get(name)
    return value if isinstance(value, int | float) else default
