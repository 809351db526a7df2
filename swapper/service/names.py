"""From the name in a request to what serves it: profile, selector, id, alias, then peer."""

from collections import OrderedDict

from swapper.config.sections import Profile, Selector
from swapper.config.types import Model
from swapper.errors import Refusal, unknown
from swapper.runtime import Runtime
from swapper.scheduling.selectors import Candidate, select

REMEMBERED_CONVERSATIONS = 10_000


class Names:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.profile: str | None = None
        self._last_target: OrderedDict[tuple[str, str], str] = OrderedDict()

    @property
    def pins(self) -> dict[str, str | None]:
        profile = self._runtime.config.profiles.get(self.profile or "")
        return profile.pins if isinstance(profile, Profile) else {}

    def pinned(self, name: str | None) -> str:
        """The name after the default and the active profile. Raises Refusal."""
        name = name or self._runtime.config.default_model
        if not name:
            fix = f"Set `model` to one of: {', '.join(self.listed())}. Or set defaultModel"
            raise Refusal("model_not_found", f"The request names no model. {fix} in the config.")
        if not (target := self.pins.get(name, name)):
            raise self.unknown(name)
        return target

    def listed(self) -> list[str]:
        config = self._runtime.config
        local = {**config.models, **config.selectors}
        names = [name for name in local if not getattr(local[name], "unlisted", False)]
        names += [peer_model.id for peer_model in config.peer_models.values()]
        return [name for name in dict.fromkeys(names) if self.pins.get(name, name)]

    def unknown(self, name: str) -> Refusal:
        return unknown("model", name, self.listed())

    def choose(
        self, name: str, selector: Selector, tag: str | None, conversation: str | None, is_new: bool
    ) -> str:
        """One of the selector's targets. `conversation` is a key that later turns share."""
        runtime = self._runtime
        targets = {n: found for n in selector.targets if (found := runtime.config.destination(n))}
        if not targets:  # their files have gone
            raise self.unknown(selector.targets[0])
        if tag is not None:
            local = {n: found for n, found in targets.items() if isinstance(found, Model)}
            tags = {n: runtime.view.model(found.id).tags() for n, found in local.items()}
            targets = {n: found for n, found in local.items() if tag in tags[n]}
            if not targets:
                raise unknown("tag", tag, sorted({t for found in tags.values() for t in found}))
        candidates = [self._candidate(n, found.id) for n, found in targets.items()]
        last = self._last_target.pop((name, conversation or ""), None)
        spillover = selector.settings.spillover
        chosen = select(selector.strategy, spillover, candidates, None if is_new else last)
        if conversation:
            self._last_target[name, conversation] = chosen
            if len(self._last_target) > REMEMBERED_CONVERSATIONS:
                self._last_target.popitem(last=False)
        return chosen

    def _candidate(self, name: str, id: str) -> Candidate:
        model = self._runtime.view.model(id)
        if model.is_leaving or model.state not in ("ready", "starting"):
            return Candidate(name, "cold", model.open_calls)
        return Candidate(name, "ready" if model.state == "ready" else "starting", model.open_calls)
