"""Why a model that has loaded leaves the machine's GPU idle. It blocks."""

from swapper.config.types import Model
from swapper.engines import common_flags
from swapper.engines.llama import flags
from swapper.engines.llama.command import program, resolve
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.install import sight, unmeasured
from swapper.system import hardware

_ON_PURPOSE = "If that is meant, give it --device none"


def why_gpu_is_idle(model: Model, *, is_measured: bool, would_show: bool) -> str:
    """For a model that no driver shows on a GPU. Empty if it uses one, or isn't meant to.

    `is_measured` says that all GPUs can be measured, and `would_show` that it is large enough.
    """
    command = resolve.best_guess(model)
    if _is_meant_for_cpu(model, command):
        return ""
    name = command.program if command.shows_everything else None
    path = program.binary(name, command.env) if name else None
    if path is None:  # a container's program can't be asked
        cause = "it holds no memory on the GPU, so it runs on the CPU"
        fix = "Check that it is a build for this GPU, and that a container is given the GPU"
        return f"{cause}. {fix}. {_ON_PURPOSE}" if is_measured and would_show else ""
    server = [path, *command.subcommand]
    machine = hardware.read()
    stored = None if is_measured else unmeasured.remembered(server, command.env)
    if sight.has_best_gpu(stored or [], machine):
        return ""
    seen = sight.gpus_seen(server, command.env)
    is_own_choice = any(map(sight.hides_gpus, command.env))
    if sight.has_best_gpu(seen, machine) or (seen and is_own_choice):
        return ""
    where = sight.describe(seen) or "the CPU"
    cause = f"it runs on {where}, as {path} does not see {', '.join(machine.gpus)}"
    why = sight.why_unseen(server, command.env)
    return f"{cause}: {why}. `swapper engine install` looks for a build that does. {_ON_PURPOSE}"


def _is_meant_for_cpu(model: Model, command: Flags) -> bool:
    variables = {**common_flags.gpu_variables(model), **command.env}
    hides_all = any(sight.hides_gpus(name) and variables[name] in ("", "-1") for name in variables)
    has_no_layers = command.number(flags.GPU_LAYERS) == 0
    return hides_all or has_no_layers or command.value(flags.DEVICE) == "none"
