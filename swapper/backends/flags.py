"""What a model's command says about the llama-server that it starts."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
PREDICT = _flag("-n --predict --n-predict", "N_PREDICT")
UNIFIED = _flag("-kvu --kv-unified", "KV_UNIFIED")
SPLIT_POOL = _flag("-no-kvu --no-kv-unified")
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


@dataclass(frozen=True)
class Flags:
    words: tuple[str, ...]  # the server's own arguments, as far as they can be seen
    env: Mapping[str, str]
    program: str | None  # llama-server, if the command runs it directly

    @classmethod
    def of(cls, model: Model) -> "Flags":
        env, argv = {**os.environ, **dict(model.env)}, model.cmd
        launcher = Path(argv[0]).name if argv else ""
        at = _server_at(argv)
        if at is not None and (at == 0 or launcher in _TRANSPARENT):
            assigned = (w.partition("=") for w in argv[:at] if re.match(r"\w+=", w))
            return cls(argv[at + 1 :], env | {name: value for name, _, value in assigned}, argv[at])
        if launcher in _SHELLS and len(argv) > 2 and re.fullmatch(r"-\w*c", argv[1]):
            argv = split_command(argv[2])
            at = _server_at(argv)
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
    def shares_pool(self) -> bool:
        """No route tells this. When in doubt it is the default, and the cautious answer."""
        if self.has(UNIFIED):
            return True
        return (self.number(PARALLEL) or -1) < 0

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
