"""How a new memory changes a project's memories: it may be a duplicate, and an active one may supersede others."""

import re
from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

from trimtab.history.end_users import can_read
from trimtab.memory.index import MemoryIndex
from trimtab.memory.records import Memory, compute_memory_id
from trimtab.memory.reversals import find_retracted_text, is_superseding, list_related_terms

MAX_SOURCE_COUNT = 5  # of a memory that has been stated several times

# Stored ids depend on these two.
_EMPHASIS = re.compile(
    r"\b(?:always|ever|please|actually|from now on|going forward|remember(?: to| that)?|make sure(?: to| you)?"
    r"|you (?:should|must)|the|an?)\b",
    re.IGNORECASE,
)
_DO_NOT = re.compile(r"\b(?:do not|don.?t)\b", re.IGNORECASE)


class MergeResult(NamedTuple):
    """The changes that a new memory causes."""

    memory: Memory | None = None  # the memory to store, if any
    superseded: tuple[Memory, ...] = ()  # existing memories, with their new state and successor


def compute_statement_id(scope: str, text: str, end_user: str | None) -> str:
    """Return the id of a durable memory. Two texts that differ only in emphasis have the same id."""
    namespace = f"{scope}\0{end_user}" if end_user else scope
    return compute_memory_id(namespace, _DO_NOT.sub("never", _EMPHASIS.sub("", text)))


def resolve_conflicts(
    memory: Memory, index: MemoryIndex, history_hashes: Container[bytes] | None = None, *, is_revocation: bool = False
) -> MergeResult:
    """Return the changes that add `memory` to `index`.

    A `memory` in the state `retired` is a retraction, and is stored only if it retracts something. A suggestion
    supersedes nothing, unless it `is_revocation`. An end user changes only memories that they may read, and never one
    that a person saved for all users of an application.

    Pass `history_hashes` for a statement from an old message. It may then supersede only memories from that history,
    so that resuming an old conversation does not revert newer ones.
    """
    duplicate = _find_duplicate(memory, index)
    if duplicate and not memory.is_confirmed and (duplicate.state == "forgotten" or history_hashes is not None):
        return MergeResult()
    conflicts = _find_conflicts(memory, index, duplicate) if memory.state != "suggested" or is_revocation else []
    if memory.state == "suggested" and conflicts:
        memory = replace(memory, state="retired")
    if memory.state == "suggested" and duplicate:
        is_repeated = duplicate.state == "suggested" and not set(memory.sources) <= set(duplicate.sources)
        return MergeResult(_merge_duplicate(duplicate, memory) if is_repeated else None)
    if memory.state == "retired" and not conflicts:
        return MergeResult()
    if history_hashes is not None and not all(old.sources and old.sources[-1] in history_hashes for old in conflicts):
        return MergeResult()
    if duplicate:
        origin = duplicate.origin if duplicate.is_confirmed and memory.origin != "saved" else memory.origin
        memory = _merge_duplicate(
            replace(memory, id=duplicate.id, end_user=duplicate.end_user, origin=origin), duplicate
        )
    return MergeResult(memory, tuple(replace(old, state="superseded", successor=memory.id) for old in conflicts))


def _find_conflicts(memory: Memory, index: MemoryIndex, duplicate: Memory | None) -> list[Memory]:
    candidates = index.find_matches(
        list_related_terms(memory.text),
        lambda other: other is not duplicate and can_read(memory.end_user, other.end_user),
    )
    if memory.state == "retired":
        retracted_text = find_retracted_text(memory.text, [other.text for other in candidates])
        return [other for other in candidates if other.text == retracted_text]
    return [other for other in candidates if is_superseding(memory.text, other.text)]


def _find_duplicate(memory: Memory, index: MemoryIndex) -> Memory | None:
    """Return the memory with the same text. For an extracted `memory`, it may belong to another end user."""
    candidate_ids = [memory.id]
    if not memory.is_confirmed:
        end_users = sorted((user for user in index.end_users if can_read(memory.end_user, user)), key=str)
        candidate_ids += [compute_statement_id(memory.scope, memory.text, end_user) for end_user in end_users]
    return next(filter(None, map(index.memories_by_id.get, candidate_ids)), None)


def _merge_duplicate(memory: Memory, duplicate: Memory) -> Memory:
    """Return `memory` with the sources and upstreams of both, the newer ones last."""
    older, newer = sorted((duplicate, memory), key=lambda each: each.time)
    return replace(
        memory,
        sources=tuple(dict.fromkeys(older.sources + newer.sources))[-MAX_SOURCE_COUNT:],
        upstreams=tuple(dict.fromkeys(older.upstreams + newer.upstreams)),
    )
