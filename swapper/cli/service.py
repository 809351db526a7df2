"""swapper service install: a systemd unit for this installation and config."""

import getpass
import math
import os
import shutil
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from swapper.cli.configs import listen_address, read_source, source_of
from swapper.config.types import Config
from swapper.engines import engine_for
from swapper.errors import CommandError
from swapper.system import watchdog
from swapper.system.storage import config_home, explain

MARK = (
    "# Written by `swapper service install`. Keep changes of your own in `systemctl edit swapper`."
)
SAVING_ALLOWANCE = 240  # the default snapshots.maxSize, from RAM to a slow disk
# What decides which llama-server runs and what it finds. Secrets go in the environment file.
_PASSED_ON = (
    "PATH",
    "LD_LIBRARY_PATH",
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HSA_OVERRIDE_GFX_VERSION",
    "HF_HOME",
    "LLAMA_CACHE",
)


def _plain(text: object) -> str:
    if not str(text).isprintable():
        raise CommandError(f"{str(text)!r} can't be written in a unit. Use a simpler path.")
    return str(text).replace("%", "%%")


def _quoted(text: object) -> str:
    plain = _plain(text)
    escaped = plain.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"' if any(c in plain for c in " '\"\\;") else plain


def _command_line(argv: Sequence[object]) -> str:
    return " ".join(_quoted(word).replace("$", "$$") for word in argv)


def _user() -> str:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # it has no name
        return str(os.getuid())


def _hardening(config: Config, *, for_user: bool) -> list[str]:
    """Nothing here hides devices or home folders, as GPUs and models live there."""
    lines = [] if for_user else ["ProtectSystem=full"]
    if not all(engine_for(model).runs_here for model in config.models.values()):
        return lines  # a container tool or a script may need sudo, setuid helpers or cgroups
    lines += ["NoNewPrivileges=yes", "RestrictSUIDSGID=yes", "LockPersonality=yes"]
    if not for_user:
        lines += ["ProtectControlGroups=yes", "ProtectKernelTunables=yes", "ProtectKernelLogs=yes"]
        if loader := shutil.which("nvidia-modprobe"):  # CUDA would run it setuid, and now can't
            lines.append(f"ExecStartPre=-+{_quoted(loader)} -c0 -u")
    return lines


def unit_text(argv: Sequence[object], config: Config, env_file: Path, *, for_user: bool) -> str:
    longest_stop = max((model.unload_timeout for model in config.models.values()), default=0)
    stop_timeout = math.ceil(config.shutdown_timeout + longest_stop + SAVING_ALLOWANCE)
    environment = [f"{name}={os.environ[name]}" for name in _PASSED_ON if name in os.environ]
    sweep = [sys.executable, "-P", "-m", watchdog.__name__]
    ram_folder = config.snapshot_settings.memory_dir
    lines = [
        MARK,
        "[Unit]",
        "Description=swapper: local LLMs on one GPU",
        "After=network.target",
        "",
        "[Service]",
        "Type=notify",
        "ExecStart=" + _command_line(argv),
        f"ExecReload={shutil.which('kill') or '/bin/kill'} -HUP $MAINPID",
        *([] if for_user else [f"User={_user()}"]),
        f"WorkingDirectory={_plain(Path.cwd())}",
        *(f"Environment={_quoted(entry)}" for entry in environment),
        f"EnvironmentFile=-{_plain(env_file)}",
        "# systemd kills the helper that would empty the RAM tier after a crash.",
        "ExecStopPost=-" + _command_line([*sweep, Path(ram_folder).expanduser()]),
        "Restart=on-failure",
        "WatchdogSec=60",
        "# Only swapper gets SIGTERM, so that it can finish replies and save caches first.",
        "KillMode=mixed",
        f"TimeoutStopSec={stop_timeout}",
        "# A model that runs out of memory must not take the service down.",
        "OOMPolicy=continue",
        "CacheDirectory=swapper",
        "CacheDirectoryMode=0700",
        "StateDirectory=swapper",
        "SyslogIdentifier=swapper",
        *_hardening(config, for_user=for_user),
        "",
        "[Install]",
        f"WantedBy={'default' if for_user else 'multi-user'}.target",
    ]
    return "\n".join(lines) + "\n"


def install(args: Namespace) -> None:
    source = source_of(args)
    config, warnings = read_source(source)
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    listen_address(args.listen)
    argv: list[object] = [sys.executable, "-P", "-m", "swapper", "serve", "--listen", args.listen]
    argv += [place.absolute() for place in source.places]
    argv += ["--config", source.file.absolute()] if source.file else []
    home = config_home() if args.user else Path("/etc")
    env_file = home / "swapper/swapper.env"
    text = unit_text(argv, config, env_file, for_user=args.user)
    if args.print:
        sys.stdout.write(text)
        return

    path = home / f"systemd/{'user' if args.user else 'system'}/swapper.service"
    try:
        if path.exists() and not path.read_text(encoding="utf-8").startswith(MARK):
            raise CommandError(f"{path} was not written by swapper. Move it away, or use --print.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        if args.user:
            raise CommandError(explain(error)) from None
        raise CommandError(f"Can't write {path}: {error.strerror}. Use sudo, or --user.") from None
    systemctl = "systemctl --user" if args.user else "sudo systemctl"
    print(f"Wrote {path}. Put any variables that the config uses in {env_file}. Then:")
    print(f"  {systemctl} daemon-reload && {systemctl} enable --now swapper")
    if args.user:
        print("  loginctl enable-linger    # to keep it running while you are logged out")
