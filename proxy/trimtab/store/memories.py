"""The tables of the memory features: memories and notes, episodes and topics, and recent responses.

A memory belongs to a project, and a model-written note to a branch of a conversation. Episodes and topics can be
rebuilt from the archive, except for the user's edits to topics.
"""

from collections.abc import Iterable, Sequence
from compression import zstd
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import orjson
import sqlalchemy as sql

from trimtab.formats.registry import RawResponse
from trimtab.memory.index import MemoryIndex
from trimtab.memory.records import DURABLE_KINDS, Memory
from trimtab.memory.selection import MemoryBudget
from trimtab.sequences import split_into_chunks
from trimtab.store.access import filter_by_access, filter_by_rule, filter_by_scope
from trimtab.store.calls import IS_MAIN_CALL
from trimtab.store.database import find_stored_keys, require_exclusive_transaction, upsert_rows
from trimtab.store.schema import HASH_BYTES, calls, entries, episodes, links, memories, memory_budgets, replies, topics
from trimtab.store.tombstones import WriteSource, find_deleted_sources, get_erasure_version, load_masker, mask_message
from trimtab.text.masking import Masker
from trimtab.types import AccessScope

_IS_DURABLE = memories.c.kind.in_(DURABLE_KINDS)
_IS_FORGOTTEN = memories.c.state == "forgotten"
_SELECT_LATEST_REVISION = sql.select(sql.func.max(memories.c.revision)).where(
    memories.c.scope == sql.bindparam("scope")
)
_EPISODE_BODY_FIELDS = ("line", "words", "handles")
RESPONSE_COLUMNS = ("dialect", "streamed", "packed")  # in the order of RawResponse


class LoadedIndex(NamedTuple):
    """The durable memories that one end user may read, and the state of the store at which they were loaded."""

    memory_index: MemoryIndex = MemoryIndex()
    revision: int = 0
    erasure_version: tuple[object, ...] = ()


@dataclass
class Episode:
    """A leaf of a conversation's summary tree. The field names are stored."""

    first: bytes  # the prefix hash of its first message
    last: bytes  # the prefix hash of its last message
    scope: str
    upstream: str | None
    conversation: str
    messages: int  # their number
    time: float
    line: str  # its entry in a table of contents
    words: dict[str, int]  # term frequencies
    handles: list[str]  # of its messages
    topic: str | None = None
    end_user: str | None = None

    @property
    def summary(self) -> str:
        """`line` without its bullet and its range of handles."""
        return "".join(self.line.split(" ", 2)[2:])

    def clear_text(self) -> None:
        """Remove everything that derives from the text of the messages: `words`, and the summary in `line`."""
        self.words = {}
        self.line = " ".join(self.line.split()[:2])


@dataclass
class Topic:
    """A cluster of episodes. The field names are stored."""

    id: str
    scope: str
    name: str | None = None  # set by the user
    curated: bool = False  # a rebuild keeps its episodes
    history: list[tuple[float, str]] = field(default_factory=list)  # the time and description of each edit


def save_memory(connection: sql.Connection, memory: Memory) -> None:
    """Insert or replace `memory`, with erased texts masked. A note on a deleted conversation is discarded."""
    require_exclusive_transaction(connection)  # the caller has compared it with the stored memories
    if _is_note_orphaned(connection, memory):
        return
    if masker := load_masker(connection):
        memory = replace(memory, text=masker(memory.text), quote=memory.quote and masker(memory.quote))
    row = asdict(memory) | {"sources": b"".join(memory.sources), "upstreams": "\n".join(memory.upstreams)}
    row["link"] = row.pop("prefix_hash")
    row["revision"] = compute_next_revision(connection, memory.scope) if memory.kind in DURABLE_KINDS else 0
    upsert_rows(connection, memories, [row], replace=True)


def compute_next_revision(connection: sql.Connection, scope: str) -> int:
    """Return the revision for a write of a durable memory, by which `load_memory_index` finds it. A note has zero."""
    return _get_latest_revision(connection, scope) + 1


def _get_latest_revision(connection: sql.Connection, scope: str) -> int:
    return connection.scalar(_SELECT_LATEST_REVISION, {"scope": scope}) or 0


