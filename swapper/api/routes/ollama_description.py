"""A model as Ollama's API describes it."""

import contextlib
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import msgspec

from swapper.api.dialects.base import Json, examples
from swapper.api.dialects.ollama import timestamp
from swapper.api.dialects.ollama_prompts import fills_gaps
from swapper.config.types import Model
from swapper.engines import engine_for, thinking
from swapper.engines.base import About
from swapper.models import ollama_contents, ollama_manifests
from swapper.models.ollama_manifests import Stored


def capabilities_of(model: Model, about: About, kind: str | None) -> list[str]:
    said = model.capabilities
    if kind not in ("chat", None):
        return ["embedding"] * (kind == "embedding")
    has_gap_tokens = "tokenizer.ggml.fim_suf_token_id" in about.metadata
    able = {
        "completion": True,
        "vision": about.has_projector or "image" in said.inputs,
        "tools": said.tools or "tools" in about.template or not about.template,
        "insert": has_gap_tokens
        or fills_gaps(model.prompt_defaults.template)
        or "coder" in model.id.lower(),
        "thinking": thinking.can_think(about.template),
    }
    return [name for name, has in able.items() if has]


@dataclass(frozen=True)
class Description:
    """`listed` is always the model's entry in /v1/models."""

    model: Model
    about: About
    modified_at: float
    digest: str = ""  # of its manifest, if it is in Ollama's store
    stored: Stored | None = None

    @classmethod
    def of(cls, model: Model, started_at: float) -> "Description":
        """It blocks."""
        about = engine_for(model).about()
        with contextlib.suppress(OSError, msgspec.DecodeError):
            if path := model.prompt_defaults.manifest:
                entry = ollama_manifests.read(Path(path))
                served = (one for one in entry.choices if model.found_at in one.files("model"))
                return cls(model, about, entry.modified_at, entry.digest, next(served, None))
        return cls(model, about, about.modified_at or started_at)

    def entry(self, name: str) -> Json:
        """What /api/tags and /api/ps both say."""
        about = self.about
        facts = f"{name} {about.size} {about.modified_at}"
        return {
            "name": name,
            "model": name,
            "size": self.stored.size if self.stored else about.size,
            "digest": self.digest or hashlib.sha256(facts.encode()).hexdigest(),
            "details": self._details(),
        }

    def as_listed(self, name: str, listed: Json) -> Json:
        entry = self.entry(name)
        lengths = {
            "context_length": listed.get("context_length"),
            "embedding_length": self.about.metadata.get(f"{self._family}.embedding_length"),
        }
        entry["details"] |= {key: length for key, length in lengths.items() if length}
        entry["modified_at"] = timestamp(self.modified_at)
        entry["capabilities"] = self._capabilities(listed)
        return entry

    def as_shown(self, listed: Json, verbose: bool) -> Json:
        """What /api/show says. It blocks."""
        defaults = self.model.prompt_defaults
        can = self._capabilities(listed)
        tokens = listed.get("context_length")
        parameters = self._parameters(tokens)
        contents = ollama_contents.read(self.model, whole=verbose)
        info = contents.metadata | {"general.parameter_count": self.about.parameters}
        architecture = info.setdefault("general.architecture", "unknown")
        if tokens:
            info[f"{architecture}.context_length"] = tokens
        info.pop("tokenizer.chat_template", None)
        info.pop("general.name", None)
        optional = {
            "license": "\n".join(self._licences()),
            "parameters": "\n".join(f"{name:30} {value}" for name, value in parameters),
            "system": defaults.system,
            "messages": examples(defaults),
            "projector_info": contents.projector_metadata,
            "tensors": contents.tensors,
            "thinking": self._thinking() if "thinking" in can else None,
        }
        return {name: value for name, value in optional.items() if value} | {
            "modelfile": self._modelfile(parameters),
            "template": self._template("insert" in can),
            "details": self._details() | {"parent_model": self._parent()},
            "model_info": info,
            "capabilities": can,
            "modified_at": timestamp(self.modified_at),
        }

    @property
    def _family(self) -> str:
        return str(self.about.metadata.get("general.architecture", ""))

    def _capabilities(self, listed: Json) -> list[str]:
        return capabilities_of(self.model, self.about, listed.get("swapper", {}).get("kind"))

    def _details(self) -> Json:
        about = self.about
        adapters = self.stored.layers("adapter") if self.stored else []
        families = [self._family] * (1 + len(adapters)) + ["clip"] * about.has_projector
        return {
            "parent_model": "",
            "format": "gguf" if about.metadata else "",
            "family": self._family,
            "families": families if self._family else None,
            "parameter_size": _in_short(about.parameters),
            "quantization_level": about.quantisation or "unknown",
        }

    def _parent(self) -> str:
        return self.stored.layers("model")[0].made_from if self.stored else ""

    def _licences(self) -> list[str]:
        files = self.stored.files("license") if self.stored else []
        try:
            return [file.read_bytes().decode(errors="replace") for file in files]
        except OSError:
            return []

    def _parameters(self, tokens: int | None) -> list[tuple[str, object]]:
        context = {"num_ctx": tokens} if tokens else {}
        stops = (json.dumps(text, ensure_ascii=False) for text in self.model.prompt_defaults.stop)
        return [*context.items(), *self.about.sampling.items(), *(("stop", text) for text in stops)]

    def _template(self, can_insert: bool) -> str:
        """Continue fills in the middle only if it finds that word of Ollama's templates."""
        template = self.model.prompt_defaults.template or self.about.template
        if can_insert and not fills_gaps(template):
            is_in_go = bool(self.model.prompt_defaults.template)
            template += "{{/* .Suffix */}}" if is_in_go else "{# .Suffix #}"
        return template

    def _thinking(self) -> Json:
        choices = thinking.choices_in(self.about.template)
        values = [False] * choices.has_switch + [*(choices.levels or [True])]
        if choices.default not in values:
            values.insert(choices.has_switch, choices.default)
        return {"values": values, "default": choices.default}

    def _modelfile(self, parameters: list[tuple[str, object]]) -> str:
        defaults = self.model.prompt_defaults
        texts = [("TEMPLATE", defaults.template), ("SYSTEM", defaults.system)]
        texts += [(f"MESSAGE {role}", text) for role, text in defaults.messages]
        lines = [f"FROM {self.model.id}"]
        lines += [f'{word} """{text}"""' for word, text in texts if text]
        lines += [f"PARAMETER {name} {value}" for name, value in parameters]
        lines += [f'LICENSE """{text}"""' for text in self._licences()]
        return "\n".join(lines) + "\n"


def _in_short(count: int) -> str:
    """A number of parameters, as Ollama writes it."""
    for size, letter, digits in ((10**9, "B", 1), (10**6, "M", 2), (1000, "K", 0)):
        if count >= size:
            return f"{count / size:.{digits if count % size else 0}f}{letter}"
    return str(count or "")
