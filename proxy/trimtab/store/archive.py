"""The message archive: each message is stored once, as a node of the tree of histories, and found by its handle.

The `links` table holds the tree, keyed by prefix hash. Claims on its nodes divide the tree into conversations (see
`trimtab.history.conversations`).
"""

import hashlib
import time
from collections.abc import Iterator, Mapping, Sequence, Set
from compression import zstd
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sql

from trimtab.errors import TrimtabError
from trimtab.formats.items import Item, cache_per_item
from trimtab.handles import format_handle, parse_handle, redact_keys_in_bytes
from trimtab.history.conversations import Claims
from trimtab.history.hashing import compute_slot_id
from trimtab.sequences import find_last_index, split_into_chunks, split_into_chunks_from_end
from trimtab.store.access import filter_by_access, filter_by_scope
from trimtab.store.calls import get_received_hash
from trimtab.store.database import (
    MAX_BATCH_SIZE,
    Database,
    append_rows,
    find_stored_keys,
    require_exclusive_transaction,
    upsert_rows,
)
from trimtab.store.schema import HASH_BYTES, calls, conversation_claims, entries, links, messages
from trimtab.store.tombstones import load_masker, mask_message
from trimtab.types import AccessScope

MAX_INITIAL_MESSAGES = 4
TAIL_LENGTH = 8  # a request seldom has more new messages than this, so only these are looked up at first

_NODE_COLUMNS = (links.c.id, links.c.parent, links.c.position)
_SELECT_MESSAGES = (
    sql.select(links.c.id, messages.c.dialect, messages.c.body, messages.c.scope, messages.c.created)
    .join(messages, messages.c.id == links.c.message)
    .where(links.c.id.in_(sql.bindparam("ids", expanding=True)))
)
_SELECT_CLAIMS = conversation_claims.select().where(
    conversation_claims.c.link.in_(sql.bindparam("ids", expanding=True))
)


class RequestMessages(NamedTuple):
    """The messages of a request, without its body."""

    scope: str
    api_format_name: str
    static_prefix: list[Item]
    items: list[Item]
    prefix_hashes: list[bytes]
    upstream: str | None = None
    end_user: str | None = None


class ArchivedMessage(NamedTuple):
    handle: str
    api_format_name: str
    raw: bytes


class VersionedClaims(msgspec.Struct, frozen=True):
    """The higher `version` tells a replica whether its cache or the store is newer. This is a stored format."""

    claims: Claims
    version: int = 0


def compute_message_id(item: Item, api_format_name: str, scope: str) -> bytes:
    prefix = f"{api_format_name}\0{scope}\0"
    ids_by_prefix = _get_id_cache(item)
    if prefix not in ids_by_prefix:
        ids_by_prefix[prefix] = hashlib.sha256(prefix.encode() + item.raw).digest()
    return ids_by_prefix[prefix]


@cache_per_item
def _get_id_cache(_item: Item) -> dict[str, bytes]:
    return {}


def archive_messages(connection: sql.Connection, requests: Sequence[RequestMessages]) -> None:
    """Store the messages of `requests` that are not stored yet. All requests share the same few statements."""
    tail_hashes = {prefix_hash for request in requests for prefix_hash in request.prefix_hashes[-TAIL_LENGTH:]}
    stored_hashes = find_stored_keys(connection, links, list(tail_hashes))
    items_by_id: dict[bytes, tuple[RequestMessages, Item]] = {}
    node_rows, entry_rows = [], []
    for request in requests:
        prefix_hashes = request.prefix_hashes
        if stored_hashes.isdisjoint(prefix_hashes[-TAIL_LENGTH:]):
            stored_hashes |= _find_deepest_stored_hashes(connection, prefix_hashes[:-TAIL_LENGTH])
        start = find_last_index(prefix_hashes, stored_hashes.__contains__) + 1
        for item in (*request.items[start:], *request.static_prefix):
            items_by_id[compute_message_id(item, request.api_format_name, request.scope)] = request, item
        origin = {"scope": request.scope, "upstream": request.upstream, "end_user": request.end_user}
        for index in range(start, len(prefix_hashes)):
            node_rows.append(_build_node_row(request, index))
            entry_rows.append({"link": prefix_hashes[index], **origin})
        stored_hashes.update(prefix_hashes[start:])
    _save_new_messages(connection, items_by_id)
    upsert_rows(connection, links, node_rows, replace=False)
    append_rows(connection, entries, entry_rows)


def _find_deepest_stored_hashes(connection: sql.Connection, prefix_hashes: list[bytes]) -> set[bytes]:
    """Return some of the stored `prefix_hashes`, the deepest among them."""
    for batch in split_into_chunks_from_end(prefix_hashes, MAX_BATCH_SIZE):
        if stored_hashes := find_stored_keys(connection, links, batch):
            return stored_hashes
    return set()