def _is_note_orphaned(connection: sql.Connection, memory: Memory) -> bool:
    """Return whether `memory` is a note whose conversation was deleted while a model was writing it."""
    if not memory.prefix_hash:
        return False
    source = WriteSource(memory.scope, memory.conversation or "", start_time=0)
    return bool(find_deleted_sources(connection, [source])) and not find_stored_keys(
        connection, links, [memory.prefix_hash]
    )


def delete_memory(connection: sql.Connection, memory_id: str) -> None:
    connection.execute(memories.delete().where(memories.c.id == memory_id))


def load_all_memories(connection: sql.Connection, access_scope: AccessScope) -> list[Memory]:
    """Return the memories and notes in the projects of `access_scope`, whatever their upstream and end user."""
    return _load_memories(connection, filter_by_scope(memories, access_scope), memories.c.kind != "mark")


def load_readable_memories(connection: sql.Connection, access_scope: AccessScope) -> list[Memory]:
    return [memory for memory in load_all_memories(connection, access_scope) if memory.is_readable_in(access_scope)]


def load_durable_memories(connection: sql.Connection, access_scope: AccessScope) -> list[Memory]:
    """Return the durable memories in the projects of `access_scope`, whatever their upstream and end user."""
    return _load_memories(connection, filter_by_scope(memories, access_scope), _IS_DURABLE)


def load_memory_index(
    connection: sql.Connection, scope: str, end_user: str | None, previous: LoadedIndex | None = None
) -> LoadedIndex:
    """Return the index for `end_user`, reading only what has been written since `previous`.

    A deleted row leaves no revision, so after any erasure all rows are read again.
    """
    erasure_version, revision = get_erasure_version(connection), _get_latest_revision(connection, scope)
    if previous is None or previous.erasure_version != erasure_version or previous.revision > revision:
        previous = LoadedIndex()
    memory_index = previous.memory_index
    if revision > previous.revision:
        rule = AccessScope(end_user=end_user or "").build_end_user_rule()
        is_readable = filter_by_rule(memories.c.end_user, rule) | (memories.c.origin == "saved")
        is_new = memories.c.revision > previous.revision
        memory_index = memory_index.with_memories(
            _load_memories(connection, memories.c.scope == scope, is_new, is_readable)
        )
    return LoadedIndex(memory_index, revision, erasure_version)


def has_unreviewed_memories(connection: sql.Connection, scope: str) -> bool:
    """Return whether an older Trimtab has written rows, which `upgrade_memories` must review."""
    return bool(
        connection.scalar(sql.select(sql.exists().where(memories.c.scope == scope, memories.c.revision.is_(None))))
    )


def save_memory_budget(connection: sql.Connection, scope: str, budget: MemoryBudget) -> None:
    upsert_rows(connection, memory_budgets, [{"scope": scope, **budget._asdict()}], replace=True)


def load_memory_budget(connection: sql.Connection, scope: str) -> MemoryBudget | None:
    query = sql.select(*memory_budgets.c[MemoryBudget._fields]).where(memory_budgets.c.scope == scope)
    row = connection.execute(query).first()
    return MemoryBudget(*row) if row else None


def load_branch_notes(connection: sql.Connection, conversation: str, prefix_hashes: list[bytes]) -> list[Memory]:
    notes = _load_memories(connection, memories.c.conversation == conversation)
    return [note for note in notes if note.is_on_branch(prefix_hashes)]


def load_forgotten_ids(connection: sql.Connection) -> frozenset[str]:
    return frozenset(connection.scalars(sql.select(memories.c.id).where(_IS_FORGOTTEN)))


def load_forgotten_sources(connection: sql.Connection, scope: str) -> set[bytes]:
    """Return the prefix hashes of the messages that the forgotten memories of `scope` were extracted from."""
    forgotten_memories = _load_memories(connection, memories.c.scope == scope, _IS_FORGOTTEN)
    return {prefix_hash for memory in forgotten_memories for prefix_hash in memory.sources}


def _load_memories(connection: sql.Connection, *conditions: sql.ColumnElement[bool]) -> list[Memory]:
    """Return the memories that meet all `conditions`, oldest first."""
    query = memories.select().where(*conditions).order_by(memories.c.time)
    return [_decode_memory(dict(row)) for row in connection.execute(query).mappings()]


