"""Exporting a project's memories as JSON, and importing them."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import MAXYEAR, UTC, datetime
from typing import Annotated, Literal, NamedTuple, cast

import msgspec
import sqlalchemy as sql
from msgspec import Meta

from trimtab.errors import TrimtabError
from trimtab.memory.records import MAX_MEMORY_LENGTH, DurableKind, Memory, sanitize_text
from trimtab.store.memories import load_durable_memories, save_memory
from trimtab.store.memory_operations import create_mcp_suggestion, create_memory
from trimtab.store.memory_upgrade import review_old_memories
from trimtab.types import AccessScope

MAX_IMPORT_BYTES = 32 << 20
EPOCH_YEAR = 1970

type _ExportedOrigin = Literal["said", "saved", "confirmed", "mcp", "summary"]
type _ExportedState = Literal["current", "suggested", "dismissed", "superseded", "retired"]
type _Text = Annotated[str, Meta(max_length=MAX_MEMORY_LENGTH)]


class ImportCounts(NamedTuple):
    added_count: int
    suggested_count: int  # of those that were added
    skipped_count: int  # memories that the project already had, or had forgotten


class _ExportEntry(msgspec.Struct, forbid_unknown_fields=True):
    text: _Text
    kind: DurableKind | None = None
    id: str | None = None
    time: datetime | None = None
    origin: _ExportedOrigin = "saved"
    state: _ExportedState = "current"
    successor: str | None = None
    sources: tuple[Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")], ...] = ()
    upstreams: tuple[Annotated[str, Meta(pattern=r"^[!-~]+\Z")], ...] = ()
    end_user: Annotated[str, Meta(pattern=r"^[a-z]+:[0-9a-f]{16}\Z")] | msgspec.UnsetType = msgspec.UNSET
    quote: _Text | msgspec.UnsetType = msgspec.UNSET


class _ExportFile(msgspec.Struct, forbid_unknown_fields=True):
    memories: list[_ExportEntry]
    version: Literal[1, 2] = 1  # version 1 had no suggestions


def export_memories(connection: sql.Connection, access_scope: AccessScope) -> str:
    """Return the durable memories that are readable in `access_scope`, as a JSON document."""
    entries = [
        _build_export_entry(memory)
        for memory in load_durable_memories(connection, access_scope)
        if memory.state != "forgotten" and memory.is_readable_in(access_scope)
    ]
    return msgspec.json.format(msgspec.json.encode(_ExportFile(entries, version=2))).decode()


def import_memories(connection: sql.Connection, scope: str, document: str) -> ImportCounts:
    """Add the memories of the JSON `document` to `scope`. An invalid document adds none."""
    export = _parse_export_file(document)
    entries = export.memories
    memories = [create_memory(scope, entry.text, entry.kind, entry.origin, entry.end_user or None) for entry in entries]
    # An id depends on the scope, so references between entries need translating.
    new_ids = {entry.id: memory.id for entry, memory in zip(entries, memories, strict=True) if entry.id}
    memories_by_id: dict[str, Memory] = {}
    for entry, memory in zip(entries, memories, strict=True):
        imported = replace(
            memory,
            time=_get_import_time(entry.time, now=memory.time),
            sources=tuple(map(bytes.fromhex, entry.sources)),
            upstreams=entry.upstreams,
            state=entry.state,
            successor=new_ids.get(entry.successor or ""),
            quote=sanitize_text(entry.quote) if entry.quote else None,
        )
        memories_by_id.setdefault(memory.id, imported)
    memories = list(memories_by_id.values())
    if export.version == 1:
        memories = review_old_memories(connection, memories)
    return _add_missing_memories(connection, scope, memories, len(entries))


def import_mcp_suggestions(connection: sql.Connection, scope: str, document: str, upstream: str | None) -> ImportCounts:
    """Suggest the active and suggested memories of `document`. Only their texts and kinds are taken from it."""
    entries = _parse_export_file(document).memories
    suggestions = [
        create_mcp_suggestion(scope, entry.text, entry.kind, upstream)
        for entry in entries
        if entry.state in ("current", "suggested")
    ]
    return _add_missing_memories(connection, scope, suggestions, len(entries))


def _add_missing_memories(
    connection: sql.Connection, scope: str, memories: Iterable[Memory], entry_count: int
) -> ImportCounts:
    stored_ids = {memory.id for memory in load_durable_memories(connection, AccessScope(scope))}
    added = {memory.id: memory for memory in memories if memory.id not in stored_ids}.values()
    for memory in added:
        save_memory(connection, memory)
    return ImportCounts(len(added), sum(memory.state == "suggested" for memory in added), entry_count - len(added))


def _build_export_entry(memory: Memory) -> _ExportEntry:
    return _ExportEntry(
        text=memory.text,
        kind=cast(DurableKind, memory.kind),
        id=memory.id,
        time=datetime.fromtimestamp(memory.time, UTC),
        origin=cast(_ExportedOrigin, memory.origin),
        state=cast(_ExportedState, memory.state),
        successor=memory.successor,
        sources=tuple(prefix_hash.hex() for prefix_hash in memory.sources),
        upstreams=memory.upstreams,
        end_user=memory.end_user or msgspec.UNSET,
        quote=memory.quote or msgspec.UNSET,
    )


def _parse_export_file(document: str) -> _ExportFile:
    try:
        export = msgspec.json.decode(document.encode(errors="replace"), type=_ExportFile)
    except (msgspec.DecodeError, RecursionError) as error:
        raise TrimtabError(
            f"The input is not a file that `trimtab memory export` writes: {error}. Nothing was imported."
        ) from error
    for number, entry in enumerate(export.memories, 1):
        if not sanitize_text(entry.text):
            raise TrimtabError(f"Memory number {number} has no text. Nothing was imported.")
    return export


def _get_import_time(exported_time: datetime | None, now: float) -> float:
    """Return `exported_time` as Unix seconds, or `now` if it is missing, in the future or out of range."""
    if exported_time and EPOCH_YEAR < exported_time.year < MAXYEAR:  # `timestamp` can overflow at either end
        return min(exported_time.timestamp(), now)
    return now