def _build_node_row(request: RequestMessages, index: int) -> dict[str, Any]:
    item = request.items[index]
    parent = request.prefix_hashes[index - 1] if index else None
    return {
        "id": request.prefix_hashes[index],
        "parent": parent,
        "position": index,
        "message": compute_message_id(item, request.api_format_name, request.scope),
        "slot": compute_slot_id(parent, item) if parent else None,
    }


def _save_new_messages(connection: sql.Connection, items_by_id: Mapping[bytes, tuple[RequestMessages, Item]]) -> None:
    stored_ids = find_stored_keys(connection, messages, list(items_by_id))
    if len(stored_ids) == len(items_by_id):
        return
    masker = load_masker(connection)
    rows = [
        {
            "id": message_id,
            "scope": request.scope,
            "dialect": request.api_format_name,
            "body": zstd.compress(redact_keys_in_bytes(mask_message(item.raw, masker))),
            "created": time.time(),
        }
        for message_id, (request, item) in items_by_id.items()
        if message_id not in stored_ids
    ]
    upsert_rows(connection, messages, rows, replace=False)


def load_messages_by_handle(connection: sql.Connection, handles: str) -> list[ArchivedMessage]:
    """Return the message of one handle, or all messages of a range `FIRST..LAST`."""
    first_handle, _, last_handle = handles.partition("..")
    last_handle = last_handle or first_handle
    first_nodes = _resolve_handle(connection, first_handle)
    last_nodes = _resolve_handle(connection, last_handle)
    if len(last_nodes) > 1:
        choices = ", ".join(f"h:{node.id[:8].hex()}" for node in last_nodes)
        raise TrimtabError(f"More than one message has the handle {last_handle}. Ask for one of: {choices}")
    min_position = min(node.position for node in first_nodes)
    path = sql.select(links).where(links.c.id == last_nodes[0].id).cte(recursive=True)
    path = path.union_all(
        sql.select(links).join(path, links.c.id == path.c.parent).where(links.c.position >= min_position)
    )
    query = sql.select(path.c.id, messages.c.dialect, messages.c.body).join(messages, messages.c.id == path.c.message)
    rows = connection.execute(query.order_by(path.c.position)).all()
    first_hashes = {node.id for node in first_nodes}
    start = next((index for index, row in enumerate(rows) if row.id in first_hashes), None)
    if start is None:
        raise TrimtabError(f"{first_handle} does not come before {last_handle} in one conversation.")
    return [ArchivedMessage(format_handle(row.id), row.dialect, zstd.decompress(row.body)) for row in rows[start:]]


def _resolve_handle(connection: sql.Connection, handle: str) -> list[Any]:
    """Return the id and position of each node that `handle` matches. Raise if there is none."""
    prefix = parse_handle(handle)
    if prefix is None:
        raise TrimtabError(f"`{handle}` is not a handle. One looks like h:3fa9c1d2.")
    query = sql.select(links.c.id, links.c.position).where(_filter_by_prefix(links.c.id, prefix))
    nodes = list(connection.execute(query))
    if not nodes:
        raise TrimtabError(f"No stored message has the handle {handle}. Is this the proxy's --data-dir?")
    return nodes


def _filter_by_prefix(hash_column: sql.Column[bytes], prefix: bytes) -> sql.ColumnElement[bool]:
    return hash_column.between(prefix, prefix.ljust(HASH_BYTES, b"\xff"))


def load_message_rows(connection: sql.Connection, prefix_hashes: Sequence[bytes]) -> dict[bytes, Any]:
    """Return the row of the message at each of `prefix_hashes` that is stored."""
    return {row[0]: row for row in connection.execute(_SELECT_MESSAGES, {"ids": list(prefix_hashes)}).all()}


def load_static_prefix(connection: sql.Connection, packed_ids: bytes) -> list[tuple[str, bytes]]:
    """Return the API format name and the JSON of each message in the concatenated `packed_ids`.

    A system prompt and tools are not part of the tree, so they are loaded by message id.
    """
    message_ids = list(split_into_chunks(packed_ids, HASH_BYTES))
    rows_by_id = {row.id: row for row in connection.execute(messages.select().where(messages.c.id.in_(message_ids)))}
    rows = [rows_by_id[message_id] for message_id in message_ids if message_id in rows_by_id]
    return [(row.dialect, zstd.decompress(row.body)) for row in rows]


def iter_message_bodies(database: Database, access_scope: AccessScope) -> Iterator[tuple[bytes, bytes]]:
    """Yield the id and the JSON of each message in the projects of `access_scope`, of any upstream and end user."""
    query = sql.select(messages.c.id, messages.c.body).where(filter_by_scope(messages, access_scope))
    for rows in database.scan_rows(query):
        for message_id, body in rows:
            yield message_id, zstd.decompress(body)


def find_hashes_of_messages(database: Database, message_ids: Set[bytes]) -> set[bytes]:
    """Return the prefix hashes at which any of `message_ids` occurs. This reads the whole tree."""
    pages = database.scan_rows(sql.select(links.c.id, links.c.message)) if message_ids else ()
    return {prefix_hash for rows in pages for prefix_hash, message_id in rows if message_id in message_ids}


