"""swapper service install, and uninstall."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from swapper.cli import environment, service_unit
from swapper.cli.configs import address_of, read_source, source_of
from swapper.cli.service_unit import MARK, Service
from swapper.config.problems import ConfigError
from swapper.config.reader import read_draft
from swapper.errors import CommandError, printable
from swapper.models.catalog import missing_server
from swapper.system import accounts, env_file, presence, sudo, systemd
from swapper.system.storage import config_home, engine_folder

_FROM_SYSTEMD = ("HOME", "USER", "LOGNAME", "SHELL", "LANG")
_ROOTS_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class _Manager:
    """The system's systemd or the user's own, and where swapper's files for it are."""

    is_users: bool
    unit: Path
    env_file: Path

    @classmethod
    def chosen_by(cls, args: Namespace) -> "_Manager":
        if systemd.WHY_ABSENT:
            raise CommandError(systemd.WHY_ABSENT)
        if not args.user:
            unit = Path("/etc/systemd/system/swapper.service")
            return cls(False, unit, Path("/etc/swapper/swapper.env"))
        if sudo.caller():
            raise CommandError("With sudo, --user would mean root's own service. Leave sudo out.")
        home = config_home()
        return cls(True, home / "systemd/user/swapper.service", home / "swapper/swapper.env")

    @property
    def systemctl(self) -> list[str]:
        return ["systemctl", "--user"] if self.is_users else ["systemctl"]

    def read_unit(self) -> str:
        """Empty if there is none that can be read."""
        with contextlib.suppress(OSError):
            return self.unit.read_text(encoding="utf-8", errors="replace")
        return ""

    def check_unit_is_ours(self, fix: str) -> None:
        if os.path.lexists(self.unit) and not self.read_unit().startswith(MARK):
            raise CommandError(f"{self.unit} was not written by swapper. {fix}.")

    def run(self, *argv: str | Path) -> None:
        """Run a command with the rights that this manager needs. Raises CommandError."""
        if not self.is_users:
            sudo.run_as_root(*argv)
        elif subprocess.run(argv, check=False).returncode:
            raise CommandError(f"`{' '.join(map(str, argv))}` has failed. Correct what it says.")

    def read_variables(self) -> dict[str, str]:
        try:
            data = self.env_file.read_bytes()
        except FileNotFoundError:
            return {}
        except PermissionError:  # as it should be, for the system's
            if self.is_users:
                raise
            data = sudo.run_as_root("sh", "-ec", '[ ! -e "$0" ] || cat "$0"', self.env_file)
        variables = env_file.parse(data.decode(errors="replace"))
        if b"\0" in data or "\N{REPLACEMENT CHARACTER}" in "".join(variables.values()):
            raise CommandError(f"systemd can't read {self.env_file}. Save it as UTF-8.")
        return variables

    def write_unit(self, text: str) -> None:
        with tempfile.NamedTemporaryFile(prefix="swapper-unit-") as file:
            file.write(text.encode())
            file.flush()
            self.run("mkdir", "-p", self.unit.parent)
            self.run("install", "-m", "644", file.name, self.unit)

    def ask_about_unit(self) -> dict[str, str]:
        """What the manager knows of a unit named swapper. Nothing if it is not running."""
        question = ["show", "swapper", "--property=ActiveState,FragmentPath"]
        with contextlib.suppress(FileNotFoundError):
            said = subprocess.run([*self.systemctl, *question], capture_output=True, check=False)
            lines = os.fsdecode(said.stdout).splitlines()
            return dict(line.split("=", 1) for line in lines if "=" in line)
        return {}


def install(args: Namespace) -> None:
    manager = _Manager.chosen_by(args)
    from_file = manager.read_variables()
    with _restoring_variables(), _as_the_services_user():
        text = service_unit.text_of(_describe(args, manager, from_file))
    if args.print:
        sys.stdout.write(text)
        return
    manager.check_unit_is_ours("Move it away, or use --print")
    manager.write_unit(text)
    systemctl = "systemctl --user" if manager.is_users else "sudo systemctl"
    print(f"Wrote {manager.unit}. Put any variables that it needs in {manager.env_file}. Then:")
    steps = ("daemon-reload", "enable swapper", "restart swapper")
    print("  " + " && ".join(f"{systemctl} {step}" for step in steps))
    if manager.is_users:
        print("  loginctl enable-linger    # to keep it running while you are logged out")


@contextlib.contextmanager
def _restoring_variables() -> Iterator[None]:
    before = dict(os.environ)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


@contextlib.contextmanager
def _as_the_services_user() -> Iterator[None]:
    """Under sudo, go back to the rights and the variables of the user who has typed the command.

    Reading a config runs the programs that it names, which root should not do.
    """
    account = sudo.caller()
    if account is None:
        yield
        return
    shell = sudo.callers_variables()
    if not shell:
        _warn("sudo has dropped your PATH and GPU variables. To keep them, leave sudo out.")
    folders = [*os.get_exec_path(shell or None), *os.get_exec_path()]
    kept = dict.fromkeys(folder for folder in folders if folder != str(engine_folder()))
    who = {"HOME": account.home, "USER": account.name, "LOGNAME": account.name}
    os.environ.update({**shell, **os.environ, **who, "PATH": ":".join(kept)})
    with sudo.acting_as(account):
        if not os.access(__file__, os.R_OK):
            cause = f"The service would run as {account.name}, who can't read {__file__}"
            raise CommandError(f"{cause}. Install swapper as that user.")
        environment.prepare()
        yield


