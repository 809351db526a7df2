"""The llama-server that a command really starts, and all that shapes its caches. It blocks."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from swapper.config.types import Model
from swapper.engines.llama import flags
from swapper.engines.llama.command import harmless, hub, identity, in_container, program, wrapped
from swapper.engines.llama.command.processes import Outsider
from swapper.engines.llama.flags import Flags
from swapper.engines.origin import ORDER, Parts
from swapper.system import programs
from swapper.system.hashing import digest
from swapper.system.storage import stamps

# Flags that add to each other, or set others, so that their order counts.
_ORDERED = re.compile(r"--(lora|control-vector)-scaled|--.*-(default|spec)")


def server_of(model: Model, written: Flags | None = None) -> Flags | None:
    """The server's flags, with this machine's paths. None while a wrapper hides them."""
    written = written or program.inspect(model)
    if written.shows_everything:
        return written
    if process := wrapped.recall(model):
        return program.described(process.flags())
    run = in_container.run_of(model)
    return in_container.flags_of(model, run) if run else None


def best_guess(model: Model) -> Flags:
    written = program.inspect(model)
    return hub.with_files(server_of(model, written) or written)


def fingerprint(model: Model, server: Flags | None) -> str:
    """A hash of the command and its files, and of the `server` that a wrapper was seen to start."""
    if server is None or server.shows_everything:
        return identity.launch_identity(model, server)
    return digest(model.cmd, model.env, cache_parts(model, server))


def named_by(server: Flags) -> list[str]:
    """The values of its flags and variables that may name a file which shapes its caches."""
    # A wrapper may write the template anew at each start, and the server reports its text anyway.
    named = (values for name, *values in _flags(server) if name != "--chat-template-file")
    words = [value for values in named for value in values]
    variables = (value for name, value in _variables(server).items() if name.startswith("LLAMA_"))
    return [*words, *variables, *_configured(server).values()]


def input_files(server: Flags) -> list[Path]:
    """The files that shape its caches, as far as its flags and variables name them."""
    return identity.files_in(named_by(server))


def as_direct(server: Flags) -> Model:
    """A model that would make the same caches with no wrapper."""
    variables = _variables(server).items()
    env = tuple(item for item in variables if item[0].startswith(("LLAMA_", "GGML_")))
    words = (word for group in _flags(server) for word in group)
    return Model(cmd=("llama-server", *words), env=env)


def cache_parts(model: Model, server: Flags | None) -> Parts:
    """What the command adds to a snapshot's `Origin`: all that is not known to be harmless.

    llama-server restores any file of the right shape, and then answers wrongly.
    """
    if server is None:  # nothing tells which words are llama-server's
        command = program.inspect(model)
        whole = digest(model.cmd, identity.settings(model), *command.config_texts)
        return {"the command": whole, **_file_parts(identity.named_files(model, command))}
    server = hub.with_files(server)
    parts = _flag_parts(server.with_absolute_paths(Path())) | _file_parts(input_files(server))
    parts |= _other_settings(server)
    if name := server.program or server.shell_program:
        path = Path(programs.find(name, server.env) or name)
        parts["llama.cpp"] = digest(stamps([path]))
    elif run := in_container.run_of(model):
        parts["the image"] = digest(run.image, run.value("--entrypoint"))
    return parts


def parts_in_container(process: Outsider) -> Parts:
    """What shapes a running container's caches, less inodes and change times, which vary."""

    def inside(name: str) -> str:
        return f"{process.root}{name}" if name.startswith("/") else name

    server = Flags(process.argv[flags.server_at(process.argv)[1] :], process.env or {}, None)
    return _file_parts(input_files(server.with_paths(inside)), fields=2) | setting_parts(server)


def setting_parts(server: Flags) -> Parts:
    """Its flags, variables and config.ini, without the files that they name."""
    return _flag_parts(server) | _other_settings(server)


def _other_settings(server: Flags) -> Parts:
    parts = {f"`{key}` in config.ini": digest(value) for key, value in _configured(server).items()}
    return parts | {f"`{name}`": digest(value) for name, value in _variables(server).items()}


def _flags(server: Flags) -> list[tuple[str, ...]]:
    groups = ((flags.normalized(name), *values) for name, *values in flags.groups(server.words))
    return [group for group in groups if not harmless.is_flag(group[0])]


def _configured(server: Flags) -> Mapping[str, str]:
    return {key: value for key, value in server.configured.items() if not harmless.is_setting(key)}


def _variables(server: Flags) -> dict[str, str]:
    """The variables that may shape a cache: llama.cpp's own, and any that aren't inherited."""
    found = {
        name: value
        for name, value in server.env.items()
        if name.startswith(("LLAMA_", "GGML_")) or name in server.own_variables
    }
    return {name: value for name, value in found.items() if not harmless.is_variable(name)}


def _flag_parts(server: Flags) -> Parts:
    given: defaultdict[str, list[object]] = defaultdict(list)
    order = []
    is_ordered = False
    for name, *values in _flags(server):
        option = (server.options or {}).get(name)
        order.append(key := option.name if option else name)
        given[key].append(values or name)  # a switch shares its entry in the help with its opposite
        is_ordered |= option is None or _ORDERED.fullmatch(name) is not None
    parts = {f"`{name}`": digest(values) for name, values in given.items()}
    return parts | {ORDER: digest(order)} if is_ordered else parts


def _file_parts(paths: Iterable[Path], fields: int | None = None) -> Parts:
    found: defaultdict[str, list[tuple[int, ...]]] = defaultdict(list)
    for path in paths:
        found[f"the file {path.name}"] += [stamps([path])[0][:fields]]
    return {name: digest(sorted(given)) for name, given in found.items()}
