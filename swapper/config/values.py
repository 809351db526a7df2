"""The kinds of scalar that config keys take, each with its check."""

import json
import math
import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from swapper.config.command import split_command, variable_name
from swapper.config.decoding import PLAIN_TYPES, IgnoredItem, Parsed, parse_int
from swapper.config.macros import PORT
from swapper.config.units import parse_duration, parse_size


def _between(lowest: int, highest: float = math.inf) -> Parsed:
    def parse(text: str) -> int:
        if (number := parse_int(text)) < lowest:
            raise ValueError(f"{number} is too small. Write {lowest} or more")
        if number > highest:
            raise ValueError(f"{number} is too large. Write {highest} or less")
        return number

    return Parsed(parse, ("integer",))


def _ttl(text: str) -> float | None:
    return None if text.strip() == "-1" else parse_duration(text)


def _period(text: str) -> float:
    """A bare number is refused, as one that was meant as days would erase nearly everything."""
    seconds = parse_duration(text)
    if seconds and not text.strip()[-1].isalpha():
        raise ValueError(f'"{text}" has no unit. Write {text.strip()}d for days')
    return seconds


def _seconds_or_less(text: str) -> float:
    return 0 if re.fullmatch(r"-\d+", text.strip()) else parse_duration(text)


def parse_budget(text: str) -> int | Literal["auto"]:
    return "auto" if text.strip().lower() == "auto" else parse_size(text)


def _url(text: str) -> str:
    text = text.strip()
    if text.lower().startswith("tailcat:"):
        fix = "Reach that server over a VPN or an SSH tunnel, and write its http address"
        raise ValueError(f"swapper has no Tailcat tunnel. {fix}")
    try:
        url = urlsplit(text.replace(PORT, "1"))
        usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        usable = False
    if not usable or re.search(r"\s", text):
        raise ValueError("this is not an http address. Write it like http://127.0.0.1:9000")
    return text.rstrip("/")


def _nats_urls(text: str) -> str:
    if not all(re.fullmatch(r"(nats|tls)://[^/\s]+/?", url.strip()) for url in text.split(",")):
        raise ValueError("this is not a NATS address. Write it like nats://10.0.0.2:4222")
    return text


def _origin(text: str) -> str:
    if text.strip() == "*":
        return "*"
    url = urlsplit(text.strip().lower())
    if not url.scheme or not url.netloc or url.path.strip("/"):
        raise ValueError(f'"{text}" is not an origin. Write it like https://chat.example.org')
    default_port = {"http": ":80", "https": ":443"}.get(url.scheme, "")
    return f"{url.scheme}://{url.netloc.removesuffix(default_port)}"


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals or "\0" in text:
        raise IgnoredItem("this doesn't set a variable. Write it as NAME=value")
    return variable_name(name), value


def _secret(text: str) -> str:
    if not re.fullmatch(r"\S+", text):
        raise ValueError("a key can't be empty or hold spaces. Check its value")
    if re.search(r"\$\{[\w.-]*$", text):
        raise ValueError("this key ends in the middle of a macro. Close it with `}`")
    return text


def _command(text: str) -> tuple[str, ...]:
    if "\0" in text:
        raise ValueError("a command can't hold a NUL character. Remove it")
    return split_command(text)


def parse_context(text: str) -> int:
    found = re.fullmatch(r"(\d{1,9})\s*(k?)", re.sub(r"[_,](?=\d{3}\b)", "", text.strip().lower()))
    if not found or (tokens := int(found[1]) * (1024 if found[2] else 1)) < SHORTEST_CONTEXT:
        wanted = f"Write {SHORTEST_CONTEXT} tokens or more, like 32768 or 32k"
        raise ValueError(f'"{text}" is not a context size. {wanted}')
    return tokens


def split_address(address: str) -> tuple[str, int]:
    """`:8080` is every interface, and a bare port is loopback."""
    host, colon, port = address.rpartition(":")
    if not port.isdecimal() or int(port) > 65535 or "/" in host:
        raise ValueError(f'"{address}" is no address. Write it like 127.0.0.1:8080')
    return host.strip("[]") if colon else "127.0.0.1", int(port)


def parse_address(text: str) -> str:
    split_address(address := text.strip().removeprefix("http://").rstrip("/"))
    return address


def _call(text: str) -> tuple[str, str, str]:
    """The method, the path, and any JSON body."""
    found = re.fullmatch(r"(?:(GET|POST|PUT|DELETE)\s+)?(/\S*)\s*(.*)", text.strip(), re.I | re.S)
    if not found:
        raise ValueError(f'"{text}" is not a call. Write it like POST /sleep')
    try:
        json.loads(found[3] or "{}")
    except ValueError:
        raise ValueError("what follows the path is not JSON. Write it like POST /x {}") from None
    return (found[1] or "POST").upper(), found[2], found[3]


