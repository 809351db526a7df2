"""The text of swapper's systemd unit. Pure."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from swapper.config.types import Config
from swapper.engines import engine_for
from swapper.errors import CommandError
from swapper.service.former_state import FORMER_STATE
from swapper.system import reload_socket, systemd, watchdog
from swapper.system.storage import RAM_FOLDER

MARK = (
    "# Written by `swapper service install`. Keep changes of your own in `systemctl edit swapper`."
)
SAVING_ALLOWANCE = 240  # the default snapshots.maxSize, from RAM to a slow disk
# What decides which llama-server runs, on which GPU, and where the models and the state are.
# Secrets go in the environment file.
_PASSED_ON = (
    *("PATH", "LD_LIBRARY_PATH", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"),
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "ONEAPI_DEVICE_SELECTOR"),
    *("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HSA_OVERRIDE_GFX_VERSION"),
    *("VK_DRIVER_FILES", "VK_ICD_FILENAMES"),
    *("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "LLAMA_CACHE", "OLLAMA_MODELS"),
)
_OF_GPU_BACKENDS = ("GGML_CUDA_", "GGML_HIP_", "GGML_SYCL_", "GGML_VK_")


@dataclass(frozen=True)
class Service:
    """What a unit is to run, and how."""

    python: Sequence[str]  # the words that run a module of this installation
    arguments: Sequence[object]  # of `swapper serve`
    config: Config
    config_file: Path | None
    user: str | None  # of the system's service; None for a user's own
    folder: Path  # against which the config's relative paths count
    variables: Mapping[str, str]
    env_file: Path
    ram_folder: Path  # snapshots.memoryDir
    nvidia_modprobe: str | None


def passed_on(shell: Mapping[str, str]) -> dict[str, str]:
    """Those of the shell's variables that the service gets."""
    names = [*_PASSED_ON, *sorted(name for name in shell if name.startswith(_OF_GPU_BACKENDS))]
    variables = {name: shell[name] for name in names if name in shell}
    if shell.get("XDG_CACHE_HOME"):  # as it is, it would move the system's service's snapshots
        variables.setdefault("HF_HOME", str(Path(shell["XDG_CACHE_HOME"], "huggingface")))
    return variables


def text_of(service: Service) -> str:
    """Raises CommandError for a path or a value that a unit can't hold."""
    config = service.config
    longest_stop = max((model.unload_timeout for model in config.models.values()), default=0)
    stop_timeout = math.ceil(config.shutdown_timeout + longest_stop + SAVING_ALLOWANCE)
    run = service.python
    needed = [os.path.normpath(path) for path in (run[0], service.config_file) if path]
    variables = (f"{name}={value}" for name, value in service.variables.items())
    lines = [
        MARK,
        "[Unit]",
        "Description=swapper: local LLMs on one GPU",
        "After=network.target remote-fs.target",
        "RequiresMountsFor=" + " ".join(map(_quoted, needed)),
        "# The default of 5 starts in 10 s is never reached if each takes over 2 s to fail.",
        "StartLimitIntervalSec=180",
        "StartLimitBurst=12",
        "",
        "[Service]",
        "Type=notify",
        "ExecStart=" + _command_line([*run, "swapper", "serve", *service.arguments]),
        "ExecReload=" + _command_line([*run, reload_socket.__name__]),
        f"WorkingDirectory=-{_plain(service.folder)}",
        *(f"Environment={_quoted(entry)}" for entry in variables),
        f"EnvironmentFile=-{_plain(service.env_file)}",
        "# systemd kills the helper that would empty the RAM tier after a crash.",
        "ExecStopPost=-" + _command_line([*run, watchdog.__name__, service.ram_folder]),
        "Restart=on-failure",
        "RestartSec=1",
        f"RestartPreventExitStatus={systemd.BAD_CONFIG}",
        "WatchdogSec=60",
        "# Only swapper gets SIGTERM, so that it can finish replies and save caches first.",
        "KillMode=mixed",
        f"TimeoutStopSec={stop_timeout}",
        "# A model that runs out of memory must not take the service down.",
        "OOMPolicy=continue",
        "CacheDirectory=swapper",
        "CacheDirectoryMode=0700",
        "RuntimeDirectory=swapper",
        "RuntimeDirectoryMode=0700",
        "SyslogIdentifier=swapper",
        "# What is in this folder moves to the user's own state folder, if that can be written.",
        f'Environment="{FORMER_STATE}=%S/swapper"',
        *_for_the_system(service),
        *_hardening(service),
        "",
        "[Install]",
        f"WantedBy={target_of(for_user=service.user is None)}",
    ]
    return "\n".join(lines) + "\n"


def target_of(*, for_user: bool) -> str:
    return "default.target" if for_user else "multi-user.target"


def _for_the_system(service: Service) -> list[str]:
    if service.user is None:
        return []
    return [
        f"User={_plain(service.user)}",
        "StateDirectory=swapper",
        "ProtectSystem=full",
        "# A logout empties the user's part of /dev/shm, and /run is small. Containers must see",
        "# this mount too, so it is made outside the service's namespace.",
        "ExecStartPre=-+mount --namespace 1 --types tmpfs -o nosuid,nodev,mode=0700 ram %t/swapper",
        "ExecStopPost=-+umount --namespace 1 --lazy --quiet %t/swapper",
        f"Environment={RAM_FOLDER}=%t/swapper",
    ]


def _hardening(service: Service) -> list[str]:
    """Nothing here hides devices or home folders, as GPUs and models live there."""
    if not all(engine_for(model).runs_here for model in service.config.models.values()):
        return []  # a container tool or a script may need sudo, setuid helpers or cgroups
    lines = ["NoNewPrivileges=yes", "RestrictSUIDSGID=yes", "LockPersonality=yes"]
    if service.user is not None:
        lines += ["ProtectControlGroups=yes", "ProtectKernelTunables=yes", "ProtectKernelLogs=yes"]
        if service.nvidia_modprobe:  # CUDA would run it setuid, and now can't
            lines.append(f"ExecStartPre=-+{_quoted(service.nvidia_modprobe)} -c0 -u")
    return lines


def _plain(text: object) -> str:
    if not str(text).isprintable() or str(text).endswith("\\"):
        raise CommandError(f"{str(text)!r} can't be written in a unit. Use a simpler path.")
    return str(text).replace("%", "%%")


def _quoted(text: object) -> str:
    plain = _plain(text)
    escaped = plain.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"' if any(c in plain for c in " '\"\\;") else plain


def _command_line(argv: Sequence[object]) -> str:
    return " ".join(_quoted(word).replace("$", "$$") for word in argv)
