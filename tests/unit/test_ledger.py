"""The ledger of what a cluster has forgotten stays small, and fails on the side of forgetting."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swapper.cluster import ledger
from swapper.cluster.ledger import EVERYTHING, Subject

ANN, BOB = 1, 2


def test_version_1():
    stored = b'{"version":1,"notes":[[1,-1,5.5],[1,7,9.0]]}'
    notes = ledger.decode(stored)
    assert [ledger.forgotten_at(notes, ANN, names) for names in ([], [3, 7])] == [5.5, 9]
    assert ledger.encode(notes) == stored
    with pytest.raises(ValueError, match="version 2"):
        ledger.decode(b'{"version":2}')


def test_a_flood_of_notes_costs_no_other_key_and_no_node_that_kept_up(monkeypatch):
    monkeypatch.setattr(ledger, "MOST_NOTES", 5)
    away = notes = {Subject(BOB, 7): 1.0}
    for number in range(10, 30):
        note = {Subject(ANN, number): float(number)}
        before, notes = notes, ledger.merged(notes, note)
        assert ledger.news(notes, before) == note
    assert (len(notes), notes[Subject(BOB, 7)]) == (5, 1)
    missed = ledger.news(notes, away)
    assert missed[Subject(ANN, EVERYTHING)] == 26
    assert all(ledger.forgotten_at(missed, ANN, [name]) >= name for name in range(10, 30))
    assert ledger.forgotten_at(missed, BOB, [8]) < 0


SUBJECTS = st.builds(Subject, st.integers(0, 2), st.integers(EVERYTHING, 5))
LEDGERS = st.dictionaries(SUBJECTS, st.integers(1, 50).map(float))


@given(LEDGERS, LEDGERS)
def test_two_nodes_agree_and_lose_no_note(ours, theirs):
    both = ledger.merged(ours, theirs)
    assert both == ledger.merged(theirs, ours) == ledger.merged(both, ours)
    for subject, at in [*ours.items(), *theirs.items()]:
        assert ledger.forgotten_at(both, subject.owner, [subject.name]) >= at