def _describe(args: Namespace, manager: _Manager, from_file: dict[str, str]) -> Service:
    """Check the config with the variables that the service will have. Raises CommandError."""
    variables = service_unit.passed_on(os.environ)
    os.environ.update(from_file)
    environment.prepare()  # as the file may have set PATH
    folder = _present_folder()
    source = source_of(args)
    for name in _variables_used_by(source.file):
        if name not in (*variables, *from_file, *_FROM_SYSTEMD):
            _report_missing(name, manager.env_file)
    config, warnings = read_source(source)
    if config.discovers_models and missing_server():
        warnings.append(missing_server())
    for warning in warnings:
        _warn(warning)

    earlier = manager.read_unit()
    arguments: list[object] = ["--listen", address_of(args)]
    arguments += [_lasting(place, earlier) for place in source.places]
    config_file = None
    if source.file:
        config_file = _lasting(source.file, earlier)
        arguments += ["--config", config_file]
    return Service(
        python=[sys.executable, "-P", "-m"],
        arguments=arguments,
        config=config,
        config_file=config_file,
        user=None if manager.is_users else accounts.own_name(),
        folder=folder,
        variables=variables,
        env_file=manager.env_file,
        ram_folder=Path(config.snapshot_settings.memory_dir).expanduser(),
        nvidia_modprobe=shutil.which("nvidia-modprobe", path=_ROOTS_PATH),  # root will run it
    )


def _present_folder() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:
        raise CommandError("The present folder has been deleted. Go to another.") from None


def _report_missing(variable: str, file: Path) -> None:
    """With a value from the shell the config can still be checked, and the file filled later."""
    lack = f"The config uses {variable}, which the service won't have"
    fix = f"Add a line {variable}=VALUE to {file}, with no `export`"
    if variable not in os.environ:
        raise CommandError(f"{lack}. {fix}.")
    _warn(f"{lack}. {fix}.")


class _AnyVariable(dict[str, str]):
    """An environment that has every variable, and keeps those that are asked for."""

    def __contains__(self, name: object) -> bool:
        return True

    def __missing__(self, name: str) -> str:
        return self.setdefault(name, "0")


def _variables_used_by(config_file: Path | None) -> list[str]:
    asked_for = _AnyVariable()
    if config_file:
        with contextlib.suppress(ConfigError):  # the reading that follows reports it
            read_draft(config_file, asked_for, None)
    return list(asked_for)


def _lasting(path: Path, earlier_unit: str) -> Path:
    """The absolute path, in a form that needs no folder which it only passes through.

    The earlier unit's form is kept, as a pause and the note of the keys are stored under it.
    """
    if ".." not in path.parts or str(path.absolute()) in earlier_unit:
        return path.absolute()
    return path.resolve() if presence.is_folder(path) else path.parent.resolve() / path.name


def _warn(message: str) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr)


def uninstall(args: Namespace) -> None:
    manager = _Manager.chosen_by(args)
    unit = manager.unit
    if not os.path.lexists(unit):
        other = "For the system's, leave out --user" if args.user else "For your own, add --user"
        print(f"There is no such service, as {unit} does not exist. {other}.")
        return
    manager.check_unit_is_ours("Disable it with systemctl, and delete it yourself")
    known = manager.ask_about_unit()
    is_loaded = os.path.realpath(known.get("FragmentPath", "")) == os.path.realpath(unit)
    if is_loaded:
        print("Stopping the service, which first finishes its replies.", flush=True)
        manager.run(*manager.systemctl, "disable", "--quiet", "--now", "swapper")
        if manager.ask_about_unit().get("ActiveState") == "failed":
            manager.run(*manager.systemctl, "reset-failed", "swapper")
    wanted_in = unit.with_name(f"{service_unit.target_of(for_user=args.user)}.wants")
    manager.run("rm", "-f", unit, wanted_in / unit.name)
    if known:
        manager.run(*manager.systemctl, "daemon-reload")
    else:
        stop = " ".join([*manager.systemctl, "stop", "swapper"])
        _warn(f"systemd does not answer here. If the service runs, stop it with `{stop}`.")
    print(f"Removed {unit}.")
    _tell_what_stays(manager)


def _tell_what_stays(manager: _Manager) -> None:
    places = [manager.env_file, manager.unit.with_suffix(".service.d")]
    if not manager.is_users:
        places += [Path("/var/cache/swapper"), Path("/var/lib/swapper")]
    kept = [str(place) for place in places if os.path.lexists(place)]
    print("Your models, config and snapshots stay.")
    if kept:
        print(f"Delete these yourself if you won't install it again: {' '.join(kept)}")
