"""The history behind each response id, in a cache and in the store."""

import contextlib
import secrets
import threading
from dataclasses import dataclass, field
from functools import partial

from cachetools import LRUCache, TTLCache

from trimtab.errors import StoreError
from trimtab.formats.responses_chain import create_not_found_error
from trimtab.history.chains import ChainEntry, compute_chain_key
from trimtab.store.chained_responses import ChainedResponse, load_chain_entry, save_chained_responses
from trimtab.store.database import Database
from trimtab.store.tombstones import WriteSource
from trimtab.store.writer import BatchedWrite, Writer

CACHE_TTL_SECONDS = 6 * 3600  # less than the shortest retention, so that no entry outlives a pruned conversation
ENTRY_OVERHEAD_BYTES = 600
# For the responses that exist only on open connections. An eviction makes a client reconnect and resend its history.
CONNECTION_CACHE_BYTES = 512 << 20
MAX_CONNECTION_IDS = 1024


@dataclass
class ChainConnection:
    """A WebSocket connection, on which a response can be continued even if the provider does not store it.

    Each stream of the connection has a shallow copy.
    """

    is_upstream_stateful: bool = False  # the provider has a connection too, and keeps the latest response on it
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32))
    keys: LRUCache[bytes, None] = field(default_factory=lambda: LRUCache(MAX_CONNECTION_IDS))  # of those responses
    latest_key: bytes = b""  # of this stream


class ChainRegistry:
    """The `chained_responses` table behind a cache that all calls share."""

    def __init__(self, database: Database, writer: Writer, cache_bytes: int) -> None:
        self.erasure_count = 0
        self._database = database
        self._writer = writer
        self._cache: TTLCache[bytes, ChainEntry] = TTLCache(
            cache_bytes, CACHE_TTL_SECONDS, getsizeof=partial(_measure_entry, max_bytes=cache_bytes)
        )
        self._connection_cache: LRUCache[bytes, ChainEntry] = LRUCache(
            CONNECTION_CACHE_BYTES, getsizeof=partial(_measure_entry, max_bytes=CONNECTION_CACHE_BYTES)
        )
        self._cache_lock = threading.Lock()  # a query reads the cache from its thread

    def _get_cached_entry(self, key: bytes) -> ChainEntry | None:
        with self._cache_lock:
            return self._cache.get(key)

    async def load_entry(self, key: bytes, response_id: str) -> ChainEntry | None:
        if entry := self._get_cached_entry(key):
            return entry
        query = partial(load_chain_entry, key=key, response_id=response_id, get_cached_entry=self._get_cached_entry)
        with contextlib.suppress(StoreError):
            if entry := await self._database.fetch(query):
                return entry
            await self._writer.flush()
            return await self._database.fetch(query)
        return None

    def cache_entry(self, key: bytes, entry: ChainEntry) -> None:
        """Keep the parent of `entry` for a retry or a sibling, and drop the one before it."""
        with self._cache_lock:
            parent = self._cache.get(entry.parent_key) if entry.parent_key else None
            if parent and parent.parent_key:
                self._cache.pop(parent.parent_key, None)
            self._cache[key] = entry

    async def save_record(self, record: ChainedResponse, source: WriteSource, is_urgent: bool) -> None:
        """With `is_urgent`, wait until another replica can see `record`."""
        write = BatchedWrite(save_chained_responses, [record])
        if is_urgent and self._database.is_shared:
            await self._writer.commit(write, kind="histories", source=source)
        else:
            self._writer.enqueue(write, kind="histories", source=source)

    def clear_cache(self) -> None:
        """Call this after an erasure. An open connection keeps its entries, as a client keeps its own history."""
        self.erasure_count += 1
        with self._cache_lock:
            self._cache.clear()

    def find_connection_entry(self, connection: ChainConnection, response_id: str) -> ChainEntry | None:
        """Raise `CallError` if `connection` has had this response and lost it. A client then resends its history."""
        key = compute_chain_key(connection.secret, response_id)
        if key in connection.keys and key not in self._connection_cache:
            raise create_not_found_error()
        return self._connection_cache.get(key)

    def cache_connection_entry(self, connection: ChainConnection, response_id: str, entry: ChainEntry) -> None:
        """Keep only the latest response of each stream, as a provider does."""
        self._connection_cache.pop(connection.latest_key, None)
        key = connection.latest_key = compute_chain_key(connection.secret, response_id)
        connection.keys[key] = None
        self._connection_cache[key] = entry

    def release_connection(self, connection: ChainConnection) -> None:
        for key in connection.keys:
            self._connection_cache.pop(key, None)


def _measure_entry(entry: ChainEntry, max_bytes: int) -> int:
    return min(entry.memory_bytes + ENTRY_OVERHEAD_BYTES, max_bytes)
