from dataclasses import replace

from tests.support.memories import make_index, make_memory
from trimtab.memory.conflicts import MergeResult, resolve_conflicts

TABS = make_memory("Always use tabs for indentation.", sources=(b"tabs",))
SPACES = make_memory("From now on, use spaces for indentation.", sources=(b"spaces",))


def test_superseded_memory_names_its_successor():
    expected = replace(TABS, state="superseded", successor=SPACES.id)
    assert resolve_conflicts(SPACES, make_index(TABS)) == MergeResult(SPACES, (expected,))


def test_duplicate_keeps_its_id_and_adds_a_source():
    duplicate = make_memory("Remember to always use tabs for indentation.", sources=(b"again",))
    result = resolve_conflicts(duplicate, make_index(TABS))
    assert (result.memory.id, result.memory.sources, result.superseded) == (TABS.id, (b"tabs", b"again"), ())


def test_forgotten_memory_is_restored_only_by_saving():
    forgotten = replace(TABS, text="", state="forgotten")
    assert resolve_conflicts(TABS, make_index(forgotten)) == MergeResult()
    assert resolve_conflicts(replace(TABS, origin="saved"), make_index(forgotten)).memory.state == "current"


def test_old_statement_supersedes_only_memories_from_its_own_history():
    assert resolve_conflicts(SPACES, make_index(TABS), history_hashes={b"spaces"}) == MergeResult()
    assert resolve_conflicts(SPACES, make_index(TABS), history_hashes={b"spaces", b"tabs"}).superseded


def test_retraction_is_stored_only_if_it_matches_one_memory():
    retraction = make_memory("Forget the rule about tabs.", state="retired")
    assert [memory.id for memory in resolve_conflicts(retraction, make_index(TABS)).superseded] == [TABS.id]
    assert resolve_conflicts(retraction, make_index(SPACES)) == MergeResult()
    assert (
        resolve_conflicts(retraction, make_index(TABS, make_memory("Always use tabs in Makefiles."))) == MergeResult()
    )


def test_end_user_does_not_supersede_the_memory_of_another():
    existing = make_memory(TABS.text, end_user="user:a")
    assert resolve_conflicts(make_memory(SPACES.text, end_user="user:b"), make_index(existing)).superseded == ()


def test_suggestion_changes_no_active_memory():
    for text in (SPACES.text, "Use tabs for indentation."):
        suggestion = make_memory(text, state="suggested")
        result = resolve_conflicts(suggestion, make_index(TABS))
        assert result in (MergeResult(), MergeResult(suggestion))


def test_repetition_never_activates_a_suggestion_but_a_plain_statement_does():
    suggestion = make_memory("Use tabs for indentation.", state="suggested", sources=(b"first",))
    repeated = resolve_conflicts(replace(suggestion, sources=(b"second",)), make_index(suggestion)).memory
    assert (repeated.state, len(repeated.sources)) == ("suggested", 2)
    dismissed = replace(suggestion, state="dismissed")
    assert resolve_conflicts(suggestion, make_index(dismissed)) == MergeResult()
    assert resolve_conflicts(TABS, make_index(dismissed)).memory.state == "current"
