"""Which tenant of a snapshot root a swapper is."""

import pytest

from swapper.cache.snapshots.tenancy import Tenancy
from swapper.cache.snapshots.tenants import Note, Tenant, is_twin, own_among

ME = Note("/new.yaml", ":1", "text")
LIKE, EDITED, UNLIKE = Note("/a", ":2", "text"), Note("/a", ":1", "more"), Note("/a", ":2", "more")
GONE = {"is_config_gone": True}
OUR_MODELS = {"has_only_our_models": True}
CASES = {  # its note, what is found of it, whether this swapper becomes it
    "the same config, edited and elsewhere": (UNLIKE, {"has_this_config": True}, True),
    "the same config, still running": (ME, {"has_this_config": True, "is_running": True}, False),
    "a copy of a config that is still there": (LIKE, {"has_run_here": True}, False),
    "moved": (LIKE, GONE, True),
    "moved and edited": (UNLIKE, GONE | OUR_MODELS | {"has_run_here": True}, True),
    "away, with only the address in common": (EDITED, GONE | {"has_run_here": True}, False),
    "away, with one of several commands in common": (
        EDITED,
        GONE | {"has_run_here": True, "commands": frozenset("kl")},
        False,
    ),
    "deleted, and nothing like this": (UNLIKE, GONE | {"has_run_here": True}, False),
    "in another container": (EDITED, GONE | OUR_MODELS | {"commands": frozenset("k")}, False),
    "before its first config": (EDITED, OUR_MODELS | {"had_no_config": True}, True),
    "with no config, and other models": (EDITED, {"had_no_config": True}, False),
    "with no config, at another address": (UNLIKE, OUR_MODELS | {"had_no_config": True}, False),
}


@pytest.mark.parametrize(("note", "found", "is_own"), CASES.values(), ids=CASES)
def test_who_a_swapper_was(note, found, is_own):
    assert (own_among([Tenant("id", note, **found)], ME, {"k"}) is not None) == is_own


def test_a_config_at_the_same_path_in_another_container_is_no_twin():
    assert is_twin(Tenant("id", LIKE, has_this_config=True), ME)
    assert not is_twin(Tenant("id", EDITED, has_this_config=True), ME)


def test_two_runs_of_one_config_each_get_their_place_back(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))

    def ids(*addresses):
        running = {address: Tenancy(tmp_path) for address in addresses}
        for address, tenancy in running.items():
            tenancy.describe("/etc/swapper/config.yaml", address, 60.0, {})
            tenancy.hold()
        for tenancy in running.values():
            tenancy.release()
        return {address: tenancy.id for address, tenancy in running.items()}

    first = ids(":1", ":2")
    assert (len(set(first.values())), ids(":2", ":1")) == (2, first)


def test_a_tenants_note_version_1(tmp_path):
    note = '{"config":"/etc/a.yaml","address":":1","content":"ab","ttl":60.0,"version":1}'
    (tmp_path / "0123abcd.tenant").write_text(note)
    (tmp_path / "0123456789abcdef-0123abcd").mkdir()
    (tenant,) = Tenancy(tmp_path).tenants_of(tmp_path)
    assert (tenant.note, tenant.commands) == (
        Note("/etc/a.yaml", ":1", "ab", 60),
        {"0123456789abcdef"},
    )
