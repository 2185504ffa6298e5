"""Deletion of conversations, projects and owners, with all data that derives from them."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from dataclasses import replace
from functools import partial
from typing import Any

import sqlalchemy as sql

from trimtab.errors import NotFoundError
from trimtab.formats.items import Item
from trimtab.handles import CONVERSATION_NAME_BYTES, REFERENCE_PATTERN, format_handle
from trimtab.memory.records import Memory
from trimtab.projects import DEFAULT_OWNER
from trimtab.sequences import split_into_chunks
from trimtab.store import schema
from trimtab.store.access import delete_upstream_objects
from trimtab.store.archive import load_conversation_tree, load_message_rows, load_prefix_hashes
from trimtab.store.archived_items import parse_archived_item
from trimtab.store.chained_responses import delete_chained_responses
from trimtab.store.checkpoints import (
    decode_injection,
    decode_plan,
    encode_injection,
    encode_plan,
    find_references,
)
from trimtab.store.counters import anonymize_counters, preserve_counters, update_counters
from trimtab.store.database import MAX_BATCH_SIZE, Database, filter_by_owner, upsert_rows
from trimtab.store.garbage_collection import delete_unreferenced_rows, list_checkpoint_keys
from trimtab.store.memories import delete_memory, load_all_memories, load_durable_memories, save_memory
from trimtab.store.schema import additions, calls, entries, erased, keys, links, messages, orders, plans, points
from trimtab.store.spending import delete_spending
from trimtab.store.tombstones import clear_injection, mask_plan, record_deletion
from trimtab.text.masking import create_fragment_masker
from trimtab.text.notices import remove_notices
from trimtab.types import AccessScope

MAX_CALL_SECONDS = 3 * 3600
AUXILIARY_MARGIN_SECONDS = 120  # an auxiliary request may precede or follow a conversation's calls by this much
QUOTE_LENGTH = 60  # in characters; an auxiliary request may quote only the start of a message

_SELECT_CALL_HASHES = sql.select(calls.c.link).where(calls.c.link.in_(sql.bindparam("ids", expanding=True))).distinct()
_SELECT_CHILDREN = sql.select(links.c.id, links.c.parent).where(
    links.c.parent.in_(sql.bindparam("ids", expanding=True))
)
_CONVERSATION_TABLES = (
    *(calls, schema.proxy_calls, schema.cost_parts, orders, schema.modes),
    *(schema.episodes, schema.memories, schema.steers, schema.replies),
)
_PREFIX_HASH_TABLES = (
    entries,
    orders,
    schema.vectors,
    schema.repeats,
    schema.conversation_claims,
    schema.agent_summaries,
    schema.chained_responses,
)
_SCOPED_TABLES = [table for table in schema.metadata.tables.values() if "scope" in table.c]


def delete_conversation(database: Database, conversation: str) -> None:
    """Delete `conversation`, its auxiliary requests, the memories extracted from it, and quotations of it."""
    scope = _find_scope(database, conversation) if conversation else None
    if not scope:
        raise NotFoundError("There is no such conversation.")
    update_counters(database)
    with database.read() as connection:
        auxiliary_conversations = _find_auxiliary_conversations(connection, scope, conversation)
    deleted_hashes: set[bytes] = set()
    with database.write_maintenance() as connection:
        for name in (conversation, *auxiliary_conversations):
            record_deletion(connection, scope, name)
            deleted_hashes |= _delete_conversation_rows(connection, scope, name)
        references = set(map(format_handle, deleted_hashes))
        for memory in load_durable_memories(connection, AccessScope(scope)):
            if memory.origin != "saved" and memory.sources and deleted_hashes.issuperset(memory.sources):
                delete_memory(connection, memory.id)
                references.add(f"m:{memory.id}")
        clear_references(connection, scope, references)
    _finish_deletion(database, {scope: deleted_hashes})


def delete_project(database: Database, scope: str) -> None:
    """Delete all data of the project `scope` except its keys.

    Most of it is deleted in short transactions. The last one deletes the rest, including what calls stored meanwhile.
    """
    update_counters(database)
    with database.read() as connection:
        references = _list_project_references(connection, scope)
        conversations = set(connection.scalars(sql.select(calls.c.conversation).where(calls.c.scope == scope)))
    with database.write_maintenance() as connection:
        clear_references(connection, scope, references)
    for conversation in conversations:
        with database.write_maintenance() as connection:
            references.update(map(format_handle, _delete_conversation_rows(connection, scope, conversation)))
    delete_unreferenced_rows(database, scope)
    with database.write_maintenance() as connection:
        references |= _list_project_references(connection, scope)
        _delete_nodes(connection, _load_project_hashes(connection, scope))
        record_deletion(connection, scope, "")
        with preserve_counters(connection):
            for table in _SCOPED_TABLES:
                connection.execute(table.delete().where(table.c.scope == scope))
        clear_references(connection, scope, references)
    database.notify_change()
    database.purge_deleted_pages(shrink=False)


def _load_project_hashes(connection: sql.Connection, scope: str) -> set[bytes]:
    return set(connection.scalars(sql.select(entries.c.link).where(entries.c.scope == scope)))


def _list_project_references(connection: sql.Connection, scope: str) -> set[str]:
    memory_ids = {f"m:{memory.id}" for memory in load_all_memories(connection, AccessScope(scope))}
    return memory_ids.union(map(format_handle, _load_project_hashes(connection, scope)))


def prune_conversations(database: Database, days: int) -> int:
    """Delete the conversations that have had no call for `days`. Return their number."""
    update_counters(database)
    idle_since = time.time() - days * 86_400
    query = sql.select(calls.c.conversation).group_by(calls.c.conversation)
    with database.read() as connection:
        conversations = connection.scalars(query.having(sql.func.max(calls.c.time) < idle_since)).all()
        scopes = connection.scalars(sql.select(messages.c.scope).distinct()).all()
    # These are left if an earlier deletion was interrupted.
    if sum(delete_unreferenced_rows(database, scope, created_before=idle_since) for scope in scopes):
        database.purge_deleted_pages(shrink=False)
    deleted_count = delete_idle_conversations(database, conversations, idle_since)
    _delete_unrecorded_trees(database, idle_since)
    with database.write_maintenance() as connection:
        connection.execute(schema.relayed_calls.delete().where(schema.relayed_calls.c.time < idle_since))
    return deleted_count


def delete_idle_conversations(database: Database, conversations: Iterable[str], idle_since: float) -> int:
    """Delete those of `conversations` that have had no call since `idle_since`, but keep their memories.

    Each has its own transaction, so that a running proxy never waits for long. Return the number deleted.
    """
    deleted_hashes: defaultdict[str, set[bytes]] = defaultdict(set)
    deleted_count = 0
    for conversation in conversations:
        scope = _find_scope(database, conversation)
        latest_time_query = sql.select(sql.func.max(calls.c.time)).where(calls.c.conversation == conversation)
        with database.write_maintenance() as connection:
            if scope and (connection.scalar(latest_time_query) or 0) < idle_since:
                deleted_hashes[scope] |= _delete_conversation_rows(connection, scope, conversation)
                deleted_count += 1
    _finish_deletion(database, deleted_hashes)
    return deleted_count


def _delete_unrecorded_trees(database: Database, created_before: float) -> None:
    """Delete the messages that no call refers to. A proxy that is killed during a first call leaves those."""
    roots_query = (
        sql.select(links.c.id, messages.c.scope)
        .join(messages, messages.c.id == links.c.message)
        .where(links.c.parent.is_(None), messages.c.created < created_before)
    )
    with database.read() as connection:
        conversations = set(connection.scalars(sql.select(calls.c.conversation).distinct()))
        roots = connection.execute(roots_query).all()
    deleted_hashes: defaultdict[str, set[bytes]] = defaultdict(set)
    for root_hash, scope in roots:
        if root_hash[:CONVERSATION_NAME_BYTES].hex() in conversations:
            continue
        if not database.query(partial(_find_unrecorded_subtree, root_hash=root_hash)):
            continue
        with database.write_maintenance() as connection:
            if subtree := _find_unrecorded_subtree(connection, root_hash):
                _delete_nodes(connection, subtree)
                deleted_hashes[scope] |= subtree
    _finish_deletion(database, deleted_hashes)


def list_owner_scopes(connection: sql.Connection, owner: str) -> set[str]:
    """Return the scopes in which `owner` has a key or any other row."""
    key_scopes = sql.select(keys.c.owner + "/" + keys.c.project).where(filter_by_owner(keys, owner))
    data_scopes = (sql.select(table.c.scope).where(filter_by_owner(table, owner)) for table in _SCOPED_TABLES)
    return set(connection.scalars(sql.union(key_scopes, *data_scopes)))


def erase_owner(database: Database, owner: str) -> None:
    """Delete the keys and all data of `owner`. `finish_erasures` deletes what calls in flight store afterwards."""
    with database.write() as connection:
        connection.execute(keys.delete().where(keys.c.owner == owner, keys.c.role.is_distinct_from("admin")))
        if owner != DEFAULT_OWNER:  # the default owner needs no key, and may make new calls
            upsert_rows(connection, erased, [{"owner": owner, "time": time.time()}], replace=True)
    _delete_owner_data(database, owner)


def finish_erasures(database: Database) -> None:
    """Delete the data of recently erased owners again, since a call in flight stores its history when it ends."""
    for owner, erasure_time in database.query(lambda connection: connection.execute(erased.select()).all()):
        _delete_owner_data(database, owner)
        if time.time() - erasure_time > MAX_CALL_SECONDS:
            with database.write() as connection:
                connection.execute(erased.delete().where(erased.c.owner == owner))


def _delete_owner_data(database: Database, owner: str) -> None:
    for scope in database.query(partial(list_owner_scopes, owner=owner)):
        delete_project(database, scope)
    with database.write() as connection:
        connection.execute(schema.models.delete().where(schema.models.c.name.startswith(f"{owner} ", autoescape=True)))
        delete_upstream_objects(connection, owner)
        delete_spending(connection, owner)
        anonymize_counters(connection, owner)


def clear_references(connection: sql.Connection, scope: str, references: Set[str]) -> None:
    """Clear the injections and commands that quote any of `references`, in all projects of the owner of `scope`.

    Every quotation carries its handle or memory id. An injection keeps its id, so a proxy that has the original in
    memory finds that id stored and does not write the original again.
    """
    owner = scope.partition("/")[0]
    for row in connection.execute(additions.select().where(filter_by_owner(additions, owner))).all():
        injection = decode_injection(row.body)
        if not references.isdisjoint(find_references(injection)):
            body = encode_injection(clear_injection(injection))
            connection.execute(additions.update().where(additions.c.id == row.id).values(body=body))
    for row in connection.execute(orders.select().where(filter_by_owner(orders, owner))).all():
        if not references.isdisjoint(REFERENCE_PATTERN.findall(row.body.decode())):
            connection.execute(orders.delete().where(orders.c.id == row.id))


def clear_memory_references(connection: sql.Connection, memory: Memory) -> None:
    """Remove every stored copy of `memory` from injections, commands and plans."""
    clear_references(connection, memory.scope, {f"m:{memory.id}"})
    if memory.origin != "model":  # a plan's summary includes only model-written notes
        return
    masker = create_fragment_masker(memory.text)
    query = plans.select().where(plans.c.scope == memory.scope, plans.c.created >= memory.time)
    for row in connection.execute(query).all():
        plan = decode_plan(row.body)
        if memory.id in plan.note_ids:
            body = encode_plan(mask_plan(plan, masker))
            connection.execute(plans.update().where(plans.c.id == row.id).values(body=body))


def _find_scope(database: Database, conversation: str) -> str | None:
    query = sql.select(calls.c.scope).where(calls.c.conversation == conversation).limit(1)
    with database.read() as connection:
        scope: str | None = connection.scalar(query)
    return scope


def _find_auxiliary_conversations(connection: sql.Connection, scope: str, conversation: str) -> list[str]:
    """Return the auxiliary requests in the sessions of `conversation`, such as for its title. They quote it.

    The agent's headers mark some as auxiliary. Any other must be a single request without tools that quotes the user.
    """
    candidates = _load_concurrent_calls(connection, scope, conversation)
    if not candidates:
        return []
    own_hashes = {node.id for node in load_conversation_tree(connection, conversation)}
    quotes = {
        text.strip()[:QUOTE_LENGTH]
        for item in _load_user_items(connection, own_hashes)
        for text in remove_notices(item.message_text)
        if text.strip()
    }
    auxiliary_conversations = []
    for name, candidate_calls in candidates.items():
        last_hashes = {call.link for call in candidate_calls if call.link}
        if all(call.kind == "aside" and call.session != call.run for call in candidate_calls):
            auxiliary_conversations.append(name)
        elif len(last_hashes) == 1 and all(call.kind != "agent" for call in candidate_calls):
            prefix_hashes = set(load_prefix_hashes(connection, last_hashes.pop())) - own_hashes
            texts = [item.message_text for item in _load_user_items(connection, prefix_hashes)]
            if any(quote in text for text in texts for quote in quotes):
                auxiliary_conversations.append(name)
    return auxiliary_conversations


def _load_concurrent_calls(connection: sql.Connection, scope: str, conversation: str) -> dict[str, list[Any]]:
    """Return the calls of each other conversation that was active in a session of `conversation` at the same time."""
    own_calls_query = sql.select(calls.c.session, calls.c.time).where(
        calls.c.conversation == conversation, calls.c.session.is_not(None), calls.c.kind != "aside"
    )
    own_calls = connection.execute(own_calls_query).all()
    if not own_calls:
        return {}
    times = [call.time for call in own_calls]
    other_conversations = sql.select(calls.c.conversation).where(
        calls.c.scope == scope,
        calls.c.session.in_({call.session for call in own_calls}),
        calls.c.time.between(min(times) - AUXILIARY_MARGIN_SECONDS, max(times) + AUXILIARY_MARGIN_SECONDS),
        calls.c.conversation.not_in([conversation, ""]),
    )
    calls_by_conversation: dict[str, list[Any]] = {}
    for call in connection.execute(calls.select().where(calls.c.conversation.in_(other_conversations))):
        calls_by_conversation.setdefault(call.conversation, []).append(call)
    return calls_by_conversation


def _load_user_items(connection: sql.Connection, prefix_hashes: Collection[bytes]) -> Iterator[Item]:
    for batch in _split_into_batches(prefix_hashes):
        for row in load_message_rows(connection, batch).values():
            item = parse_archived_item(row)
            if item.is_from_user:
                yield item


def _delete_conversation_rows(connection: sql.Connection, scope: str, conversation: str) -> set[bytes]:
    """Delete the rows of `conversation`, and return the deleted prefix hashes.

    A node is kept if another conversation contains it, as when two have the same initial messages.
    """
    parents = {node.id: node.parent for node in load_conversation_tree(connection, conversation)}
    tables = _CONVERSATION_TABLES if conversation else (calls,)  # in `modes`, an empty name means the whole project
    with preserve_counters(connection):
        for table in tables:
            connection.execute(table.delete().where(table.c.scope == scope, table.c.conversation == conversation))
    delete_chained_responses(connection, scope, conversation)
    deletable = set(parents)

    def keep_with_ancestors(prefix_hash: bytes | None) -> None:
        while prefix_hash in deletable:
            deletable.remove(prefix_hash)
            prefix_hash = parents[prefix_hash]

    for batch in _split_into_batches(parents):
        for prefix_hash in connection.scalars(_SELECT_CALL_HASHES, {"ids": batch}):
            keep_with_ancestors(prefix_hash)
    unrecorded_descendants: defaultdict[bytes, set[bytes]] = defaultdict(set)
    for child in _load_children(connection, deletable):
        if child.id not in parents and child.parent in deletable:
            if subtree := _find_unrecorded_subtree(connection, child.id):
                unrecorded_descendants[child.parent] |= subtree
            else:
                keep_with_ancestors(child.parent)
    deleted_hashes = deletable.union(*(unrecorded_descendants[prefix_hash] for prefix_hash in deletable))
    _delete_nodes(connection, deleted_hashes)
    return deleted_hashes


def _find_unrecorded_subtree(connection: sql.Connection, root_hash: bytes) -> set[bytes]:
    """Return `root_hash` and all its descendants, or an empty set if a recorded call ends at any of them."""
    subtree: set[bytes] = set()
    level = [root_hash]
    while level:
        if any(connection.execute(_SELECT_CALL_HASHES, {"ids": batch}).first() for batch in _split_into_batches(level)):
            return set()
        subtree.update(level)
        level = [child.id for child in _load_children(connection, level)]
    return subtree


def _load_children(connection: sql.Connection, parent_hashes: Iterable[bytes]) -> list[Any]:
    batches = _split_into_batches(parent_hashes)
    return [child for batch in batches for child in connection.execute(_SELECT_CHILDREN, {"ids": batch})]


def _delete_nodes(connection: sql.Connection, prefix_hashes: set[bytes]) -> None:
    for batch in _split_into_batches(prefix_hashes):
        connection.execute(links.delete().where(links.c.id.in_(batch)))
        connection.execute(points.delete().where(points.c.link.in_(list_checkpoint_keys(batch))))
        for table in _PREFIX_HASH_TABLES:
            connection.execute(table.delete().where(table.c.link.in_(batch)))


def _finish_deletion(database: Database, deleted_hashes_by_scope: Mapping[str, set[bytes]]) -> None:
    """Remove the deleted hashes from the sources of memories, and delete the rows that nothing refers to any more."""
    for scope, deleted_hashes in deleted_hashes_by_scope.items():
        with database.write_maintenance() as connection:
            for memory in load_durable_memories(connection, AccessScope(scope)):
                if not deleted_hashes.isdisjoint(memory.sources):
                    sources = tuple(source for source in memory.sources if source not in deleted_hashes)
                    save_memory(connection, replace(memory, sources=sources))
        delete_unreferenced_rows(database, scope)
        database.notify_change()
    if deleted_hashes_by_scope:
        database.purge_deleted_pages(shrink=False)


def _split_into_batches[T](values: Iterable[T]) -> Iterator[list[T]]:
    return split_into_chunks(list(values), MAX_BATCH_SIZE)
