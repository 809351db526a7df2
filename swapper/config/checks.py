"""Checks that span several keys."""

from swapper.config.decoding import nearest
from swapper.config.macros import PORT
from swapper.config.problems import Report
from swapper.config.types import Config, Model


def check_references(config: Config, report: Report) -> None:
    if not config.models:
        report.warn("models", "there are no models. Add one under `models`")
    for model in config.models.values():
        _check_command(model, report)
    _check_aliases(config, report)
    _check_shared_addresses(config, report)
    if config.default_model and not config.find(config.default_model):
        report.error("defaultModel", unknown_model(config.default_model, config))


def unknown_model(name: str, config: Config) -> str:
    return f'there is no model "{name}"' + (
        nearest(name, config.models) or ". Name one of those under `models`"
    )


def _check_command(model: Model, report: Report) -> None:
    here = f"models.{model.id}"
    if not model.cmd:
        report.warn(here, "there is no `cmd`, so requests for this model will fail. Add one")
    if model.port > 65535:
        report.error("startPort", f'"{model.id}" would get port {model.port}. Start lower')
    if not model.port and PORT in model.proxy:
        report.error(
            f"{here}.cmd",
            f"swapper can't tell where this model listens. Add `--port {PORT}` to `cmd`, "
            "or give its fixed address as `proxy: http://127.0.0.1:9000`",
        )
    elif not model.port and any(PORT in value for _, value in model.env):
        report.error(f"{here}.env", f"{PORT} is set only where `cmd` uses it. Use it there too")


def _check_aliases(config: Config, report: Report) -> None:
    owners: dict[str, str] = {}
    for model in config.models.values():
        for alias in model.aliases:
            if owners.setdefault(alias, model.id) != model.id:
                report.error(
                    f"models.{model.id}.aliases",
                    f'"{alias}" is already an alias of "{owners[alias]}". Remove one of the two',
                )


def _check_shared_addresses(config: Config, report: Report) -> None:
    residents = {m.fixed_address: m.id for m in config.models.values() if m.resident}
    for model in config.models.values():
        if model.fixed_address and residents.get(model.fixed_address, model.id) != model.id:
            report.error(
                f"models.{model.id}.proxy",
                f'the resident model "{residents[model.fixed_address]}" keeps this address, '
                f"so this one could never start. Use {PORT}, or another port",
            )
