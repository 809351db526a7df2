"""From the name in a request to what serves it: profile, selector, id, alias, then peer."""

import re
from collections import OrderedDict
from collections.abc import Collection, Set
from fnmatch import fnmatchcase
from itertools import chain

from swapper.config.sections import Profile, Selector
from swapper.config.types import WARM, Model, PeerModel, is_pattern
from swapper.errors import Refusal, quote, unknown
from swapper.models.pulled import split_name
from swapper.runtime import Runtime
from swapper.scheduling.selectors import Candidate, Shortfall, fittest, select, warmest
from swapper.service.callers import Caller

REMEMBERED_CONVERSATIONS = 10_000
_OLLAMAS_OWN_PARTS = re.compile(r"^((registry\.ollama\.ai|ollama\.com)/)?(library/)?|:local$", re.I)


class Names:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.profile = runtime.config.first_profile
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

    def unknown(self, name: str, elsewhere: Collection[str] = ()) -> Refusal:
        unusable = self._runtime.config.unusable
        if reason := unusable.get(name) or unusable.get(f"{name}:latest"):
            what = f"{quote(name)} can't be served"
            for_users = f"{what}. An admin can see why in the status."
            return Refusal("model_not_found", f"{what}: {reason}.", for_users=for_users)
        peer, _, model = name.partition("/")
        if model and self._runtime.config.peer_lists.get(peer) == ():
            message = f"{quote(name)} is not known, as no model has been found on its peer."
            return Refusal("model_not_found", f"{message} /api/peers tells why.", for_users=message)
        return unknown(
            "model", name, sorted({*self.listed(), *elsewhere}) if elsewhere else self.listed()
        )

    def may_use(self, caller: Caller, name: str) -> bool:
        """A name that the key lists, or one that leads only to models that it lists."""
        if (listed := caller.models) is None or name in listed:
            return True
        find = self._runtime.config.destination
        ids = (found.id if (found := find(target)) else target for target in self.targets(name))
        return all(self._is_among(id, listed, listed) for id in ids)

    def may_reach(self, caller: Caller, id: str) -> bool:
        """Whether a name that the key lists leads to this model. No profile renames `id`."""
        if caller.models is None:
            return True
        names = {*caller.models, *(t for name in caller.models for t in self.targets(name))}
        return id in names or self._is_among(id, names, caller.models)

    def _is_among(self, id: str, names: Collection[str], patterns: Collection[str]) -> bool:
        found = (self._runtime.config.destination(name, patterns=False) for name in names)
        is_named = any(model.id == id for model in found if model)
        return is_named or any(fnmatchcase(id, pattern) for pattern in patterns)

    def check(self, caller: Caller, name: str, *, is_id: bool = False) -> None:
        """Raises Refusal, which doesn't tell whether there is such a model."""
        if not (self.may_reach if is_id else self.may_use)(caller, name):
            raise Refusal(
                "not_allowed", f"This key may not use {quote(name)}. {self.choices(caller)}"
            )

    def choices(self, caller: Caller) -> str:
        exact = (name for name in caller.models or () if not is_pattern(name))
        names = dict.fromkeys([*exact, *(n for n in self.listed() if self.may_use(caller, n))])
        return f"Use one of: {', '.join(names)}." if names else "It has no models."

    def as_in_ollama(self, name: str) -> str:
        """There a name has any case, `:latest` is no tag, and hf.co/ leads a repository's."""
        config = self._runtime.config
        known = (
            *self.pins,
            *config.selectors,
            *config.models,
            *config.aliases,
            *config.peer_models,
            *config.unusable,  # or a lost file's name would lead to one that is spelled like it
        )
        plain = ":".join(filter(None, split_name(name)))
        short = _OLLAMAS_OWN_PARTS.sub("", name)
        wanted = (name, plain, f"{plain}:latest", short, short.removesuffix(":latest"))
        folded = {other.lower(): other for other in reversed(known)}
        exact = (other for other in wanted if other in known)
        return next(chain(exact, filter(None, (folded.get(w.lower()) for w in wanted))), plain)

    def choose(
        self,
        name: str,
        selector: Selector,
        tag: str | None,
        conversation: str | None,
        is_new: bool,
        demands: Set[str],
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
        if selector.strategy != "pin":
            lacks = {n: self._shortfall(found, demands) for n, found in targets.items()}
            least = min(lacks.values())
            targets = {n: found for n, found in targets.items() if lacks[n] == least}
        last = self._last_target.pop((name, conversation or ""), None)
        if is_new:
            last = None
        if selector.strategy == "fit":
            chosen = self._fittest(name, selector, targets, last)
        else:
            candidates = [self._candidate(n, found.id) for n, found in targets.items()]
            chosen = select(selector.strategy, selector.settings.spillover, candidates, last)
        if conversation:
            self._last_target[name, conversation] = chosen
            if len(self._last_target) > REMEMBERED_CONVERSATIONS:
                self._last_target.popitem(last=False)
        return chosen

    def _fittest(
        self, name: str, selector: Selector, targets: dict[str, Model | PeerModel], last: str | None
    ) -> str:
        """Raises Refusal if each target would unload a model, and the selector forbids that."""
        view = self._runtime.view
        local = {n: found.id for n, found in targets.items() if isinstance(found, Model)}
        found = {target: view.model(id).evict_costs() for target, id in local.items()}
        costs = {
            target: of_victims for target, of_victims in found.items() if of_victims is not None
        }
        if not costs or view.is_paused:  # the request is then refused with the true reason
            return next(iter(targets))
        if selector.settings.no_evict and all(costs.values()):
            cause = f"Each target of {quote(name)} would unload a model, which `no_evict` forbids"
            fix = "Try again later, or ask for a target by its own name"
            raise Refusal("no_room", f"{cause}. {fix}.", retry_after=1)
        return fittest([self._candidate(n, local[n]) for n in costs], costs, last)

    def targets(self, name: str) -> tuple[str, ...]:
        """The models that may serve a listed name."""
        name = self.pins.get(name) or name
        if selector := self._runtime.config.selectors.get(name):
            return selector.targets[:1] if selector.strategy == "pin" else selector.targets
        return (name,)

    def warmest(
        self, preferred: str, tokens: int, caller: Caller, demands: Set[str] = frozenset()
    ) -> str:
        """A chat model that can take the request and needs no swap, else the preferred one."""
        config = self._runtime.config
        view = self._runtime.view
        if not preferred and config.preferred_by_warm(config.default_model) is None:
            preferred = config.default_model if config.find(config.default_model) else ""
            preferred = preferred if self.may_reach(caller, preferred) else ""
        first = config.destination(preferred) if preferred else None
        if preferred and not first:  # a new file or another node's model, or else a mistake
            return preferred
        if isinstance(first, Model) and view.model(first.id).kind() not in ("chat", None):
            return preferred  # no other model gives its vectors or its scores

        own = (name for name in self.listed() if name in config.models)
        models = (view.model(name) for name in own if self.may_reach(caller, name))
        able = [m for m in models if m.kind() == "chat" and (m.context() or tokens) >= tokens]
        able.sort(key=lambda model: -model.chatted_at)
        lacks = {model.name: Shortfall.of(demands, model.abilities() or set()) for model in able}
        others = [self._candidate(model.name, model.name) for model in able]
        candidates = [other for other in others if lacks[other.name] == Shortfall()]
        if first:
            warm = [other for other in others if other.warmth != "cold"]
            least = min((lacks[other.name] for other in warm), default=Shortfall())
            room = view.model(first.id).context() if isinstance(first, Model) else None
            is_too_small = (room or tokens) < tokens
            is_outdone = least < self._shortfall(first, demands)
            if warm and (is_outdone or (is_too_small and least == Shortfall())):
                candidates = [other for other in warm if lacks[other.name] == least]
            else:
                candidates = [self._candidate(preferred, first.id), *candidates]
        if not candidates:
            with_what = f" with {' and '.join(sorted(demands))} in it" if demands else ""
            cause = f"No model is known to answer a chat of this length{with_what}"
            raise Refusal("model_not_found", f"{cause}. Name one, as in `{WARM}:NAME`.")
        return warmest(candidates)

    def _shortfall(self, target: Model | PeerModel, demands: Set[str]) -> Shortfall:
        """A model is taken to lack nothing where nothing tells what it can take."""
        if not demands or isinstance(target, PeerModel):
            return Shortfall()
        abilities = self._runtime.view.model(target.id).abilities()
        return Shortfall() if abilities is None else Shortfall.of(demands, abilities)

    def _candidate(self, name: str, id: str) -> Candidate:
        model = self._runtime.view.model(id)
        if model.is_leaving or model.state not in ("ready", "starting"):
            return Candidate(name, "cold", model.open_calls)
        return Candidate(name, "ready" if model.state == "ready" else "starting", model.open_calls)
