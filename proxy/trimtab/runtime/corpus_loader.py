"""Builds every corpus, and thereby decides whose text a search may read.

A request's corpus consists of the messages in that request. Only a project key, the owner of the store, or a proven
continuation gets messages from the archive. All methods block, and may be called from any thread.
"""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cachetools import LRUCache

from trimtab.errors import NotFoundError, StoreError
from trimtab.formats.items import Item
from trimtab.history.hashing import MIN_UNGUESSABLE_DEPTH, is_cleared, is_guessable
from trimtab.prompts.continuations import Predecessor
from trimtab.prompts.episodes import EpisodeTree
from trimtab.recall.answers import create_ambiguous_handle_error
from trimtab.recall.corpus import Corpus
from trimtab.recall.index import IndexEntry, SearchIndex, build_entry
from trimtab.runtime.predecessor_chain import PredecessorChain, load_chain
from trimtab.sequences import find_last_index
from trimtab.store.archive import find_hashes_by_prefix, load_prefix_hashes
from trimtab.store.archived_items import ArchivedItems, LazyItems, load_branch_hashes
from trimtab.store.database import Database, find_stored_keys
from trimtab.store.schema import links
from trimtab.store.search_index import EntryRow, are_entries_unchanged, load_entries, load_entries_after
from trimtab.store.tombstones import get_erasure_version
from trimtab.types import AccessScope

DEFAULT_CACHE_BYTES = 128 << 20


@dataclass(frozen=True)
class _CachedIndex:
    index: SearchIndex = field(default_factory=SearchIndex)
    # For a conversation:
    tree_levels: list[list[int]] = field(default_factory=list)
    # For an access scope:
    parent_indexes: tuple[int, ...] = ()
    last_entry_id: int = 0  # of the newest row that it includes
    change_version: int = 0  # of the store, when it was last checked for deletions
    # For a predecessor:
    chain: PredecessorChain | None = None
    erasure_version: object = None
    # For a continuation:
    source_indexes: tuple[SearchIndex, ...] = ()  # those of its predecessor and of its own messages


# A conversation's last indexed prefix hash, an access scope, a predecessor, or one with a continuation's last hash.
type _CacheKey = bytes | AccessScope | Predecessor | tuple[Predecessor, bytes]