def _decode_memory(row: dict[str, Any]) -> Memory:
    sources = tuple(split_into_chunks(row.pop("sources"), HASH_BYTES))
    upstreams = tuple(filter(None, row.pop("upstreams").split("\n")))
    prefix_hash = row.pop("link")
    del row["revision"]
    return Memory(**row, prefix_hash=prefix_hash, sources=sources, upstreams=upstreams)


def load_episodes(connection: sql.Connection, access_scope: AccessScope) -> list[Episode]:
    """Return the episodes in `access_scope`, oldest first."""
    query = episodes.select().where(filter_by_access(episodes, access_scope)).order_by(episodes.c.time)
    return [_decode_episode(dict(row)) for row in connection.execute(query).mappings()]


def _decode_episode(row: dict[str, Any]) -> Episode:
    body_fields = orjson.loads(zstd.decompress(row.pop("body")))
    return Episode(**row, **body_fields)


def save_episodes(connection: sql.Connection, changed_episodes: Iterable[Episode]) -> None:
    rows = [asdict(episode) for episode in changed_episodes]
    for row in rows:
        row["body"] = zstd.compress(orjson.dumps({name: row.pop(name) for name in _EPISODE_BODY_FIELDS}))
    upsert_rows(connection, episodes, rows, replace=True)


def load_topics(connection: sql.Connection, scope: str) -> dict[str, Topic]:
    return {
        row.id: Topic(row.id, row.scope, row.name, row.curated, list(map(tuple, orjson.loads(row.history))))
        for row in connection.execute(topics.select().where(topics.c.scope == scope))
    }


def replace_topics(connection: sql.Connection, scope: str, new_topics: Iterable[Topic]) -> None:
    connection.execute(topics.delete().where(topics.c.scope == scope))
    for topic in new_topics:
        connection.execute(topics.insert(), asdict(topic) | {"history": orjson.dumps(topic.history).decode()})


def list_conversation_heads(connection: sql.Connection, scope: str) -> list[Any]:
    """Return the name of each conversation in `scope`, with the last prefix hash of its latest main call."""
    latest_ids = (
        sql.select(sql.func.max(calls.c.id)).where(calls.c.scope == scope, IS_MAIN_CALL).group_by(calls.c.conversation)
    )
    query = sql.select(calls.c.conversation, calls.c.link).where(calls.c.id.in_(latest_ids)).order_by(calls.c.id)
    return list(connection.execute(query))


def find_common_upstream(connection: sql.Connection, prefix_hashes: list[bytes]) -> str | None:
    """Return the upstream that all messages at `prefix_hashes` were first sent to, or None if there are several."""
    upstreams = set(connection.scalars(sql.select(entries.c.upstream).where(entries.c.link.in_(prefix_hashes))))
    return upstreams.pop() if len(upstreams) == 1 else None


def get_end_user(connection: sql.Connection, prefix_hashes: list[bytes]) -> str | None:
    """Return the end user who first sent the messages at `prefix_hashes`. Several are joined, and match nobody."""
    query = sql.select(entries.c.end_user).where(entries.c.link.in_(prefix_hashes), entries.c.end_user.is_not(None))
    return ",".join(sorted(connection.scalars(query.distinct()))) or None


def save_responses(connection: sql.Connection, rows: Sequence[dict[str, Any]]) -> None:
    """Store the last of `rows` for each scope and slot.

    Replicas share recent responses, since a sub-agent may start on one of them before any history contains the
    parent's response with its prompt.
    """
    latest_rows = list({(row["scope"], row["slot"]): row for row in rows}.values())
    if masker := load_masker(connection):  # a stream holds text in fragments, so it is dropped instead of masked
        latest_rows = [row for row in latest_rows if not _has_erased_text(row, masker)]
    upsert_rows(connection, replies, latest_rows, replace=True)


def _has_erased_text(row: dict[str, Any], masker: Masker) -> bool:
    response = RawResponse(*(row[name] for name in RESPONSE_COLUMNS))
    return any(mask_message(item.raw, masker) != item.raw for item in response.parse_items())


def load_latest_responses(connection: sql.Connection, scope: str) -> list[RawResponse]:
    query = sql.select(*replies.c[RESPONSE_COLUMNS]).where(replies.c.scope == scope)
    return [RawResponse(*row) for row in connection.execute(query)]
