"""Finding out what a server that has just started can do."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import anyio
import msgspec

from swapper.backends import flags, gguf
from swapper.backends.flags import Flags
from swapper.backends.identity import digest
from swapper.backends.llama import LlamaError, LlamaServer, Lora

PROBE_FILE = "probe.kv"
REWIND_IN_WINDOW = 128  # tokens that a restored sliding-window cache is trusted to go back


@dataclass(frozen=True)
class Profile:
    slots: int
    context: int  # tokens per slot
    pool: int | None  # tokens for all slots together, where they share them
    generates: bool = True
    default_lora: Lora = ()
    rewind_limit: int | None = None  # None: a cache can be cut back to any prefix
    clears_idle_slots: bool = False
    sleeps_after: int | None = None
    longest_reply: int | None = None
    identity: str = ""  # what the running server adds to the identity of its command
    model_path: str = ""
    props: Any = None  # for those who poll /props while it is not running
    snapshot_obstacle: str | None = None


class _Settings(msgspec.Struct):
    n_ctx: int


class _Props(msgspec.Struct):
    total_slots: int
    default_generation_settings: _Settings
    model_path: str = ""
    build_info: str = ""
    chat_template: str = ""


async def probe(
    server: LlamaServer, command: Flags, slot_dir: Path | None, output: str
) -> Profile | None:
    """None for a server that is not llama-server, which is then only relayed to.

    Raises LlamaError if it has stopped answering.
    """
    try:
        with anyio.fail_after(None if command.runs_llama_here else 5):
            answer = await server.call("/props")
        props = msgspec.convert(answer, _Props)
    except LlamaError as error:
        if command.runs_llama_here and not error.status:
            raise  # it is dying, and must not be taken for another kind of server
        return None
    except (TimeoutError, msgspec.ValidationError):
        return None
    if props.total_slots < 1:
        return None
    default_lora: Lora = ()
    if command.program is None or any(word.startswith("--lora") for word in command.words):
        with contextlib.suppress(LlamaError):
            default_lora = await server.default_lora()
    context = props.default_generation_settings.n_ctx
    sleep, predict = command.number(flags.SLEEP) or 0, command.number(flags.PREDICT) or 0
    profile = Profile(
        slots=props.total_slots,
        context=context,
        pool=context if command.shares_pool and props.total_slots > 1 else None,
        generates=command.generates,
        default_lora=default_lora,
        sleeps_after=sleep if sleep > 0 else None,
        longest_reply=predict if predict > 0 else None,
        props=answer,
        model_path=props.model_path,
    )
    if slot_dir is None:
        return profile
    try:
        return await _probe_snapshots(server, command, slot_dir, output, props, profile)
    except LlamaError as error:
        if not error.status:
            raise
        reason = f"its slot routes don't work ({error})"
        if error.status == 501:
            reason = "this server refuses to save slots; with --mmproj, llama-server can't"
        return replace(profile, snapshot_obstacle=reason)


async def _probe_snapshots(
    server: LlamaServer, command: Flags, folder: Path, output: str, props: _Props, profile: Profile
) -> Profile:
    await server.erase(0)
    behaviour, clears_idle_slots = None, False
    if command.program is None or command.has(flags.CACHE_IDLE_SLOTS) or command.may_have_projector:
        # The command doesn't tell all, as a wrapper hides flags and files. So try the server out.
        options = {"n_probs": 5, "temperature": 0, "cache_prompt": False}
        answer = await server.evaluate(0, [1, 2, 3, 4], profile.default_lora, **options)
        behaviour = _likeliest_tokens(answer)
        await server.save(0, PROBE_FILE)
        if not await anyio.Path(folder / PROBE_FILE).exists():
            reason = "its --slot-save-path is not the folder that ${SLOT_DIR} names"
            return replace(profile, snapshot_obstacle=reason)
        await anyio.Path(folder / PROBE_FILE).unlink()
        if profile.slots > 1:
            await server.reset(1, profile.default_lora)
            await server.erase(1)
        clears_idle_slots = await server.erase(0) == 0

    path = Path(props.model_path)
    rewind_limit = await anyio.to_thread.run_sync(_rewind_limit, path, command, output)
    # Not the context size: --fit may change it from one start to the next, and that is harmless.
    facts = props.build_info, props.chat_template, profile.default_lora
    identity = digest(facts, behaviour)
    return replace(
        profile, rewind_limit=rewind_limit, clears_idle_slots=clears_idle_slots, identity=identity
    )


def _likeliest_tokens(answer: Any) -> Any:
    return answer.get("completion_probabilities") if isinstance(answer, dict) else None


def _rewind_limit(path: Path, command: Flags, output: str) -> int | None:
    try:
        header = gguf.read_model(path)
    except (OSError, gguf.GgufError):  # inside a container
        return 0 if "will use checkpoints" in output else None
    if header.recurrent:
        return 0
    window = header.number("attention.sliding_window")
    if window and not command.has(flags.FULL_WINDOW):
        return min(window, REWIND_IN_WINDOW)
    return None
