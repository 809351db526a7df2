"""Whether a command's llama-server will save slots where swapper looks, and what to change."""

from functools import lru_cache

from swapper.config.macros import SLOT_DIR
from swapper.config.types import Model
from swapper.engines.launch import uses_slot_dir
from swapper.engines.llama import flags, old_builds
from swapper.engines.llama.command import in_container
from swapper.engines.llama.flags import Flags
from swapper.engines.scripts import enters_wsl, starts_container

HIDDEN = (
    "only until its first load, if it starts llama-server 1.0.0 or later. "
    "swapper can't see what the command starts"
)
_IN_CONTAINER = "--slot-save-path /slots --cache-ram 0"


def why_not(model: Model) -> str | None:
    """Why the model has no snapshots, as far as the words of its command settle that."""
    return _why_not(model.cmd, model.env, model.rewrite_container)


@lru_cache(maxsize=4096)  # every status asks this of every model
def _why_not(
    cmd: tuple[str, ...], env: tuple[tuple[str, str], ...], rewrite_container: bool
) -> str | None:
    model = Model(cmd=cmd, env=env, rewrite_container=rewrite_container)
    if not Flags.of(model).generates:
        return "an embedding or reranking model has no conversations"
    if enters_wsl(model) and not uses_slot_dir(model):
        fix = "Use a Windows build of llama-server, or run swapper in WSL too"
        return f"it runs in WSL, which gets neither swapper's variables nor its folder. {fix}"
    run = None if uses_slot_dir(model) else in_container.run_of(model)
    if run and run.is_remote(Flags.of(model).env):
        return "its container runs on another machine, which can't write to swapper's folder"
    if run and not model.rewrite_container:
        fix = f"give the container `-v {SLOT_DIR}:/slots` and its server `{_IN_CONTAINER}`"
        return f"`rewriteContainer` is off. Turn it on, or {fix}"
    return None


def doubt(model: Model, server: Flags) -> str | None:
    """Why the model may have no snapshots, given its program and its wrapper. It blocks."""
    if old_builds.refuses_to_save(server):
        return old_builds.NO_SLOTS_WITH_PROJECTOR
    if _is_given_the_folder(model, server) or in_container.run_of(model):
        return None
    if server.runs_llama_here and server.value(flags.SLOT_SAVE_PATH):
        return f"its wrapper sets --slot-save-path. Remove that, or make it {SLOT_DIR}"
    if _drops_variable(server):
        return f"its wrapper clears the environment. {how_to_give_folder(model)}"
    if old_builds.is_old(server):
        return f"{old_builds.NO_SLOT_FOLDER_VARIABLE}. {how_to_give_folder(model)}"
    if starts_container(model):
        return f"swapper can't add its slot folder to this container. {how_to_give_folder(model)}"
    return HIDDEN


def is_expected(model: Model, server: Flags, *, has_saved: bool) -> bool:
    """Whether it is safe to start the server without the caches of its own."""
    if old_builds.refuses_to_save(server):
        return False
    if has_saved:
        return True
    return _is_given_the_folder(model, server) and not old_builds.may_refuse_to_save(server)


def _drops_variable(server: Flags) -> bool:
    return server.env.get(flags.SLOT_SAVE_VARIABLE) == ""  # as `wrapped` has noted it


def _is_given_the_folder(model: Model, server: Flags) -> bool:
    is_overridden = server.value(flags.SLOT_SAVE_PATH) or _drops_variable(server)
    reads_variable = server.options is not None and not old_builds.is_old(server)
    by_variable = reads_variable and not is_overridden
    return bool(Flags.of(model).program or uses_slot_dir(model) or by_variable)


def how_to_give_folder(model: Model) -> str:
    if in_container.run_of(model):
        return (
            "The container's server needs `--slot-save-path` with the folder that is mounted from "
            f"{SLOT_DIR}. If swapper is in a container too, snapshots.dir must have the same "
            "path there as on the host"
        )
    if starts_container(model):
        return (
            f"Add SLOT_DIR={SLOT_DIR} to the model's `env`, mount $SLOT_DIR at /slots where the "
            f"container is defined, and give its server `{_IN_CONTAINER}`"
        )
    return f'Have the command give its llama-server `--slot-save-path "{SLOT_DIR}" --cache-ram 0`'
