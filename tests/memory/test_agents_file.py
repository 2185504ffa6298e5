import pytest

from tests.support.memories import make_memory
from trimtab.errors import TrimtabError
from trimtab.memory.agents_file import END_MARKER, START_MARKER, update_agents_file

TABS, RUFF = "Always use tabs.", "Always run ruff."


@pytest.mark.parametrize(
    ("content", "newline"),
    [("", "\n"), ("# Notes", "\n"), ("\ufeff# Notes\r\n\r\nMine.  \r\n", "\r\n"), ("a\x0cb\u2028c\n\n\n", "\n")],
)
def test_section_is_appended_once_and_the_rest_stays_exact(content, newline):
    memories = [make_memory(TABS), make_memory("Use sudo.", state="suggested"), make_memory("Call me Al.", "user:a")]
    update = update_agents_file(content, memories)
    assert update.content.startswith(content)
    assert update.content.endswith(f"{newline}- {TABS}{newline}{END_MARKER}{newline}")
    assert update.added_texts == [TABS]
    assert update_agents_file(update.content, memories) == (update.content, [], [])


def test_only_ended_memories_leave_the_section():
    content = update_agents_file("", [make_memory(TABS), make_memory(RUFF)]).content
    own_lines = f"- {TABS} Except in YAML.\nMy paragraph.\n"
    content = content.replace(END_MARKER, own_lines + END_MARKER) + f"- {RUFF}\n"
    memories = [make_memory(TABS, state="superseded"), make_memory(RUFF, state="forgotten"), make_memory("Be brief.")]
    update = update_agents_file(content, memories)
    assert update.removed_texts == [TABS, RUFF]
    assert update.content.endswith(f"\n\n{own_lines}- Be brief.\n{END_MARKER}\n- {RUFF}\n")


def test_memory_that_the_user_has_moved_is_not_added_again():
    assert update_agents_file(f"* {TABS}\n", [make_memory(TABS)]).content == f"* {TABS}\n"


@pytest.mark.parametrize(
    "content", [START_MARKER, f"{END_MARKER}\n{START_MARKER}", f"{START_MARKER}\n{END_MARKER}\n" * 2]
)
def test_damaged_markers_are_rejected(content):
    with pytest.raises(TrimtabError, match="once each"):
        update_agents_file(content, [make_memory(TABS)])
