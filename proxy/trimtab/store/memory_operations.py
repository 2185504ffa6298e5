"""Adding, accepting, dismissing, editing and forgetting a project's memories.

A caller that passes a connection must publish the change, by using `Database.write_and_notify`.
"""

import time
from collections.abc import Container, Iterable
from dataclasses import replace

import sqlalchemy as sql

from trimtab.errors import TrimtabError
from trimtab.memory.conflicts import MergeResult, resolve_conflicts
from trimtab.memory.extraction import build_memory
from trimtab.memory.records import DurableKind, Memory, MemoryOrigin, find_memory
from trimtab.memory.selection import rank_memories
from trimtab.projects import get_project
from trimtab.store.database import Database
from trimtab.store.erasure import clear_memory_references
from trimtab.store.memories import LoadedIndex, load_all_memories, load_durable_memories, load_memory_index, save_memory
from trimtab.types import AccessScope, is_unknown_upstream

MIN_RESTATEMENT_OVERLAP = 0.5  # of a note with a memory, as `rank_memories` measures it


def create_memory(
    scope: str, text: str, kind: DurableKind | None, origin: MemoryOrigin, end_user: str | None = None
) -> Memory:
    """Return an unsaved memory that is dated now."""
    return build_memory(scope, text, kind, origin, time.time(), end_user)


def create_mcp_suggestion(scope: str, text: str, kind: DurableKind | None, upstream: str | None) -> Memory:
    """Return an unsaved suggestion that is restricted to the `upstream` of the MCP client, unless that is None."""
    return replace(
        create_memory(scope, text, kind, "mcp"), state="suggested", upstreams=(upstream,) if upstream else ()
    )


def merge_memory(
    connection: sql.Connection,
    memory: Memory,
    history_hashes: Container[bytes] | None = None,
    *,
    is_revocation: bool = False,
    cached_index: LoadedIndex | None = None,
) -> MergeResult:
    """Store `memory` by the rules of `resolve_conflicts`. A `cached_index` saves reading the project's memories."""
    index = load_memory_index(connection, memory.scope, memory.end_user, cached_index).memory_index
    result = resolve_conflicts(memory, index, history_hashes, is_revocation=is_revocation)
    for changed in filter(None, (*result.superseded, result.memory)):
        save_memory(connection, changed)
    return result


def add_memory(connection: sql.Connection, scope: str, text: str, kind: DurableKind | None) -> str:
    """Save `text` for a person, which also restores a forgotten memory. Return a confirmation message."""
    memory = create_memory(scope, text, kind, "saved")
    return _activate_memory(connection, memory, f"Saved m:{memory.id} in {get_project(scope)}")


def accept_suggestion(connection: sql.Connection, access_scope: AccessScope, reference: str) -> str:
    """Make the memory `reference` active, as of now. Return a confirmation message."""
    memory = find_memory(load_durable_memories(connection, access_scope), reference)
    if memory.state == "retired":
        raise TrimtabError(f"m:{memory.id} only retracts another memory, and cannot be active.")
    accepted = replace(memory, state="current", successor=None, origin=_get_confirmed_origin(memory), time=time.time())
    save_memory(connection, accepted)
    return _activate_memory(connection, accepted, f"Accepted m:{memory.id}")


def dismiss_suggestion(connection: sql.Connection, access_scope: AccessScope, reference: str) -> str:
    """Keep the suggestion `reference` from being made again. Return a confirmation message."""
    memory = find_memory(load_durable_memories(connection, access_scope), reference)
    if memory.state not in ("suggested", "dismissed"):
        raise TrimtabError(f"m:{memory.id} is {memory.status}, not a suggestion. To remove it, forget it.")
    save_memory(connection, replace(memory, state="dismissed"))
    return f"Dismissed m:{memory.id}: {memory.text}"


def edit_memory(connection: sql.Connection, access_scope: AccessScope, reference: str, text: str) -> str:
    """Supersede the memory `reference` by an active one with `text`. Return a confirmation message."""
    old_memory = find_memory(load_durable_memories(connection, access_scope), reference)
    new_memory = replace(
        create_memory(old_memory.scope, text, None, _get_confirmed_origin(old_memory), old_memory.end_user),
        kind=old_memory.kind,
        sources=old_memory.sources,
        upstreams=old_memory.upstreams,
    )
    if old_memory.state == "current":
        save_memory(connection, replace(old_memory, state="superseded", successor=new_memory.id))
    elif old_memory.state == "suggested":
        save_memory(connection, replace(old_memory, state="dismissed"))
    return _activate_memory(connection, new_memory, f"Saved as m:{new_memory.id}")


def _get_confirmed_origin(memory: Memory) -> MemoryOrigin:
    """A confirmed memory stays with its upstreams. If none is known, it is treated like one that a person saved."""
    is_unbound = memory.origin == "mcp" and all(map(is_unknown_upstream, memory.upstreams))
    return "saved" if memory.origin == "saved" or (is_unbound and not memory.end_user) else "confirmed"


def _activate_memory(connection: sql.Connection, memory: Memory, heading: str) -> str:
    superseded = merge_memory(connection, memory).superseded
    return "\n".join([f"{heading}: {memory.text}", *(f"It supersedes m:{old.id}: {old.text}" for old in superseded)])


def forget_memories(database: Database, access_scope: AccessScope, references: Iterable[str]) -> list[Memory]:
    """Erase the memories with the ids in `references`, and every stored copy. An unknown id changes nothing."""
    with database.write_and_notify() as connection:
        forgotten = [_forget_memory(connection, access_scope, reference) for reference in dict.fromkeys(references)]
    database.purge_deleted_pages(shrink=False)
    return forgotten


def _forget_memory(connection: sql.Connection, access_scope: AccessScope, reference: str) -> Memory:
    """Erase the text of one memory, and of the notes that restate it from the same source.

    The id stays as a tombstone, so that the same statement is not extracted again.
    """
    memories = load_all_memories(connection, access_scope)
    target = find_memory((memory for memory in memories if memory.is_readable_in(access_scope)), reference)
    sources = set(target.sources)
    related_notes = [note for note in memories if note.origin == "model" and not sources.isdisjoint(note.sources)]
    restatements = rank_memories(related_notes, target.text, MIN_RESTATEMENT_OVERLAP)
    for memory in dict.fromkeys([target, *restatements]):
        clear_memory_references(connection, memory)
        save_memory(connection, replace(memory, text="", quote=None, state="forgotten"))
    return target