class CorpusLoader:
    def __init__(self, database: Database, cache_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        self._database = database
        # Sizes are capped so that any one index is cached.
        self._index_cache: LRUCache[_CacheKey, _CachedIndex] = LRUCache(
            cache_bytes, lambda cached: min(cached.index.size_bytes, cache_bytes * 3 // 4)
        )
        self._cache_lock = threading.Lock()

    def load_request_corpus(
        self, items: list[Item], prefix_hashes: list[bytes], indexed_end: int, has_project_key: bool
    ) -> Corpus:
        """Return a request's own history, indexed up to `indexed_end`, with results that the agent cleared restored.

        Another caller could have guessed a short history. Without a project key, nothing from the store or the cache
        is therefore used for the first messages of such a history.
        """
        is_trusted = has_project_key or not is_guessable(items, MIN_UNGUESSABLE_DEPTH - 1)
        min_trusted_length = 1 if is_trusted else MIN_UNGUESSABLE_DEPTH

        def load_original(index: int) -> Item:
            if is_cleared(items[index]) and index + 1 >= min_trusted_length:
                with contextlib.suppress(StoreError, NotFoundError):
                    return ArchivedItems(self._database, [prefix_hashes[index]])[0]
            return items[index]

        originals = LazyItems(len(items), load_original)
        with self._cache_lock:
            start = self._find_cached_length(prefix_hashes, indexed_end)
            cached = self._index_cache[prefix_hashes[start - 1]] if start >= min_trusted_length else _CachedIndex()
        start = len(cached.index.prefix_hashes)
        if start < indexed_end:
            entries = [build_entry(originals[index]) for index in range(start, indexed_end)]
            cached = _CachedIndex(
                cached.index.add_entries(prefix_hashes[start:indexed_end], entries),
                EpisodeTree(items, prefix_hashes[:indexed_end]).levels,
            )
            with self._cache_lock:
                if start > 0:
                    self._index_cache.pop(prefix_hashes[start - 1], None)
                if indexed_end >= min_trusted_length:
                    self._index_cache[prefix_hashes[indexed_end - 1]] = cached
        return Corpus(prefix_hashes, originals, cached.index, cached.tree_levels)

    def prepend_predecessor(self, corpus: Corpus, predecessor: Predecessor) -> Corpus:
        """Return the messages of `predecessor` and of those before it, followed by the request's own `corpus`."""
        earlier = self._load_predecessor_index(predecessor)
        assert earlier.chain
        earlier_hashes = earlier.chain.prefix_hashes
        earlier_items = earlier.chain.load_items(self._database)
        known_hashes = set(earlier_hashes)  # some agents keep their initial messages
        start = find_last_index(corpus.prefix_hashes, known_hashes.__contains__) + 1
        prefix_hashes = [*earlier_hashes, *corpus.prefix_hashes[start:]]

        def load_item(index: int) -> Item:
            own_index = index - len(earlier_hashes)
            return earlier_items[index] if own_index < 0 else corpus.items[start + own_index]

        items = LazyItems(len(prefix_hashes), load_item)
        own_hashes = corpus.index.prefix_hashes[start:]
        if not own_hashes:
            return Corpus(prefix_hashes, items, earlier.index, earlier.tree_levels)
        key = (predecessor, own_hashes[-1])
        with self._cache_lock:
            cached = self._index_cache.get(key)
        if cached is None or cached.source_indexes != (earlier.index, corpus.index):
            index = earlier.index.add_entries(own_hashes, corpus.index.entries[start:])
            tree_levels = EpisodeTree(items, index.prefix_hashes).levels
            cached = _CachedIndex(index, tree_levels, source_indexes=(earlier.index, corpus.index))
            with self._cache_lock:
                self._index_cache[key] = cached
        return Corpus(prefix_hashes, items, cached.index, cached.tree_levels)

    def has_predecessor_index(self, predecessor: Predecessor) -> bool:
        with self._cache_lock:
            return predecessor in self._index_cache

    def find_unindexed_range(self, prefix_hashes: list[bytes], indexed_end: int) -> range:
        """Return the indexes of the messages that `load_request_corpus` would have to index."""
        with self._cache_lock:
            return range(self._find_cached_length(prefix_hashes, indexed_end), indexed_end)

    def load_project_corpus(self, access_scope: AccessScope) -> Corpus:
        """Return all archived messages within `access_scope`."""
        with self._cache_lock:
            cached = self._index_cache.get(access_scope) or _CachedIndex()
        with self._database.read() as connection:
            change_version = self._database.get_change_version()
            if change_version != cached.change_version and not are_entries_unchanged(
                connection, access_scope, cached.last_entry_id, cached.index.prefix_hashes
            ):
                cached = _CachedIndex()  # a conversation has been deleted
            new_rows = load_entries_after(connection, access_scope, cached.last_entry_id)
        if new_rows or change_version != cached.change_version:
            cached = replace(self._append_rows(cached, new_rows), change_version=change_version)
            with self._cache_lock:
                self._index_cache[access_scope] = cached
        return self._create_archived_corpus(cached.index.prefix_hashes, cached.index, cached.parent_indexes)

    def build_partial_corpus(self, rows: Sequence[EntryRow]) -> Corpus:
        """Return the archived messages of `rows`, which the caller has filtered by access."""
        built = self._append_rows(_CachedIndex(), rows)
        return self._create_archived_corpus(built.index.prefix_hashes, built.index, built.parent_indexes)

    def load_branch_corpus(self, last_hash: bytes, ends_at_last_response: bool = False) -> Corpus:
        """Return the archived conversation that ends at `last_hash`. See `load_branch_hashes`."""
        prefix_hashes = load_branch_hashes(self._database, last_hash, ends_at_last_response)
        stored_entries = self._database.query(lambda connection: load_entries(connection, prefix_hashes))
        index = SearchIndex().add_entries(prefix_hashes, self.complete_entries(prefix_hashes, stored_entries))
        return self._create_archived_corpus(prefix_hashes, index)

    def find_branch_corpus(self, hash_prefix: bytes, access_scope: AccessScope) -> Corpus | None:
        """Return the archived conversation that ends at a handle, with an empty index, or None if there is none."""
        with self._database.read() as connection:
            candidates = find_hashes_by_prefix(connection, hash_prefix, access_scope)
            prefix_hashes = load_prefix_hashes(connection, candidates[0]) if candidates else []
        if len(candidates) > 1:
            raise create_ambiguous_handle_error(candidates)
        return self._create_archived_corpus(prefix_hashes, SearchIndex()) if prefix_hashes else None

    def complete_entries(
        self, prefix_hashes: Sequence[bytes], stored_entries: Mapping[bytes, tuple[bytes, bytes]]
    ) -> list[IndexEntry]:
        """Return an entry for each of `prefix_hashes`, building those that the indexer has not stored yet."""
        entries = {prefix_hash: IndexEntry(*fields) for prefix_hash, fields in stored_entries.items()}
        missing_hashes = [prefix_hash for prefix_hash in prefix_hashes if prefix_hash not in entries]
        for prefix_hash, item in zip(missing_hashes, ArchivedItems(self._database, missing_hashes), strict=True):
            entries[prefix_hash] = build_entry(item)
        return [entries[prefix_hash] for prefix_hash in prefix_hashes]

    def _load_predecessor_index(self, predecessor: Predecessor) -> _CachedIndex:
        """Return the cached index, unless a text has been erased or one of its conversations deleted since."""
        with self._cache_lock:
            cached = self._index_cache.get(predecessor)
        with self._database.read() as connection:
            erasure_version = get_erasure_version(connection)
            if cached and cached.chain and cached.erasure_version == erasure_version:
                last_hashes = cached.chain.last_hashes
                if len(find_stored_keys(connection, links, last_hashes)) == len(set(last_hashes)):
                    return cached
        chain = load_chain(self._database, predecessor)
        items = chain.load_items(self._database)
        unedited_hashes = [each for each in chain.prefix_hashes if each not in chain.instruction_hashes]
        stored_entries = self._database.query(lambda connection: load_entries(connection, unedited_hashes))
        entries = [
            IndexEntry(*stored_entries[prefix_hash]) if prefix_hash in stored_entries else build_entry(items[index])
            for index, prefix_hash in enumerate(chain.prefix_hashes)
        ]
        index = SearchIndex().add_entries(chain.prefix_hashes, entries)
        tree_levels = EpisodeTree(items, chain.prefix_hashes).levels
        cached = _CachedIndex(index, tree_levels, chain=chain, erasure_version=erasure_version)
        with self._cache_lock:
            self._index_cache[predecessor] = cached
        return cached

    def _find_cached_length(self, prefix_hashes: list[bytes], max_length: int) -> int:
        """Return the length of the longest prefix that has a cached index. The caller holds the lock."""
        return find_last_index(prefix_hashes, self._index_cache.__contains__, max_length) + 1

    def _append_rows(self, cached: _CachedIndex, rows: Sequence[EntryRow]) -> _CachedIndex:
        if not rows:
            return cached
        parents_by_hash = {row.link: row.parent for row in rows}
        stored_entries = {row.link: (row.passages, row.terms) for row in rows if row.passages is not None}
        new_hashes = list(_iter_depth_first(parents_by_hash))
        index = cached.index.add_entries(new_hashes, self.complete_entries(new_hashes, stored_entries))
        indexes_by_hash = {prefix_hash: number for number, prefix_hash in enumerate(index.prefix_hashes)}
        new_parent_indexes = [indexes_by_hash.get(parents_by_hash[prefix_hash], -1) for prefix_hash in new_hashes]
        parent_indexes = (*cached.parent_indexes, *new_parent_indexes)
        return _CachedIndex(index, parent_indexes=parent_indexes, last_entry_id=rows[-1].id)

    def _create_archived_corpus(
        self, prefix_hashes: Sequence[bytes], index: SearchIndex, parent_indexes: Sequence[int] | None = None
    ) -> Corpus:
        items = ArchivedItems(self._database, prefix_hashes)
        tree_levels: list[list[int]] | None = [] if parent_indexes is None else None
        return Corpus(prefix_hashes, items, index, tree_levels, parent_indexes, items.format_origin, items.prefetch)


def _iter_depth_first(parents_by_hash: Mapping[bytes, bytes | None]) -> Iterator[bytes]:
    """Order messages so that concurrent conversations are not interleaved, since ranking uses adjacent passages."""
    children: defaultdict[bytes | None, list[bytes]] = defaultdict(list)
    for prefix_hash, parent in reversed(list(parents_by_hash.items())):
        children[parent if parent in parents_by_hash else None].append(prefix_hash)
    stack = children[None]
    while stack:
        prefix_hash = stack.pop()
        yield prefix_hash
        stack += children.get(prefix_hash, ())
