"""llama-server in a container: what its command tells, and what swapper adds to it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from swapper.config.types import Model
from swapper.engines import containers
from swapper.engines.container_engine import ContainerEngine
from swapper.engines.containers import ContainerRun
from swapper.engines.llama import flags, old_builds
from swapper.engines.llama.command import hub
from swapper.engines.llama.flags import Flags
from swapper.system import presence
from swapper.system.process import Command
from swapper.system.shell import program_name
from swapper.system.storage import homes

SLOT_FOLDER = "/swapper-slots"
_UNSEEN = "(container)"  # keeps a path that isn't mounted from naming a file of this machine
_SERVER_IMAGE = re.compile(r"(.*/)?llama\.cpp:server[^/]*")


def run_of(model: Model) -> ContainerRun | None:
    """The model's container, if that is likely to hold llama-server."""
    is_likely = re.search(r"(?<!o)llama|\.gguf", " ".join(model.cmd), re.IGNORECASE)
    return containers.read(model.cmd) if is_likely else None


def run_to_rewrite(model: Model) -> ContainerRun | None:
    """The model's container, if swapper may add options to that."""
    run = run_of(model) if model.rewrite_container else None
    return None if run is None or run.is_remote(Flags.of(model).env) else run


def engine_of(model: Model, run: ContainerRun) -> ContainerEngine:
    return ContainerEngine(run.tool, dict(model.env))


def variables_of_image(model: Model) -> dict[str, str] | None:
    """The variables of an image whose container is rewritten. None if it has yet to be pulled."""
    run = run_to_rewrite(model)
    return engine_of(model, run).variables_of_image(run.image) if run else {}


def server_words(run: ContainerRun) -> tuple[str, ...] | None:
    """llama-server's arguments, if it is sure to get the end of the command as those."""
    entrypoint = run.value("--entrypoint")
    argv = run.argv
    at, start = flags.server_at(argv)
    if at == 0:
        return argv[start:]
    if not entrypoint and _SERVER_IMAGE.fullmatch(run.image):
        return argv
    is_full_image = not entrypoint and "llama.cpp:full" in run.image
    return argv[1:] if is_full_image and argv[:1] in (("-s",), ("--server",)) else None


def runs_server_itself(run: ContainerRun, env: Mapping[str, str]) -> bool:
    """Whether the container runs the server here, with no script that could fetch files first."""
    return server_words(run) is not None and not (run.is_in_script or run.is_remote(env))


def flags_of(model: Model, run: ContainerRun) -> Flags:
    """The server's flags, with this machine's paths where volumes tell them. It blocks."""

    def on_host(name: str) -> str:
        path = run.host_path(name)
        if path and (name.startswith("/") or presence.is_file(path)):
            return str(path)
        return _UNSEEN + name if name.startswith("/") else name

    env = run.variables(Flags.of(model).env)
    home = {homes.HOME_VARIABLE: env.get("HOME", "/root")}
    env["LLAMA_CACHE"] = hub.cache_folder(env | home).as_posix()
    if gpus := run.gpus():
        env["CUDA_VISIBLE_DEVICES"] = gpus
    words = server_words(run)
    return Flags(run.args if words is None else words, env, None).with_paths(on_host)


def rewritten(
    command: Command,
    name: str,
    variables: Mapping[str, str],
    slot_dir: Path | None,
    ram_dir: Path | None = None,
) -> Command:
    """The command with the variables passed on, the folders mounted, and a name to kill it by."""
    if (run := containers.read(command.argv)) is None:
        return command
    options = []
    args = []
    variables = dict(variables)
    if slot_dir and containers.can_mount(slot_dir):  # `--mount` fails if the daemon lacks the path
        options += ["-v", f"{slot_dir}:{SLOT_FOLDER}:z"]
        # Files in RAM count against the memory limit of the container that wrote them.
        if ram_dir and containers.can_mount(ram_dir) and not run.values("-m", "--memory"):
            options += ["-v", f"{ram_dir}:{ram_dir}:z"]
        variables[flags.SLOT_SAVE_VARIABLE] = SLOT_FOLDER
        if server_words(run) is not None and not run.is_in_script:
            args = old_builds.slot_folder_arguments(SLOT_FOLDER)

    # The key's value must not stand among the arguments, which every user can read.
    key = variables.pop(flags.API_KEY.variable, None)
    if key and _clears_environment(run):
        options += ["--env-file", "/dev/stdin"]
        command = replace(command, input=f"{flags.API_KEY.variable}={key}\n")
    elif key:
        options += ["-e", flags.API_KEY.variable]
    for variable, value in variables.items():
        options += ["-e", f"{variable}={value}"]

    command = containers.killable(command, name)
    return replace(command, argv=[*run.with_options(command.argv, options), *args])


def can_pass_secrets(run: ContainerRun) -> bool:
    """Whether a key can reach the tool. Behind `sudo -u`, neither a variable nor a pipe does."""
    switches_user = any(word.startswith(("-u", "--user")) for word in run.tool)
    return not (_clears_environment(run) and switches_user)


def _clears_environment(run: ContainerRun) -> bool:
    return any(program_name(word) in ("sudo", "doas") for word in run.tool)
