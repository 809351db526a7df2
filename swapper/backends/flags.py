"""What a model's command says about the llama-server that it starts."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from swapper.config.command import split_command
from swapper.config.types import Model


class Flag(NamedTuple):
    names: tuple[str, ...]
    variable: str = ""


def _flag(names: str, variable: str = "") -> Flag:
    return Flag(tuple(names.split()), variable and f"LLAMA_ARG_{variable}")


MODEL = _flag("-m --model", "MODEL")
PROJECTOR = _flag("-mm --mmproj", "MMPROJ")
HUB_REPO = _flag("-hf -hfr --hf-repo", "HF_REPO")
NO_PROJECTOR = _flag("--no-mmproj --no-mmproj-auto")
CONTEXT = _flag("-c --ctx-size", "CTX_SIZE")
PARALLEL = _flag("-np --parallel", "N_PARALLEL")
DRAFT_MODEL = _flag("-md --model-draft --spec-draft-model", "SPEC_DRAFT_MODEL")
GPU_LAYERS = _flag("-ngl --gpu-layers --n-gpu-layers", "N_GPU_LAYERS")
DRAFT_GPU_LAYERS = _flag(
    "-ngld --spec-draft-ngl --gpu-layers-draft --n-gpu-layers-draft", "N_GPU_LAYERS_DRAFT"
)
DEVICE = _flag("-dev --device", "DEVICE")
SPLIT_MODE = _flag("-sm --split-mode", "SPLIT_MODE")
MAIN_GPU = _flag("-mg --main-gpu", "MAIN_GPU")
TENSOR_SPLIT = _flag("-ts --tensor-split", "TENSOR_SPLIT")
OVERRIDE_TENSOR = _flag("-ot --override-tensor", "OVERRIDE_TENSOR")
CPU_MOE = _flag("-cmoe --cpu-moe", "CPU_MOE")
CPU_MOE_LAYERS = _flag("-ncmoe --n-cpu-moe", "N_CPU_MOE")
CACHE_ON_CPU = _flag("-nkvo --no-kv-offload")
PROJECTOR_ON_CPU = _flag("--no-mmproj-offload")
KEY_TYPE = _flag("-ctk --cache-type-k", "CACHE_TYPE_K")
VALUE_TYPE = _flag("-ctv --cache-type-v", "CACHE_TYPE_V")
FLASH_ATTENTION = _flag("-fa --flash-attn", "FLASH_ATTN")
BATCH = _flag("-b --batch-size", "BATCH")
MICRO_BATCH = _flag("-ub --ubatch-size", "UBATCH")
FIT = _flag("-fit --fit", "FIT")
PREDICT = _flag("-n --predict --n-predict", "N_PREDICT")
UNIFIED = _flag("-kvu --kv-unified", "KV_UNIFIED")
FULL_WINDOW = _flag("--swa-full", "SWA_FULL")
EMBEDDINGS = _flag("--embedding --embeddings", "EMBEDDINGS")
RERANKING = _flag("--rerank --reranking", "RERANKING")
SLEEP = _flag("--sleep-idle-seconds")
SLOT_SAVE_PATH = _flag("--slot-save-path")
CACHE_IDLE_SLOTS = _flag("--cache-idle-slots", "CACHE_IDLE_SLOTS")
API_KEY = Flag(("--api-key",), "LLAMA_API_KEY")
API_KEY_FILE = _flag("--api-key-file")

_SERVER = re.compile(r"(.*[-_])?llama[-_]server([-_.][\w.-]*)?")
# Programs that run the rest of their arguments unchanged, so that added flags get through.
_TRANSPARENT = frozenset(
    "nice ionice chrt taskset numactl env stdbuf nohup prlimit caffeinate prime-run".split()  # noqa: SIM905
)
_SHELLS = frozenset({"sh", "bash", "dash", "zsh"})
_CONTAINERS = frozenset({"docker", "podman", "ssh", "toolbox", "distrobox"})


@dataclass(frozen=True)
class Flags:
    words: tuple[str, ...]  # the server's own arguments, as far as they can be seen
    env: Mapping[str, str]
    program: str | None  # llama-server, if the command runs it directly
    in_shell: bool = False  # it runs llama-server on this machine, by way of a shell

    @classmethod
    def of(cls, model: Model) -> "Flags":
        return cls._of(model.cmd, model.env)

    @classmethod
    @lru_cache(maxsize=4096)
    def _of(cls, argv: tuple[str, ...], variables: tuple[tuple[str, str], ...]) -> "Flags":
        env = {**os.environ, **dict(variables)}
        launcher = Path(argv[0]).name if argv else ""
        at = _server_at(argv)
        if at is not None and (at == 0 or launcher in _TRANSPARENT):
            assigned = (w.partition("=") for w in argv[:at] if re.match(r"\w+=", w))
            return cls(argv[at + 1 :], env | {name: value for name, _, value in assigned}, argv[at])
        if launcher in _SHELLS and len(argv) > 2 and re.fullmatch(r"-\w*c", argv[1]):
            argv = split_command(argv[2])
            if (at := _server_at(argv)) is not None and not _CONTAINERS.intersection(argv[:at]):
                return cls(argv[at + 1 :], env, None, in_shell=True)
        return cls(argv[(at or 0) + 1 :], env, None)

    def _positions(self, flag: Flag) -> list[int]:
        return [
            index
            for index, word in enumerate(self.words)
            if (word.replace("_", "-") if word.startswith("--") else word) in flag.names
        ]

    def values(self, flag: Flag) -> list[str]:
        given = [self.words[at + 1] for at in self._positions(flag) if at + 1 < len(self.words)]
        return given or ([self.env[flag.variable]] if flag.variable in self.env else [])

    def value(self, flag: Flag) -> str | None:
        return next(reversed(self.values(flag)), None)

    def number(self, flag: Flag) -> int | None:
        text = self.value(flag) or ""
        return int(text) if re.fullmatch(r"-?\d{1,12}", text) else None

    def has(self, flag: Flag) -> bool:
        enabled = self.env.get(flag.variable, "").lower() in ("1", "true", "on", "enabled")
        return enabled or bool(self._positions(flag))

    @property
    def slots(self) -> int:
        return max(self.number(PARALLEL) or 0, 0) or 4

    @property
    def shares_pool(self) -> bool:
        """No route tells this. When in doubt it is the default, and the cautious answer."""
        if self.has(UNIFIED):
            return True
        return (self.number(PARALLEL) or -1) < 0

    @property
    def runs_llama_here(self) -> bool:
        """Whether the paths in its flags are this machine's."""
        return self.program is not None or self.in_shell

    @property
    def generates(self) -> bool:
        return not (self.has(EMBEDDINGS) or self.has(RERANKING))

    @property
    def may_have_projector(self) -> bool:
        """-hf fetches one unasked, if the repository has it."""
        return bool(self.value(PROJECTOR) or (self.value(HUB_REPO) and not self.has(NO_PROJECTOR)))

    def api_key(self) -> str | None:
        if keys := self.value(API_KEY):
            return keys.split(",")[0]
        path = self.value(API_KEY_FILE)
        if path and os.access(path, os.R_OK):
            return next(iter(Path(path).read_text(encoding="utf-8").split()), None)
        return None


def _server_at(argv: Sequence[str]) -> int | None:
    return next((i for i, word in enumerate(argv) if _SERVER.fullmatch(Path(word).name)), None)
