"""What is remembered of a model from one of its processes to the next."""

from dataclasses import dataclass, field

from swapper.cache.stats import CacheStats
from swapper.config.types import Config, Model
from swapper.engines import engine_for
from swapper.engines.capabilities import Ability, Capabilities
from swapper.engines.settings import Setting
from swapper.runtime.sizing import Sizing
from swapper.telemetry.log import Tail


@dataclass
class History:
    stats: CacheStats = field(default_factory=CacheStats)
    output: Tail = field(default_factory=Tail)
    capabilities: Capabilities | None = None
    abilities: frozenset[Ability] | None = None  # by its files, if they can be read
    slot_tags: dict[int, frozenset[str]] = field(default_factory=dict)  # set at run time
    settings: list[Setting] = field(default_factory=list)  # that clients have given its server
    is_port_open: bool | None = None  # to anyone, at its latest start
    sizing: Sizing = field(default_factory=Sizing)
    previous_sizing: Sizing | None = None  # to go back to, until the new one has loaded
    resize_failure: str = ""
    identity: str | None = None  # of the snapshots that its latest process could take
    failure: str = ""
    loads: int = 0
    chatted_at: float = 0.0  # when it last answered a request with messages
    has_several_owners: bool = False  # more than one API key has asked for it
    cannot_save: str | None = None  # learned from the server; later starts don't try again
    cannot_mount_ram: bool = False  # its container engine refused the RAM tier's folder
    no_snapshots_reason: str | None = None  # of the latest start, whatever the cause
    doubt: str | None = None  # why its first start may find it without snapshots

    def tags_of(self, model: Model, slot: int) -> frozenset[str]:
        given = (n for n, tag in model.slot_tags.items() if tag.slots is None or slot in tag.slots)
        return self.slot_tags.get(slot, frozenset(given))

    def known_tags(self, model: Model) -> list[str]:
        return sorted(set(model.slot_tags).union(*self.slot_tags.values()))

    def after_a_change(self) -> "History":
        """What still holds for another command."""
        return History(output=self.output, loads=self.loads, slot_tags=self.slot_tags)


def why_no_snapshots(model: Model, history: History, config: Config) -> str | None:
    """Why the model's next start will have no snapshots, if that is known already."""
    if config.why_no_snapshots:
        return config.why_no_snapshots
    if history.stats.never_helps:
        return "restoring them never saved this model any work"
    return history.cannot_save or engine_for(model).why_no_snapshots()
