"""The models in a folder or file that is served, each with its companions. It blocks."""

import stat
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from swapper.engines.llama.gguf import GgufFile, shards
from swapper.models import naming, revisions, router_folder, walking
from swapper.models.kinds import Kind, kind_of
from swapper.models.router_folder import Listed
from swapper.models.scan import Found, Scan, scan, why_no_model


def look_in(
    place: Path, served: revisions.Served, named: Collection[str]
) -> tuple[list[Found], list[str]]:
    """The models, and notes on what was skipped. `named` has the owners that have had a name."""
    try:
        is_folder = stat.S_ISDIR(place.stat().st_mode)
    except FileNotFoundError:
        return [], [f"Skipped {place}: it does not exist."]
    except OSError as error:
        return [], [f"Skipped {place}: it can't be read ({error.strerror})."]
    if is_folder:
        return _in_folder(place, served, named)
    if reason := why_no_model(place):
        return [], [f"Skipped {place}: {reason}."]
    seen = scan(shards(place)[0], served)
    found = [
        Found(model, naming.projector_for(model, seen.models, seen.projectors))
        for model in seen.models[:1]
    ]
    return [replace(one, owner=str(scope_of(place))) for one in found], []


def scope_of(place: Path) -> Path:
    """How the owners of a place's models begin. A link to a file is an owner in its own right."""
    if place.suffix.lower() == ".gguf" and not walking.is_folder(place):
        return walking.real(place.parent) / shards(place)[0].name
    return walking.real(place)


def _in_folder(
    place: Path, served: revisions.Served, named: Collection[str]
) -> tuple[list[Found], list[str]]:
    seen = scan(place, served)
    listed = router_folder.read(place)
    drafts = {one.draft.path for one in listed.values() if one.draft}
    models = [model for model in seen.models if model.path not in drafts]
    found = [Found(m, naming.projector_for(m, models, seen.projectors)) for m in models]
    # A whole model that is there as a draft is served by itself only if it has been before.
    whole_drafts = (_owned(Found(m), place) for m in seen.models if m.path in drafts)
    found += [draft for draft in whole_drafts if draft.owner in named]
    found = [_owned(one, place) for one in _as_the_router(found, listed)]
    return found, seen.notes + _unused(place, seen, found)


def _as_the_router(found: Sequence[Found], listed: Mapping[str, Listed]) -> list[Found]:
    """With the router's names and companions. The scan has kept only one link to each file."""
    paired = {one.projector.path for one in found if one.projector}
    by_path = {one.model.path: one for one in found}
    for routed in (one for one in listed.values() if one.projector or one.draft):
        for path, one in by_path.items():
            if naming.are_alike(path, routed.model.path):
                by_path[path] = _accompanied(one, routed, paired)
    by_file = {walking.real(path): path for path in by_path}
    for name, routed in listed.items():
        path = routed.model.path
        if path not in by_path:
            link = _accompanied(Found(routed.model, is_second_link=True), routed, ())
            first = by_file.get(walking.real(path))
            if first and _companions(by_path[first]) == _companions(link):
                path = first
            else:
                by_path[path] = link
        by_path[path] = replace(by_path[path], names=(*by_path[path].names, name))
    return list(by_path.values())


def _accompanied(found: Found, routed: Listed, paired: Collection[Path]) -> Found:
    """With those of the router's companions that can work with it, and that no other has."""
    projector = routed.projector
    is_free = projector and not found.projector and projector.path not in paired
    if projector and is_free and naming.projects_into(projector, found.model):
        found = replace(found, projector=projector)
    if routed.draft and _can_draft_for(routed.draft, found.model):
        found = replace(found, draft=routed.draft.path)
    return found


def _can_draft_for(draft: GgufFile, model: GgufFile) -> bool:
    """A head reads the model's hidden state, so one of another width stops it from loading."""
    head = draft.header
    if kind_of(head) is Kind.MODEL:
        return True
    widths = head.number("embedding_length"), head.number("embedding_length_out")
    return model.header.number("embedding_length") in widths


def _companions(found: Found) -> list[Path | None]:
    paths = found.projector.path if found.projector else None, found.draft
    return [walking.real(path) if path else None for path in paths]


def _owned(found: Found, place: Path) -> Found:
    path = found.model.path
    revision = revisions.folder_of(path)
    if revision and not place.is_relative_to(revision):
        return replace(found, owner=revisions.any_revision(path), revision=revision.name)
    return replace(found, owner=str(scope_of(place) / path.relative_to(place)))


def _unused(place: Path, seen: Scan, found: Sequence[Found]) -> list[str]:
    """Notes on the companions that no model has got."""
    used = {one.projector.path for one in found if one.projector} | {one.draft for one in found}
    of_a_projector = (
        "it is not clear which model this projector belongs to. "
        "Put the two in a folder of their own"
    )
    of_a_head = (
        f"it is {Kind.DRAFT_HEAD.value}. Put the two in a folder of their own, "
        "and begin its name with mtp-"
    )
    reasons = {projector.path: of_a_projector for projector in seen.projectors}
    reasons |= {head.path: of_a_head for head in seen.heads}
    return [
        f"Skipped {path.relative_to(place)}: {reason}."
        for path, reason in reasons.items()
        if path not in used
    ]
