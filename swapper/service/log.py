"""The log, as the config wants it: on standard output, and in a history for the /logs routes."""

from datetime import datetime
from functools import partial

import msgspec

from swapper.config.types import Config
from swapper.config.values import LOG_LEVELS
from swapper.errors import printable
from swapper.runtime import Runtime
from swapper.system import systemd
from swapper.telemetry.events import Event, Events
from swapper.telemetry.log import Tail, Writer
from swapper.telemetry.log_lines import Line, line_for

# llama-swap names Go's layouts.
_TIME_FORMATS = {
    "ansic": "%a %b %e %H:%M:%S %Y",
    "unixdate": "%a %b %e %H:%M:%S %Z %Y",
    "rubydate": "%a %b %d %H:%M:%S %z %Y",
    "rfc822": "%d %b %y %H:%M %Z",
    "rfc822z": "%d %b %y %H:%M %z",
    "rfc850": "%A, %d-%b-%y %H:%M:%S %Z",
    "rfc1123": "%a, %d %b %Y %H:%M:%S %Z",
    "rfc1123z": "%a, %d %b %Y %H:%M:%S %z",
    "kitchen": "%I:%M%p",
    "stamp": "%b %e %H:%M:%S",
    "stampmicro": "%b %e %H:%M:%S.%f",
    "stampnano": "%b %e %H:%M:%S.%f000",
}
SOURCES_OF_ALL = ("proxy", "upstream")  # access lines would drown the rest
_SYSLOG_LEVELS = {"debug": "<7>", "info": "<6>", "warn": "<4>", "error": "<3>"}


def source_of(event: Event) -> str:
    """Which of the logs an event belongs in."""
    return {"output": "upstream", "http": "http"}.get(event.kind, "proxy")


def _format_time(at: float, layout: str) -> str:
    moment = datetime.fromtimestamp(at).astimezone()
    layout = layout.lower()
    if layout.startswith("rfc3339"):
        return moment.isoformat(timespec="seconds" if layout == "rfc3339" else "microseconds")
    if layout == "stampmilli":
        return moment.strftime(_TIME_FORMATS["stampmicro"])[:-3]
    return moment.strftime(_TIME_FORMATS.get(layout, "%H:%M:%S"))


def _safe_line(event: Event, config: Config) -> Line | None:
    """The event's line with no secret in it, or None if its level is not logged."""
    line = line_for(event)
    if line is None or LOG_LEVELS.index(line.level) < LOG_LEVELS.index(config.log_level):
        return None
    return Line(line.level, printable(config.redact(line.message)))


def _as_text(event: Event, line: Line, config: Config) -> str:
    time = _format_time(event.at, config.log_time_format)
    return f"{time} {line.level.upper():5} {line.message}\n"


def _text_for(event: Event, config: Config) -> str:
    """The event's line as /logs shows it. Empty if it has none."""
    line = _safe_line(event, config)
    return _as_text(event, line, config) if line else ""


class Log:
    def __init__(self, events: Events, config: Config, writer: Writer) -> None:
        """`config` holds until there is a runtime to `follow`, whose start is logged too."""
        self._first_config = config
        self._runtime: Runtime | None = None
        self._writer = writer
        self._is_journal = systemd.is_journal(1)
        self.tails = {source: Tail() for source in ("all", "proxy", "upstream", "http")}
        events.listen(self._record)

    def follow(self, runtime: Runtime) -> None:
        """From now on, take the level, the format and the secrets from the runtime's config."""
        self._runtime = runtime

    @property
    def _config(self) -> Config:
        return self._runtime.config if self._runtime else self._first_config

    def line(self, event: Event) -> str | None:
        """swapper's own line for the event, as /logs shows it."""
        return _text_for(event, self._config) or None

    def _as_json(self, event: Event, line: Line | None) -> str:
        record = {"time": _format_time(event.at, "rfc3339nano"), "kind": event.kind, **event.data}
        redact = self._config.redact
        safe = {k: redact(v) if isinstance(v, str) else v for k, v in record.items()}
        if line:
            safe |= {"level": line.level, "message": line.message}
        return msgspec.json.encode(safe).decode() + "\n"

    def _record(self, event: Event) -> None:
        config = self._config
        if event.kind == "output":
            self._write(event, event.data["text"], None)
        elif event.kind == "http" and "http" not in config.printed_logs:
            self.tails["http"].add_when_read(partial(_text_for, event, config))
        elif line := _safe_line(event, config):
            self._write(event, _as_text(event, line, config), line)

    def _write(self, event: Event, text: str, line: Line | None) -> None:
        source = source_of(event)
        self.tails[source].add(text)
        if source in SOURCES_OF_ALL:
            self.tails["all"].add(text)
        if source not in self._config.printed_logs:
            return
        if self._config.log_format == "json":
            text = self._as_json(event, line)
        elif self._is_journal and line:  # it keeps the time itself, and reads the level from this
            text = f"{_SYSLOG_LEVELS[line.level]}{line.message}\n"
        self._writer.write(text)