def _preload(text: str) -> str:
    if text.strip().lower() != "idle":
        fix = "Write idle, or use hooks.on_startup.preload"
        raise IgnoredItem(f'"{text}" has no effect. {fix}', "note")
    return "idle"


def _log_level(text: str) -> str:
    level = text.strip().lower().removesuffix("ing")
    return level if level in LOG_LEVELS else "info"  # as in llama-swap


def _names(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


def _log_sources(text: str) -> str:
    words = [word.strip() for word in text.lower().split(",")]
    if words not in (["both"], ["none"]) and not set(words) <= LOG_SOURCES:
        fix = "Write both, none, or some of proxy, upstream and http with commas between them"
        raise ValueError(f'"{text}" is not known. {fix}')
    return ",".join(words)


def _token(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+", text.strip()):
        raise ValueError(
            f'"{text}" is not the name of a method or a header. Give each its own item'
        )
    return text.strip()


def _route(text: str) -> str:
    if not re.fullmatch(r"(/[!-~]*)?", text.strip()):
        raise ValueError(f'"{text}" is not a path. Write it like /v1/models')
    return text.strip()


def _refresh_interval(text: str) -> float:
    seconds = parse_duration(text)
    if 0 < seconds < SHORTEST_REFRESH:
        raise ValueError(f"this is too often. Write {SHORTEST_REFRESH} seconds or more")
    return seconds


def parse_pattern(text: str) -> str:
    """A regular expression in Python's syntax, from one that may have Go's."""
    text = re.sub(r"\(\?<(?=\w)", "(?P<", text.replace(r"\z", r"\Z"))
    for name, characters in _POSIX_CLASSES.items():
        text = text.replace(f"[:{name}:]", characters)
    try:
        return re.compile(text).pattern
    except (re.error, RecursionError, OverflowError) as error:
        message = f"this is not a regular expression ({error}). Use Python's syntax"
        raise ValueError(message) from None


SHORTEST_CONTEXT = 256  # llama.cpp rounds up to it, and `32` more likely means 32k
LOG_LEVELS = ("debug", "info", "warn", "error")
LOG_SOURCES = frozenset({"proxy", "upstream", "http"})
SHORTEST_REFRESH = 10  # of a peer's list, in seconds
_POSIX_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "digit": "0-9",
    "lower": "a-z",
    "upper": "A-Z",
    "space": r"\s",
    "word": r"\w",
    "xdigit": "0-9A-Fa-f",
}
_NUMBER_OR_TEXT = ("number", "string")

Size = Annotated[int, Parsed(parse_size, _NUMBER_OR_TEXT)]
BudgetSize = Annotated[int | Literal["auto"], Parsed(parse_budget, _NUMBER_OR_TEXT)]
Seconds = Annotated[float, Parsed(parse_duration, _NUMBER_OR_TEXT)]
Period = Annotated[float, Parsed(_period, _NUMBER_OR_TEXT)]
InheritedSeconds = Annotated[float | None, Parsed(_ttl, _NUMBER_OR_TEXT)]
SecondsOrLess = Annotated[float, Parsed(_seconds_or_less, _NUMBER_OR_TEXT)]
Count = Annotated[int, _between(0)]
Positive = Annotated[int, _between(1)]
Depth = Annotated[int, _between(1, 400)]  # beyond that Python's own stack is the limit
LogLevel = Annotated[str, Parsed(_log_level)]
Names = Annotated[tuple[str, ...], Parsed(_names)]
Pattern = Annotated[str, Parsed(parse_pattern)]
LogSources = Annotated[str, Parsed(_log_sources)]
HttpToken = Annotated[str, Parsed(_token)]
RoutePath = Annotated[str, Parsed(_route)]
RefreshInterval = Annotated[float, Parsed(_refresh_interval, _NUMBER_OR_TEXT)]
Url = Annotated[str, Parsed(_url)]
NatsUrls = Annotated[str, Parsed(_nats_urls)]
Origin = Annotated[str, Parsed(_origin)]
Variable = Annotated[tuple[str, str], Parsed(_variable)]
Secret = Annotated[str, Parsed(_secret, PLAIN_TYPES[str].json_types)]
Preload = Annotated[str, Parsed(_preload, ("string", "boolean"))]
Call = Annotated[tuple[str, str, str], Parsed(_call)]
Command = Annotated[tuple[str, ...], Parsed(_command)]
Address = Annotated[str, Parsed(parse_address, _NUMBER_OR_TEXT)]
Context = Annotated[int, Parsed(parse_context, _NUMBER_OR_TEXT)]
