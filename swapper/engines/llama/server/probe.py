"""Finding out what a server that has just started can do."""

import contextlib
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import msgspec

from swapper.config.types import Model
from swapper.engines.answers import Answers
from swapper.engines.capabilities import (
    Ability,
    Capabilities,
    EngineError,
    FileSizes,
    Lora,
    RamCache,
)
from swapper.engines.llama import flags, gguf, old_builds
from swapper.engines.llama.command import hub, saving
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.server.cache_probe import CacheProbe, WrongFolder
from swapper.engines.llama.server.client import LlamaClient
from swapper.engines.origin import Parts
from swapper.system.hashing import digest
from swapper.system.storage import stamps

REWIND_IN_WINDOW = 128  # tokens that a restored sliding-window cache is trusted to go back
_HAS_SLOT_ROUTES = "has slot routes"


class _Settings(msgspec.Struct):
    n_ctx: int


class _Props(msgspec.Struct):
    total_slots: int
    default_generation_settings: _Settings
    model_path: str = ""
    build_info: str = ""
    chat_template: str = ""
    modalities: dict[str, Any] = {}
    chat_template_caps: dict[str, Any] = {}

    def abilities(self) -> frozenset[Ability]:
        able: dict[Ability, object] = {
            "tools": self.chat_template_caps.get("supports_tools", "tools" in self.chat_template),
            "image": self.modalities.get("vision"),
            "audio": self.modalities.get("audio"),
            "video": self.modalities.get("video"),
        }
        return frozenset(ability for ability, has in able.items() if has)


async def probe(
    server: LlamaClient, command: Flags, answers: Answers | None = None, *, ram_cache_off: bool
) -> Capabilities | None:
    """What a server can do. None if it is not llama-server, which is then only relayed to.

    Every server is asked for its properties, as --fit may change its context at each start.
    Raises EngineError if it has stopped answering.
    """
    answers = answers or Answers()
    try:
        with anyio.fail_after(None if command.runs_llama_here else 5):
            answer = await server.call("/props")
        props = msgspec.convert(answer, _Props)
    except EngineError as error:
        if command.runs_llama_here and not error.status:
            raise  # it is dying, and must not be taken for another kind of server
        return None
    except (TimeoutError, msgspec.ValidationError):
        return None
    if props.total_slots < 1:
        return None
    described = (props.build_info, props.model_path, props.chat_template, props.total_slots)
    answers.compare("properties", described)
    default_lora: Lora = ()
    if not command.shows_everything or command.mentions("lora"):
        with contextlib.suppress(EngineError):
            default_lora = await answers.to("default LoRA scales", server.default_lora)
    ram_cache: RamCache = "off" if ram_cache_off else "on"
    if ram_cache_off and command.generates and not command.shows_everything:
        trial = CacheProbe(server, default_lora)
        with contextlib.suppress(EngineError):
            if await answers.to("fills slots from RAM", trial.fills_slots_from_ram):
                ram_cache = "stuck on"
    context = props.default_generation_settings.n_ctx
    sleep = command.number(flags.SLEEP) or 0
    predict = command.number(flags.PREDICT) or 0
    return Capabilities(
        slots=props.total_slots,
        context=context,
        pool=await _shared_pool(server, command, answers, props.total_slots, context),
        default_lora=default_lora,
        ram_cache=ram_cache,
        window_reason="with --swa-full, this build's snapshots can only be continued",
        resumes_streams=await answers.to("resumes streams", server.resumes_streams),
        abilities=props.abilities(),
        sleeps_after=sleep if sleep > 0 else None,
        longest_reply=predict if predict > 0 else None,
        props=answer,
    )


async def continues_replies(
    server: LlamaClient, command: Flags, found: Capabilities, earlier: Capabilities | None
) -> bool:
    if earlier and earlier.fingerprint == found.fingerprint and earlier.continues_replies:
        return True
    has_grammar = any(command.value(flag) for flag in flags.GRAMMARS)  # it would start again
    return command.generates and not has_grammar and await server.chat.continues_replies()


async def _shared_pool(
    server: LlamaClient, command: Flags, answers: Answers, slots: int, context: int
) -> int | None:
    """The tokens that the slots share, if they do. Asking delays the server's exit by a second."""
    if slots == 1:
        return None
    is_capped = (command.number(flags.CONTEXT) or 0) > context and command.shares_pool
    in_doubt = is_capped or command.value(flags.CONTEXT_PER_SLOT) or not command.shows_everything
    whole = None
    if in_doubt and command.fits_itself and not command.number(flags.CONTEXT):
        whole = await server.whole_context()  # it depends on the memory that is free
    elif in_doubt:
        whole = await answers.to("whole context", server.whole_context)
    if whole:
        return whole if whole < slots * context else None
    return context if command.shares_pool else None


