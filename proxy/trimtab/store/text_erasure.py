"""Erasure of one text, such as a secret, from every row of the store."""

import contextlib
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator
from compression import zstd
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sql

from trimtab.errors import TrimtabError
from trimtab.handles import format_handle
from trimtab.sequences import split_into_chunks
from trimtab.store import schema
from trimtab.store.checkpoints import decode_injection, decode_plan, encode_injection, encode_plan
from trimtab.store.cost_parts import delete_tool_costs
from trimtab.store.database import MAX_BATCH_SIZE, Database
from trimtab.store.maintenance import list_backups, read_pages
from trimtab.store.memories import compute_next_revision, load_episodes, save_episodes
from trimtab.store.schema import entries, links, memories, topics, vectors
from trimtab.store.sqlite import connect_read_only
from trimtab.store.tombstones import mask_injection, mask_message, mask_plan, save_erased_text
from trimtab.text.masking import (
    MAX_ERASED_LENGTH,
    MIN_ERASED_LENGTH,
    Masker,
    create_fragment_masker,
    create_masker,
    list_escaped_forms,
)
from trimtab.types import AccessScope

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


@dataclass(frozen=True)
class ErasureReport:
    counts: Counter[str]  # the number of changed rows of each kind
    matching_backups: list[Path]
    unreadable_backups: list[Path]


class _TextMatcher:
    """Finds and masks `text` in stored bodies. A `mask_*_body` method returns `body` itself if nothing matches."""

    def __init__(self, text: str) -> None:
        escaped_forms = list_escaped_forms(text)
        self.text = text
        self.mask_whole_text = create_masker(escaped_forms)
        self._mask_fragments = create_fragment_masker(text)  # an excerpt may hold only a part of the text
        self._encoded_forms = {nested.encode() for form in escaped_forms for nested in list_escaped_forms(form)}

    def is_in(self, data: bytes) -> bool:
        """Return whether decompressed `data` holds the whole text. Only JSON with unicode escapes has to be parsed."""
        if any(form in data for form in self._encoded_forms):
            return True
        if not data.startswith(b"{") or b"\\u" not in data:
            return False
        with contextlib.suppress(ValueError):
            return mask_message(data, self.mask_whole_text) != data
        return False

    def mask_message_body(self, body: bytes) -> bytes:
        raw = zstd.decompress(body)
        masked = mask_message(raw, self.mask_whole_text) if self.is_in(raw) else raw
        return body if masked == raw else zstd.compress(masked)

    def mask_plan_body(self, body: bytes) -> bytes:
        plan = decode_plan(body)
        masked = mask_plan(plan, self._mask_fragments)
        return body if masked == plan else encode_plan(masked)

    def mask_injection_body(self, body: bytes) -> bytes:
        injection = decode_injection(body)
        masked = mask_injection(injection, self._mask_fragments)
        return body if masked == injection else encode_injection(masked)

    def mask_command_body(self, body: bytes) -> bytes:
        return self._mask_fragments(body.decode()).encode()


def erase_text(database: Database, text: str) -> ErasureReport:
    """Mask `text` in every row, and in all future writes. It is safe to repeat after a failure."""
    if database.owner:
        raise TrimtabError("Only the admin may erase a text, since that changes the data of every owner.")
    text = text.strip()
    if not MIN_ERASED_LENGTH <= len(text) <= MAX_ERASED_LENGTH:
        raise TrimtabError(
            f"The text to erase must have {MIN_ERASED_LENGTH} to {MAX_ERASED_LENGTH:,} characters, got {len(text):,}."
        )
    matcher = _TextMatcher(text)
    with database.write_maintenance() as connection:
        save_erased_text(connection, text)
        connection.execute(schema.replies.delete())  # only a cache, and a stream holds the text in fragments
    message_ids = _rewrite_bodies(database, schema.messages, matcher.mask_message_body)
    counts = Counter({"messages": len(message_ids)})
    counts["responses"] = len(_rewrite_bodies(database, schema.chained_responses, matcher.mask_message_body))
    counts["trims"] = len(_rewrite_bodies(database, schema.plans, matcher.mask_plan_body))
    counts["injections"] = len(_rewrite_bodies(database, schema.additions, matcher.mask_injection_body))
    counts["pending commands"] = len(_rewrite_bodies(database, schema.orders, matcher.mask_command_body))
    with database.write_and_notify() as connection:
        masked_hashes = _reset_index_entries(connection, message_ids)
        counts["memories"] = _mask_memories(connection, matcher, masked_hashes)
        delete_tool_costs(connection, text)
        counts["topics"] = _mask_topics(connection, matcher.mask_whole_text, masked_hashes)
    database.purge_deleted_pages(shrink=True)
    nonzero_counts = +counts
    return ErasureReport(nonzero_counts, *_search_backups(database, matcher))


