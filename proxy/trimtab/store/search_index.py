"""The search index's entries and vectors, which can be rebuilt from the archive, and the log of omitted duplicates.

An entry's row is inserted with its message, and the indexer adds the passages and terms later. Ids become visible in
increasing order, so a reader can continue after the last id that it has seen. SQLite reuses the highest ids after a
deletion, so that reader must also check that its last row still exists.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

import sqlalchemy as sql

from trimtab.recall.quoting import OmittedDuplicate
from trimtab.sequences import split_into_chunks
from trimtab.store.access import filter_by_access
from trimtab.store.database import MAX_BATCH_SIZE, Database, count_rows, upsert_rows
from trimtab.store.schema import entries, links, repeats, vectors
from trimtab.types import AccessScope

EntryRow = sql.Row[int, bytes, bytes | None, bytes | None, bytes]  # id, prefix hash, parent's hash, passages, terms

_SELECT_ENTRIES = sql.select(entries.c.id, entries.c.link, links.c.parent, entries.c.passages, entries.c.terms).join(
    links, links.c.id == entries.c.link
)
_IS_UNINDEXED = entries.c.passages.is_(None)
_UPDATE_ENTRY = entries.update().where(entries.c.link == sql.bindparam("prefix_hash"))
_DUPLICATE_COLUMNS = ("link", "place", "use", "tier", "score", "match", "saved")  # in the order of OmittedDuplicate


def load_entries_after(connection: sql.Connection, access_scope: AccessScope, last_id: int) -> Sequence[EntryRow]:
    """Return the entries in `access_scope` whose id is above `last_id`, oldest first."""
    query = _SELECT_ENTRIES.where(entries.c.id > last_id, filter_by_access(entries, access_scope))
    return connection.execute(query.order_by(entries.c.id)).all()


def load_adjacent_entries(
    connection: sql.Connection, access_scope: AccessScope, prefix_hashes: Sequence[bytes]
) -> list[EntryRow]:
    """Return the entries in `access_scope` of `prefix_hashes`, of their parents and of their children, oldest first."""
    adjacent_hashes = set(prefix_hashes)
    for column, key_column in ((links.c.parent, links.c.id), (links.c.id, links.c.parent)):
        adjacent_hashes.update(
            row[0] for row in _select_in_batches(connection, sql.select(column), key_column, prefix_hashes)
        )
    # With the condition in a WHERE clause, SQLite would read every entry of the scope.
    query = _SELECT_ENTRIES.where(sql.case((filter_by_access(entries, access_scope), True), else_=False))
    rows = _select_in_batches(connection, query, entries.c.link, list(filter(None, adjacent_hashes)))
    return sorted(rows, key=itemgetter(0))


def has_more_entries(connection: sql.Connection, access_scope: AccessScope, entry_count: int) -> bool:
    query = sql.select(entries.c.id).where(filter_by_access(entries, access_scope)).offset(entry_count).limit(1)
    return connection.scalar(query) is not None


def list_entry_hashes(connection: sql.Connection, access_scope: AccessScope) -> list[bytes]:
    """Return the prefix hashes in `access_scope`, oldest first."""
    query = sql.select(entries.c.link).where(filter_by_access(entries, access_scope)).order_by(entries.c.id)
    return list(connection.scalars(query).all())


def iter_entry_pages(database: Database, access_scope: AccessScope) -> Iterator[Sequence[Any]]:
    """Yield the prefix hash, the passages and the terms of each entry in `access_scope`, oldest first."""
    query = sql.select(entries.c.link, entries.c.passages, entries.c.terms).where(
        filter_by_access(entries, access_scope)
    )
    return database.scan_rows(query.order_by(entries.c.id))


def are_entries_unchanged(
    connection: sql.Connection, access_scope: AccessScope, last_id: int, prefix_hashes: Sequence[bytes]
) -> bool:
    """Return whether the entries in `access_scope` up to `last_id` are still those of `prefix_hashes`."""
    if not prefix_hashes:
        return True
    entry_count = count_rows(connection, entries, entries.c.id <= last_id, filter_by_access(entries, access_scope))
    return entry_count == len(prefix_hashes) and _find_entry_hash(connection, last_id) in prefix_hashes


def _find_entry_hash(connection: sql.Connection, entry_id: int) -> bytes | None:
    prefix_hash: bytes | None = connection.scalar(sql.select(entries.c.link).where(entries.c.id == entry_id))
    return prefix_hash


def load_entries(connection: sql.Connection, prefix_hashes: Sequence[bytes]) -> dict[bytes, tuple[bytes, bytes]]:
    """Return the passages and terms of each of `prefix_hashes` that is indexed."""
    query = sql.select(entries.c.link, entries.c.passages, entries.c.terms).where(~_IS_UNINDEXED)
    rows = _select_in_batches(connection, query, entries.c.link, prefix_hashes)
    return {prefix_hash: (passages, terms) for prefix_hash, passages, terms in rows}


def _select_in_batches(
    connection: sql.Connection, query: sql.Select[*tuple[Any, ...]], key_column: sql.Column[Any], keys: Sequence[bytes]
) -> Iterator[Any]:
    for batch in split_into_chunks(keys, MAX_BATCH_SIZE):
        yield from connection.execute(query.where(key_column.in_(batch)))


def list_unindexed_ids(connection: sql.Connection, limit: int) -> list[int]:
    """Return the ids of up to `limit` unindexed entries, newest first."""
    query = sql.select(entries.c.id).where(_IS_UNINDEXED).order_by(entries.c.id.desc()).limit(limit)
    return list(connection.scalars(query))


def list_unindexed_hashes(connection: sql.Connection, ids: range) -> list[bytes]:
    query = sql.select(entries.c.link).where(_IS_UNINDEXED, entries.c.id.between(ids[0], ids[-1]))
    return list(connection.scalars(query))


def save_entries(connection: sql.Connection, entries_by_hash: Mapping[bytes, tuple[bytes, bytes]]) -> None:
    """Store the passages and terms of each prefix hash."""
    rows = [
        {"prefix_hash": prefix_hash, "passages": passages, "terms": terms}
        for prefix_hash, (passages, terms) in entries_by_hash.items()
    ]
    connection.execute(_UPDATE_ENTRY, rows)


def list_unembedded_hashes(
    connection: sql.Connection, embedder: str, cursor: tuple[int, bytes]
) -> tuple[list[bytes], tuple[int, bytes]]:
    """Return the prefix hashes after `cursor` that have no vectors from `embedder`, oldest first, and the next cursor.

    A cursor is the id and the prefix hash of an entry. If that entry has been deleted, the scan restarts.
    """
    last_id, last_hash = cursor
    if _find_entry_hash(connection, last_id) != last_hash:
        last_id = 0
    newest_query = sql.select(entries.c.id, entries.c.link).order_by(entries.c.id.desc()).limit(1)
    newest_id, newest_hash = connection.execute(newest_query).first() or (0, b"")
    query = (
        sql.select(entries.c.link)
        .outerjoin(vectors, _build_vector_join(embedder))
        .where(vectors.c.link.is_(None), entries.c.id.between(last_id + 1, newest_id))
        .order_by(entries.c.id)
    )
    return list(connection.scalars(query)), (newest_id, newest_hash)


def _build_vector_join(embedder: str) -> sql.ColumnElement[bool]:
    return sql.and_(vectors.c.link == entries.c.link, vectors.c.embedder == embedder)


def save_vectors(connection: sql.Connection, embedder: str, vectors_by_hash: Mapping[bytes, bytes]) -> None:
    rows = [{"link": prefix_hash, "embedder": embedder, "body": body} for prefix_hash, body in vectors_by_hash.items()]
    upsert_rows(connection, vectors, rows, replace=True)


def load_vectors(connection: sql.Connection, embedder: str, prefix_hashes: Sequence[bytes]) -> dict[bytes, bytes]:
    query = sql.select(vectors.c.link, vectors.c.body).where(vectors.c.embedder == embedder)
    return dict(_select_in_batches(connection, query, vectors.c.link, prefix_hashes))


def delete_vectors(connection: sql.Connection) -> None:
    connection.execute(vectors.delete())


def get_index_progress(connection: sql.Connection, embedder: str | None) -> dict[str, int]:
    """Return the number of all messages, of unindexed ones, and of those with vectors from `embedder`."""
    return {
        "messages": count_rows(connection, entries),
        "waiting": count_rows(connection, entries, _IS_UNINDEXED),
        "embedded": count_rows(connection, entries.join(vectors, _build_vector_join(embedder))) if embedder else 0,
    }


def record_duplicates(connection: sql.Connection, scope: str, duplicates: Sequence[OmittedDuplicate]) -> None:
    """Log each of `duplicates` once, however often it is omitted."""
    rows = [
        dict(zip(_DUPLICATE_COLUMNS, duplicate, strict=True), scope=scope, time=time.time()) for duplicate in duplicates
    ]
    upsert_rows(connection, repeats, rows, replace=False)


def summarize_duplicates(connection: sql.Connection) -> Sequence[sql.RowMapping]:
    """Return the totals by use and tier. A tier runs only if the earlier ones found nothing, so they are additive."""
    totals = (sql.func.count().label("repeats"), sql.func.sum(repeats.c.saved).label("saved"))
    query = sql.select(repeats.c.use, repeats.c.tier, *totals).group_by(repeats.c.use, repeats.c.tier)
    return connection.execute(query).mappings().all()


def list_latest_duplicates(connection: sql.Connection, limit: int) -> Sequence[sql.RowMapping]:
    return connection.execute(repeats.select().order_by(repeats.c.time.desc()).limit(limit)).mappings().all()
