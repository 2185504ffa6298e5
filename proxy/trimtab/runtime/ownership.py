"""Under the server's API key, an owner may refer only to provider-side objects that were issued to that owner."""

import asyncio
from collections.abc import Callable
from functools import partial

from cachetools import TTLCache

from trimtab.errors import CallError, StoreError
from trimtab.formats.envelope import parse_envelope
from trimtab.formats.references import Reference, find_issued_ids, find_request_references, remove_references
from trimtab.history.reader import HistoryCache, RawRequest, SharedPrefix
from trimtab.prompts.prompt import Call
from trimtab.store.access import add_upstream_objects, find_upstream_objects, hash_object_id
from trimtab.store.database import Database
from trimtab.store.writer import Writer

CACHED_ID_COUNT = 200_000
CACHE_TTL_SECONDS = 3600
MAX_INLINE_BYTES = 1 << 16  # a larger body is scanned off the event loop


class OwnershipRegistry:
    """The `upstream_objects` table behind a cache that all calls share."""

    def __init__(self, database: Database, writer: Writer) -> None:
        self._database = database
        self._writer = writer
        self._is_owned: TTLCache[bytes, bool] = TTLCache(CACHED_ID_COUNT, CACHE_TTL_SECONDS)

    async def find_owned_hashes(self, required: set[bytes], optional: set[bytes]) -> set[bytes]:
        """Return the hashes that are registered. Raises `StoreError` if a required one cannot be looked up.

        A cached miss counts only for an optional hash, because another replica may have registered it since.
        """
        cached = {object_hash: self._is_owned.get(object_hash) for object_hash in required | optional}
        owned = {object_hash for object_hash, is_owned in cached.items() if is_owned}
        uncached = (required - owned) | {object_hash for object_hash in optional if cached[object_hash] is None}
        if not uncached:
            return owned
        try:
            stored = await self._database.fetch(partial(find_upstream_objects, hashes=list(uncached)))
        except StoreError:
            if required - owned:
                raise
            return owned
        for object_hash in uncached:
            self._is_owned[object_hash] = object_hash in stored or self._is_owned.get(object_hash, False)
        return owned | stored

    async def commit_hashes(self, owner: str, hashes: set[bytes]) -> None:
        """Wait until other replicas can see `hashes`. While the store is unavailable, the write stays queued."""
        self._is_owned.update(dict.fromkeys(hashes, True))
        await self._writer.commit(partial(add_upstream_objects, owner=owner, hashes=hashes))

    def enqueue_hashes(self, owner: str, hashes: set[bytes]) -> None:
        self._is_owned.update(dict.fromkeys(hashes, True))
        self._writer.enqueue(partial(add_upstream_objects, owner=owner, hashes=hashes))


class OwnershipGuard:
    """Checks one call's references and registers the ids in its responses.

    It runs outside the request loop's error boundary, so no mode or fallback skips it.
    """

    def __init__(self, registry: OwnershipRegistry, history_cache: HistoryCache, call: Call) -> None:
        self._registry = registry
        self._api_format = call.api_format
        self._owner = call.grant.owner
        self._history_cache = history_cache
        self._scope = call.grant.scope
        self._hash_id = partial(hash_object_id, call.grant.owner, call.upstream.api_url)
        self._includes_response_id = False
        self._ids_to_remove: set[str] = set()
        self._issued_ids: set[str] = set()
        self._pending_hashes: set[bytes] = set()

    async def check_request(self, body: bytes) -> None:
        """Raise `CallError` if `body` depends on an object that was not issued to this owner."""
        prefix = self._history_cache.find_shared_prefix(RawRequest(self._api_format, self._scope, body))
        references = await run_scan(partial(self._scan_request, prefix=prefix), body)
        required = {object_hash for reference, object_hash in references.items() if not reference.removable_span}
        try:
            owned = await self._registry.find_owned_hashes(required, set(references.values()) - required)
        except StoreError as error:
            raise CallError(503, "trimtab_store", "Trimtab cannot reach its store to check an object id.") from error
        for reference, object_hash in references.items():
            if object_hash in owned:
                continue
            if not reference.removable_span:
                raise CallError(
                    403,
                    "trimtab_object_not_owned",
                    f"`{reference.field}` names an object that this owner did not receive through Trimtab. "
                    "Under the server's API key, send the content itself instead of an id.",
                )
            self._ids_to_remove.add(reference.object_id)

    def _scan_request(self, body: bytes, prefix: SharedPrefix | None) -> dict[Reference, bytes]:
        known_elements = prefix.history.envelope.elements[: prefix.element_count] if prefix else []
        envelope = parse_envelope(body, self._api_format.history_field, known_elements)
        known_items = []
        if prefix and envelope.elements[: prefix.element_count] == known_elements:
            known_items = (prefix.history.system_items + prefix.history.items)[: prefix.element_count]
        references = find_request_references(envelope, self._api_format, known_items)
        self._includes_response_id = self._api_format.is_response_referable(envelope)
        return {reference: self._hash_id(reference.object_id) for reference in references}

    async def remove_unowned_ids(self, body: bytes) -> bytes:
        """Return an outgoing body without the unowned ids that `check_request` found it does not depend on."""
        if not self._ids_to_remove:
            return body
        return await run_scan(
            partial(remove_references, api_format=self._api_format, object_ids=self._ids_to_remove), body
        )

    def collect_ids(self, data: bytes) -> None:
        """Read the issued ids from a whole response or from the data of one event."""
        new_ids = find_issued_ids(data, self._api_format, self._includes_response_id) - self._issued_ids
        self._issued_ids |= new_ids
        self._pending_hashes.update(map(self._hash_id, new_ids))

    async def commit_ids(self) -> None:
        hashes, self._pending_hashes = self._pending_hashes, set()
        if hashes:
            await self._registry.commit_hashes(self._owner, hashes)

    def close(self) -> None:
        """Register the ids of a response that was interrupted before `commit_ids`."""
        if self._pending_hashes:
            self._registry.enqueue_hashes(self._owner, self._pending_hashes)


async def run_scan[T](scan: Callable[[bytes], T], body: bytes) -> T:
    return scan(body) if len(body) <= MAX_INLINE_BYTES else await asyncio.to_thread(scan, body)