def _rewrite_bodies(database: Database, table: sql.Table, rewrite: Callable[[bytes], bytes]) -> list[Any]:
    """Return the ids of the rows that `rewrite` changed. Each page has its own transaction, so calls wait briefly."""
    changed_ids = []
    update = table.update().where(table.c.id == sql.bindparam("row_id"))
    with database.read() as reader:
        for rows in read_pages(reader, table):
            changes = [
                {"row_id": row["id"], "body": body} for row in rows if (body := rewrite(row["body"])) != row["body"]
            ]
            if changes:
                with database.write_maintenance() as writer:
                    writer.execute(update, changes)
                changed_ids += [change["row_id"] for change in changes]
    return changed_ids


def _reset_index_entries(connection: sql.Connection, message_ids: list[bytes]) -> set[bytes]:
    """Mark the messages as unindexed, so that their masked text is indexed. Return their prefix hashes."""
    prefix_hashes: set[bytes] = set()
    for batch in split_into_chunks(message_ids, MAX_BATCH_SIZE):
        hash_query = sql.select(links.c.id).where(links.c.message.in_(batch))
        prefix_hashes.update(connection.scalars(hash_query))
        connection.execute(entries.update().where(entries.c.link.in_(hash_query)).values(passages=None, terms=None))
        connection.execute(vectors.delete().where(vectors.c.link.in_(hash_query)))
    return prefix_hashes


def _mask_memories(connection: sql.Connection, matcher: _TextMatcher, masked_hashes: set[bytes]) -> int:
    """Return the number of changed memories. One that is a substring of the text and came from it is forgotten."""
    changed_count = 0
    one_line_text = " ".join(matcher.text.split())
    mask_one_line = create_masker([one_line_text])
    for row in connection.execute(memories.select().where(memories.c.state != "forgotten")).all():
        has_masked_source = not masked_hashes.isdisjoint(split_into_chunks(row.sources, schema.HASH_BYTES))
        values: dict[str, str | None] = {"text": "", "quote": None, "state": "forgotten"}
        if not (has_masked_source and (row.quote or row.text) in one_line_text):
            texts = {"text": row.text, "quote": row.quote}
            values = {name: text and mask_one_line(matcher.mask_whole_text(text)) for name, text in texts.items()}
        if (values["text"], values["quote"]) != (row.text, row.quote):
            revision = row.revision and compute_next_revision(connection, row.scope)
            connection.execute(memories.update().where(memories.c.id == row.id).values(revision=revision, **values))
            changed_count += 1
    return changed_count


def _mask_topics(connection: sql.Connection, masker: Masker, masked_hashes: set[bytes]) -> int:
    """Return the number of changed topics.

    An episode's words are lowercased and its line is truncated, so `masker` would not match them. An episode that
    covers a masked message loses both.
    """
    handles = set(map(format_handle, masked_hashes))
    cleared_episodes = [
        episode for episode in load_episodes(connection, AccessScope()) if not handles.isdisjoint(episode.handles)
    ]
    for episode in cleared_episodes:
        episode.clear_text()
    save_episodes(connection, cleared_episodes)
    changed_ids = {episode.topic for episode in cleared_episodes if episode.topic}
    for row in connection.execute(topics.select()).all():
        name = masker(row.name) if row.name else row.name
        history = mask_message(row.history.encode(), masker).decode()
        if (name, history) != (row.name, row.history):
            connection.execute(topics.update().where(topics.c.id == row.id).values(name=name, history=history))
            changed_ids.add(row.id)
    return len(changed_ids)


def _search_backups(database: Database, matcher: _TextMatcher) -> tuple[list[Path], list[Path]]:
    """Return the backups that contain the text, and those that are missing or unreadable."""
    with database.read() as connection:
        recorded_paths = {Path(path) for path in connection.scalars(sql.select(schema.backups.c.path))}
    matching_paths, unreadable_paths = [], []
    for path in sorted(recorded_paths.union(list_backups(database))):
        try:
            with connect_read_only(path) as backup:
                if any(map(matcher.is_in, _iter_stored_values(backup))):
                    matching_paths.append(path)
        except sqlite3.Error, zstd.ZstdError:
            unreadable_paths.append(path)
    return matching_paths, unreadable_paths


def _iter_stored_values(backup: sqlite3.Connection) -> Iterator[bytes]:
    """Yield each text and blob, decompressed. `backup` may have any revision, and is not migrated."""
    table_names = {name for (name,) in backup.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    for table_name in table_names & schema.metadata.tables.keys():
        for row in backup.execute(f"SELECT * FROM {table_name}"):
            for value in row:
                if isinstance(value, str):
                    yield value.encode()
                elif isinstance(value, bytes):
                    yield zstd.decompress(value) if value.startswith(ZSTD_MAGIC) else value