def find_hashes_in_slot(connection: sql.Connection, slot: bytes) -> list[bytes]:
    """Return up to two prefix hashes in `slot`, which is enough to tell whether it is ambiguous."""
    return list(connection.scalars(sql.select(links.c.id).where(links.c.slot == slot).limit(2)))


def find_hashes_by_prefix(connection: sql.Connection, prefix: bytes, access_scope: AccessScope) -> list[bytes]:
    query = sql.select(entries.c.link).where(
        _filter_by_prefix(entries.c.link, prefix), filter_by_access(entries, access_scope)
    )
    return list(connection.scalars(query))


def find_scopes_by_prefix(connection: sql.Connection, prefix: bytes) -> list[str]:
    return list(connection.scalars(sql.select(entries.c.scope).where(_filter_by_prefix(entries.c.link, prefix))))


def load_prefix_hashes(connection: sql.Connection, last_hash: bytes) -> list[bytes]:
    """Return the prefix hashes of the history that ends at `last_hash`."""
    path = sql.select(*_NODE_COLUMNS).where(links.c.id == last_hash).cte(recursive=True)
    path = path.union_all(sql.select(*_NODE_COLUMNS).join(path, links.c.id == path.c.parent))
    return list(connection.scalars(sql.select(path.c.id).order_by(path.c.position)))


def load_initial_hashes(connection: sql.Connection, conversation: str) -> list[bytes]:
    """Return the prefix hashes of up to `MAX_INITIAL_MESSAGES` initial messages of `conversation`, the last first."""
    prefix_hash = None
    if prefix := parse_handle(conversation):
        prefix_hash = connection.scalar(sql.select(links.c.id).where(_filter_by_prefix(links.c.id, prefix)))
    if prefix_hash is None:  # an earlier conversation with the same initial messages is named after their hash
        query = sql.select(calls.c.link).where(calls.c.conversation == conversation, calls.c.link.is_not(None))
        first_call_hash = connection.scalar(query.order_by(calls.c.id).limit(1))
        return load_prefix_hashes(connection, first_call_hash)[:MAX_INITIAL_MESSAGES][::-1] if first_call_hash else []
    prefix_hashes: list[bytes] = []
    while prefix_hash and len(prefix_hashes) < MAX_INITIAL_MESSAGES:
        prefix_hashes.append(prefix_hash)
        prefix_hash = connection.scalar(sql.select(links.c.parent).where(links.c.id == prefix_hash))
    return prefix_hashes


def load_conversation_tree(connection: sql.Connection, conversation: str) -> list[Any]:
    """Return the id, parent and position of each node in any request of `conversation`, parents first."""
    query = sql.select(calls.c.link, calls.c.detour).where(calls.c.conversation == conversation)
    call_rows = connection.execute(query.where(calls.c.link.is_not(None)).order_by(calls.c.id))
    last_hashes = [prefix_hash for call in call_rows for prefix_hash in (call.link, get_received_hash(call))]
    nodes: dict[bytes, Any] = {}
    for batch in split_into_chunks_from_end(last_hashes, MAX_BATCH_SIZE):
        if missing_hashes := set(batch) - nodes.keys():
            path = sql.select(*_NODE_COLUMNS).where(links.c.id.in_(missing_hashes)).cte(recursive=True)
            path = path.union(sql.select(*_NODE_COLUMNS).join(path, links.c.id == path.c.parent))
            nodes |= {node.id: node for node in connection.execute(path.select())}
    return sorted(nodes.values(), key=lambda node: node.position)


def load_claims(connection: sql.Connection, prefix_hashes: Sequence[bytes]) -> dict[bytes, VersionedClaims]:
    rows = connection.execute(_SELECT_CLAIMS, {"ids": list(prefix_hashes)})
    return {row.link: msgspec.json.decode(row.body, type=VersionedClaims) for row in rows}


def save_claims(connection: sql.Connection, changes: Sequence[tuple[str, bytes, VersionedClaims]]) -> None:
    """Store `changes`, each a scope, a prefix hash and its claims. For one hash, the last change wins."""
    rows_by_hash = {
        prefix_hash: {"link": prefix_hash, "scope": scope, "body": msgspec.json.encode(claims)}
        for scope, prefix_hash, claims in changes
    }
    upsert_rows(connection, conversation_claims, list(rows_by_hash.values()), replace=True)


def move_duplicate_calls(connection: sql.Connection, prefix_hashes: Sequence[bytes], source: str, target: str) -> None:
    """Move one call from the conversation `source` to `target` at each of `prefix_hashes` where there are several."""
    require_exclusive_transaction(connection)  # it must see the calls of its own batch
    duplicate_ids = (
        sql.select(sql.func.max(calls.c.id))
        .where(calls.c.conversation == source, calls.c.link.in_(prefix_hashes))
        .group_by(calls.c.link)
        .having(sql.func.count() > 1)
    )
    connection.execute(calls.update().where(calls.c.id.in_(duplicate_ids)).values(conversation=target))