@dataclass(frozen=True)
class SnapshotProbe:
    server: LlamaClient
    command: Flags
    folder: Path
    earlier: Capabilities | None  # of the model's last process
    model: Model
    answers: Answers = field(default_factory=Answers)
    is_awaited: bool = False  # by a request

    async def run(self, found: Capabilities) -> Capabilities:
        """Add what trying the slot routes shows. Raises EngineError if the server is silent."""
        try:
            return await self._try(found, CacheProbe(self.server, found.default_lora))
        except WrongFolder:
            reason = f"it saves slots, but not in swapper's folder. {await self._fix()}"
        except PermissionError:
            fix = "Give its container `--user` with your own id"
            reason = f"swapper may not read the files that it writes. {fix}"
        except EngineError as error:
            if not error.status:
                raise
            reason = f"its slot routes don't work ({error})"
            if error.status == 501 and "--slot-save-path" in str(error):
                reason = f"its server has no folder to save slots in. {await self._fix()}"
            elif error.status == 501:
                reason = old_builds.NO_SLOTS_WITH_PROJECTOR
        return replace(found, no_snapshots_reason=reason)

    async def _fix(self) -> str:
        return await anyio.to_thread.run_sync(saving.how_to_give_folder, self.model)

    async def _try(self, found: Capabilities, trial: CacheProbe) -> Capabilities:
        command = self.command
        earlier = self.earlier
        behaviour = None
        # A SIGTERM is lost until the server's main loop runs, which an erasure or a request shows.
        if not (self.is_awaited and self.answers.get(_HAS_SLOT_ROUTES)):
            await self.server.erase(0)
            self.answers.note(_HAS_SLOT_ROUTES, True)
        # `llama serve` could once opt in as a wrapper, and its snapshots keep the identity of one.
        opted_in = command.subcommand and command.has(flags.SLOT_SAVE_PATH)
        is_wrapper = command.program is None or opted_in
        if is_wrapper or command.has(flags.CACHE_IDLE_SLOTS) or command.may_have_projector:
            # The command doesn't tell all, as a wrapper hides flags and files. So try it out.
            try_out = partial(self._try_out, trial, found.slots)
            behaviour, clears_idle_slots = await self.answers.to("trial of the slots", try_out)
            found = replace(found, clears_idle_slots=clears_idle_slots)

        props = msgspec.convert(found.props, _Props)
        identity = server_identity(found, behaviour)
        header = await self.answers.to("header", partial(self._read_header, props))
        found = replace(
            found,
            has_window=bool(header and header.number("attention.sliding_window")),
            is_recurrent=bool(header and header.recurrent),
        )
        if earlier and (earlier.fingerprint, earlier.identity) == (found.fingerprint, identity):
            limit = earlier.rewind_limit
            sizes = earlier.file_sizes
        else:
            limit, sizes = await self._limits(trial, header)
        found = replace(found, rewind_limit=limit, file_sizes=sizes, identity=identity)
        return old_builds.with_crowded_windows(found)

    async def _try_out(self, trial: CacheProbe, slots: int) -> tuple[object, bool]:
        """The server's likeliest tokens, and whether it clears idle slots. A save must work too."""
        behaviour = await trial.likeliest_tokens()
        await trial.saved_size(self.folder)
        return behaviour, await trial.clears_idle_slots(slots)

    async def _read_header(self, props: _Props) -> gguf.Header | None:
        return await anyio.to_thread.run_sync(
            lambda: gguf.header_if_readable(_model_file(props, self.command))
        )

    async def _limits(
        self, trial: CacheProbe, header: gguf.Header | None
    ) -> tuple[int | None, FileSizes | None]:
        """The `rewind_limit` and `file_sizes`."""
        window = header.number("attention.sliding_window") if header else 0
        is_full = self.command.has(flags.FULL_WINDOW)
        may_keep_all_cells = is_full or self.command.options is None
        if header and not (header.recurrent or window or may_keep_all_cells):
            return None, None
        sizes = await trial.file_sizes(self.folder)
        is_recurrent = header.recurrent if header else not await trial.can_cut_back()
        await self.server.reset(0, trial.lora)
        await self.server.erase(0)
        if sizes.has_checkpoints and (is_recurrent or not is_full):
            return None, None
        if is_recurrent:
            return 0, None
        limit = min(window, REWIND_IN_WINDOW) if window and not is_full else None
        return limit, sizes if may_keep_all_cells else None


def server_identity(found: Capabilities, behaviour: object) -> str:
    """A hash of what the server tells of itself, less the context, which --fit may change."""
    props = msgspec.convert(found.props, _Props)
    return digest((props.build_info, props.chat_template, found.default_lora), behaviour)


def server_parts(found: Capabilities, command: Flags) -> Parts:
    """What the running server adds to its `Origin`. It blocks."""
    props = msgspec.convert(found.props, _Props)
    loaded = stamps(gguf.shards(_model_file(props, command)))  # which -hf or a script may hide
    parts = {
        "llama.cpp": digest(props.build_info),
        "the chat template": digest(props.chat_template),
        "the default LoRA scales": digest(found.default_lora),
        f"the file {Path(props.model_path).name}": digest(loaded),
    }
    if command.options is None:  # an image or a script may hold settings of its own
        parts["the server's answer to a fixed probe"] = found.identity
    return parts


def _model_file(props: _Props, command: Flags) -> Path:
    """The model's file on this machine. A container's server gives the path that it sees."""
    mapped = None if command.runs_llama_here else hub.with_files(command).value(flags.MODEL)
    is_same = mapped and Path(mapped).name == Path(props.model_path).name
    return Path(mapped if mapped and is_same else props.model_path)
