"""The responses that a later request may continue by their id. See `trimtab.history.chains`.

A row holds only a response's output. The history before it is in the message archive.
"""

from collections.abc import Callable, Sequence
from compression import zstd
from typing import NamedTuple

import sqlalchemy as sql

from trimtab.formats import jsonbytes
from trimtab.formats.responses_chain import join_elements, normalize_element
from trimtab.handles import redact_keys_in_bytes
from trimtab.history.chains import ChainEntry, UpstreamHistory
from trimtab.store.archive import load_static_prefix
from trimtab.store.database import upsert_rows
from trimtab.store.schema import HASH_BYTES, chained_responses, links, messages
from trimtab.store.tombstones import load_masker, mask_message

type EntryGetter = Callable[[bytes], ChainEntry | None]

MAX_ANCESTOR_LOOKUPS = 8  # for a cached entry, after which only the newer messages have to be loaded

_SELECT_ROW = chained_responses.select().where(chained_responses.c.id == sql.bindparam("key"))


def _build_path_query() -> sql.Select[tuple[int, bytes]]:
    columns = (links.c.parent, links.c.position, links.c.message)
    is_needed = links.c.position >= sql.bindparam("start")
    path = sql.select(*columns).where(links.c.id == sql.bindparam("last_hash"), is_needed).cte(recursive=True)
    path = path.union_all(sql.select(*columns).join(path, links.c.id == path.c.parent).where(is_needed))
    query = sql.select(path.c.position, messages.c.body).join(messages, messages.c.id == path.c.message)
    return query.order_by(path.c.position)


_SELECT_PATH = _build_path_query()


class ChainedResponse(NamedTuple):
    """The fields are the columns of `chained_responses`."""

    id: bytes  # see `compute_chain_key`
    scope: str
    conversation: str
    link: bytes  # the last prefix hash of the request
    parent: bytes | None
    system_ids: bytes  # the concatenated message ids of the request's leading system messages
    body: bytes  # see `encode_output`; the column has it in zstd
    is_verbatim: bool  # the provider holds the client's own history
    upstream_byte_count: int | None  # this and the next field describe what it holds otherwise, if that is known
    upstream_checksum: int | None


def encode_output(elements: list[bytes] | None) -> bytes:
    return b'{"output":%b}' % (b"null" if elements is None else jsonbytes.join_array(elements))


def save_chained_responses(connection: sql.Connection, records: Sequence[ChainedResponse]) -> None:
    masker = load_masker(connection)
    rows = {
        record.id: record._asdict() | {"body": zstd.compress(redact_keys_in_bytes(mask_message(record.body, masker)))}
        for record in records
    }
    upsert_rows(connection, chained_responses, list(rows.values()), replace=True)


def load_chain_entry(
    connection: sql.Connection, key: bytes, response_id: str, get_cached_entry: EntryGetter
) -> ChainEntry | None:
    """Return the entry with `key`, or None if it or any of its messages is not stored."""
    row = connection.execute(_SELECT_ROW, {"key": key}).first()
    if row is None:
        return None
    if ancestor := _find_cached_ancestor(connection, row.parent, get_cached_entry):
        leading_elements, start = [ancestor.elements], ancestor.message_count
    else:
        leading_elements, start = [raw for _, raw in load_static_prefix(connection, row.system_ids)], 0
        if len(leading_elements) * HASH_BYTES != len(row.system_ids):
            return None
    path = connection.execute(_SELECT_PATH, {"last_hash": row.link, "start": start}).all()
    if not path or path[-1].position + 1 - len(path) != start:
        if ancestor:  # the request may have added no message to it
            return load_chain_entry(connection, key, response_id, lambda _key: None)
        return None
    raw_output = jsonbytes.get_member(zstd.decompress(row.body), "output")
    output = jsonbytes.split_array(raw_output)
    archived_elements = (normalize_element(zstd.decompress(node.body)) for node in path)
    elements = join_elements(*leading_elements, *archived_elements, *output)
    upstream = None
    if row.is_verbatim:
        upstream = UpstreamHistory.from_elements(response_id, elements)
    elif row.upstream_byte_count is not None:
        upstream = UpstreamHistory(response_id, row.upstream_byte_count, row.upstream_checksum)
    message_count = path[-1].position + 1 + len(output)
    return ChainEntry(elements, upstream, row.parent, message_count, is_pending=raw_output == b"null")


def _find_cached_ancestor(
    connection: sql.Connection, key: bytes | None, get_cached_entry: EntryGetter
) -> ChainEntry | None:
    for _ in range(MAX_ANCESTOR_LOOKUPS):
        if key is None:
            break
        if (entry := get_cached_entry(key)) and entry.message_count and not entry.is_pending:
            return entry
        row = connection.execute(_SELECT_ROW, {"key": key}).first()
        key = row.parent if row else None
    return None


def delete_chained_responses(connection: sql.Connection, scope: str, conversation: str) -> None:
    """Delete the rows of `conversation`, and their parents: a first call may have had another conversation's name."""
    columns = chained_responses.c
    is_in_conversation = (columns.scope == scope) & (columns.conversation == conversation)
    parent_keys = sql.select(columns.parent).where(is_in_conversation)
    connection.execute(chained_responses.delete().where(columns.id.in_(parent_keys)))
    connection.execute(chained_responses.delete().where(is_in_conversation))
