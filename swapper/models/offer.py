"""The models that a repository on Hugging Face offers. It blocks, and raises CommandError."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

import huggingface_hub as hub

from swapper.config.decoding import nearest
from swapper.errors import CommandError, printable, quote
from swapper.models import peeking, pulled, quants
from swapper.models.kinds import Kind
from swapper.models.passed_over import why_passed_over
from swapper.system.download import TIMEOUT
from swapper.system.file_system import is_valid_name

REPOSITORY = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
DIGEST = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


@dataclass(frozen=True)
class Offer:
    repository: str  # as the Hub spells it today
    commit: str
    sizes: Mapping[str, int | None]  # of its GGUF files, by name
    passed_over: Sequence[str] = ()  # files that hold models under names that can't be served

    @classmethod
    def of(cls, repository: str) -> "Offer":
        """It also raises huggingface_hub's errors."""
        info = hub.model_info(repository, files_metadata=True, timeout=TIMEOUT)
        repository = info.id if REPOSITORY.fullmatch(info.id) else repository
        commit = info.sha or ""
        files = info.siblings if DIGEST.fullmatch(commit) else None
        sizes = {file.rfilename: file.size for file in files or () if _is_plain(file.rfilename)}
        names = (file.rfilename for file in files or ())
        offer = cls(repository, commit, sizes, sorted(filter(why_passed_over, names)))
        if not offer.models:
            fix = f"Look for {repository.partition('/')[2]}-GGUF on Hugging Face"
            if sizes:
                fix = offer.why_no_model(min(sizes))
            if offer.passed_over:
                fix = _why_not_pulled(offer.passed_over[0])
            raise CommandError(f"{repository} has no GGUF model. {fix}.")
        return offer

    @cached_property
    def kinds(self) -> quants.Kinds:
        firsts = (name for name in self.sizes if name == quants.first_part(name))
        return peeking.kinds_at({name: self.url(name) for name in firsts}, credentials())

    @cached_property
    def models(self) -> dict[str, list[str]]:
        return quants.by_quant(self.sizes, self.kinds)

    @property
    def folder(self) -> Path:
        """Its place in the cache."""
        return pulled.cache() / f"models--{self.repository.replace('/', '--')}"

    def url(self, name: str) -> str:
        return hub.hf_hub_url(self.repository, name, revision=self.commit)

    def has_copy(self, tag: str, files: Sequence[str]) -> bool:
        """Whether these files begin with this model, whole or split."""
        own = self.models[tag][0]
        return bool(files) and quants.stem_of(files[0]) == quants.stem_of(own)

    def files_of(self, tag: str) -> list[str]:
        """A model's parts, and then its projector."""
        parts = self.models[tag]
        if missing := quants.missing_parts(parts):
            fix = "Try again when its upload has finished, or choose another quantisation"
            raise CommandError(f"{self.repository} lacks {missing[0]}. {fix}.")
        projector = quants.projector_of(parts[0], self.sizes, self.kinds)
        return [*parts, projector] if projector else parts

    def tag_for(self, asked: str, earlier: Mapping[str, str]) -> str:
        """`earlier` has today's tag for each that a model was pulled under."""
        if own := quants.named(asked, [*self.models, *earlier]):
            return earlier.get(own, own)
        tags = quants.matching(asked, self.models)
        if len(tags) == 1:
            return tags[0]
        if tags:
            raise CommandError(f"{quote(asked)} could be any of {', '.join(tags)}. Name one.")
        others = {n: [n] for n in self.sizes if quants.kind_of(n, self.kinds) is not Kind.MODEL}
        hint = nearest(asked, list(self.models)) or "."
        if named := quants.matching(asked, others):
            hint = f". {self.why_no_model(named[0])}."
        elif unusable := quants.matching(asked, {name: [name] for name in self.passed_over}):
            hint = f". {_why_not_pulled(unusable[0])}."
        listed = ", ".join(self.models)
        raise CommandError(f"{self.repository} has no {quote(asked)}{hint} It has: {listed}.")

    def why_no_model(self, name: str) -> str:
        return f"{name} is {quants.kind_of(name, self.kinds).value}"


def _why_not_pulled(name: str) -> str:
    return f"Fetch {printable(name)} with `hf download`, as {why_passed_over(name)}"


def credentials() -> dict[str, str]:
    token = hub.get_token()
    return {"authorization": f"Bearer {token}"} if token else {}


def _is_plain(name: str) -> bool:
    """A name from the network must not lead out of its folder."""
    path = PurePosixPath(name)
    is_inside = not path.is_absolute() and ".." not in path.parts and str(path) == name
    can_be_written = all(map(is_valid_name, path.parts))
    return is_inside and can_be_written and name.isprintable() and name.endswith(".gguf")
