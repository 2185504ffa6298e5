"""Applies today's rule for active memories to those that an older Trimtab stored or exported. Nothing is deleted."""

from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sql

from trimtab.memory.authorship import extract_person_text
from trimtab.memory.extraction import extract_statements
from trimtab.memory.records import Memory, MemoryState, sanitize_text
from trimtab.memory.reversals import find_retracted_text, is_superseding
from trimtab.memory.wording import Verdict
from trimtab.store.archive import load_message_rows, load_prefix_hashes
from trimtab.store.archived_items import parse_archived_item
from trimtab.store.database import Database
from trimtab.store.memories import load_durable_memories, save_memory
from trimtab.store.schema import memories as memories_table
from trimtab.types import AccessScope

MAX_PRECEDING_MESSAGES = 4  # in which the response that a source message answers is looked for


def upgrade_memories(database: Database) -> None:
    """Review the rows that have no revision. A replica of an older version may add more during a rolling upgrade."""
    is_unreviewed = memories_table.c.revision.is_(None)
    with database.write_and_notify() as connection:
        rows = connection.execute(sql.select(*memories_table.c["id", "scope"]).where(is_unreviewed)).all()
        old_ids = {row.id for row in rows}
        for scope in {row.scope for row in rows}:
            memories = load_durable_memories(connection, AccessScope(scope))
            old_memories = [memory for memory in memories if not old_ids.isdisjoint((memory.id, memory.successor))]
            for memory in review_old_memories(connection, old_memories):
                save_memory(connection, memory)
        connection.execute(memories_table.update().where(is_unreviewed).values(revision=0))


def review_old_memories(connection: sql.Connection, memories: Sequence[Memory]) -> list[Memory]:
    """Return `memories` with the states that they would get today.

    One that was superseded without a clear reversal becomes a suggestion, since the user may have come to rely on
    its absence.
    """
    memories_by_id = {memory.id: memory for memory in memories}
    reviewed = {memory.id: _review_memory(connection, memory) for memory in memories}
    for memory in memories:
        successor = memories_by_id.get(memory.successor or "")
        if memory.state != "superseded" or successor is None:
            continue
        if _is_edit(successor, memory):
            reviewed[successor.id] = replace(successor, origin="saved" if successor.origin == "saved" else "confirmed")
        elif not _is_clear_reversal(connection, successor, memory):
            state: MemoryState = "suggested" if _is_from_person(connection, memory) else "dismissed"
            reviewed[memory.id] = replace(reviewed[memory.id], state=state, successor=None)
    return list(reviewed.values())


def _review_memory(connection: sql.Connection, memory: Memory) -> Memory:
    if memory.state not in ("current", "retired") or memory.is_confirmed:
        return memory
    if not _is_from_person(connection, memory):
        return replace(memory, state="dismissed")
    is_rule = memory.origin == "said" and "rule" in _collect_verdicts(connection, memory)
    return memory if is_rule or memory.state == "retired" else replace(memory, state="suggested")


def _is_edit(successor: Memory, memory: Memory) -> bool:
    """An edit copied the sources of the old memory, and was made later than any statement in them."""
    return bool(memory.sources) and successor.sources == memory.sources and successor.time - memory.time > 1


def _is_clear_reversal(connection: sql.Connection, successor: Memory, memory: Memory) -> bool:
    if successor.state == "forgotten" or successor.origin == "saved":  # a person has seen what it superseded
        return True
    if successor.origin == "mcp" or _collect_verdicts(connection, successor) <= {"suggestion"}:
        return False
    if successor.state == "retired":
        return find_retracted_text(successor.text, [memory.text]) is not None
    return is_superseding(successor.text, memory.text)


def _is_from_person(connection: sql.Connection, memory: Memory) -> bool:
    """Return False if every source of `memory` is archived, and has its text only where no person typed it."""
    return any(_load_typed_texts(connection, memory))


def _collect_verdicts(connection: sql.Connection, memory: Memory) -> set[Verdict]:
    """Return the verdicts that the sentence of `memory` gets today, in the messages that it came from."""
    return {
        verdict
        for typed_text in _load_typed_texts(connection, memory)
        for verdict, sentence in extract_statements(typed_text)
        if typed_text == memory.text or memory.text in sanitize_text(sentence) or sanitize_text(sentence) in memory.text
    }


def _load_typed_texts(connection: sql.Connection, memory: Memory) -> list[str]:
    return [_load_typed_text(connection, memory.text, source) for source in memory.sources] or [memory.text]


def _load_typed_text(connection: sql.Connection, text: str, source: bytes) -> str:
    """Return what a person typed in `source` if it includes `text`. Return `text` itself if the archive lacks it."""
    prefix_hashes = load_prefix_hashes(connection, source)
    prefix_hashes = list(dict.fromkeys(prefix_hashes[:1] + prefix_hashes[-MAX_PRECEDING_MESSAGES - 1 :]))
    rows = load_message_rows(connection, prefix_hashes)
    if source not in rows:
        return text
    items = [parse_archived_item(rows[prefix_hash]) for prefix_hash in prefix_hashes if prefix_hash in rows]
    person_text = extract_person_text(items, len(items) - 1)
    if text in sanitize_text(person_text):
        return person_text
    return "" if text in sanitize_text(items[-1].message_text) else text
