"""An immutable index of durable memories, with which the work of a call does not depend on their number."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, islice

from trimtab.memory.records import Memory
from trimtab.text.terms import extract_terms

MAX_MATCH_COUNT = 100
PERSISTENT_KINDS = ("instruction", "preference")  # these apply to every conversation, whatever its subject

type _Postings = Mapping[Hashable, dict[str, None]]  # memory ids by key, oldest first


@dataclass(frozen=True)
class MemoryIndex:
    memories_by_id: Mapping[str, Memory] = field(default_factory=dict)
    end_users: frozenset[str | None] = frozenset()
    _postings: _Postings = field(default_factory=dict)  # for the keys of `_list_keys`

    def with_memories(self, memories: Iterable[Memory]) -> MemoryIndex:
        """Return a copy in which `memories`, ordered oldest first, are added or replace those with their ids."""
        memories_by_id, postings, end_users = dict(self.memories_by_id), dict(self._postings), set(self.end_users)
        copied_keys: set[Hashable] = set()

        def get_writable_ids(key: Hashable) -> dict[str, None]:
            if key not in copied_keys:
                copied_keys.add(key)
                postings[key] = postings.get(key, {}).copy()
            return postings[key]

        for memory in memories:
            old_memory = memories_by_id.get(memory.id)
            keys = _list_keys(memory)
            # A memory whose date is unchanged keeps its position.
            kept_keys = keys if old_memory and old_memory.time == memory.time else set()
            for key in _list_keys(old_memory) - kept_keys if old_memory else ():
                del get_writable_ids(key)[memory.id]
            for key in keys:
                get_writable_ids(key)[memory.id] = None
            memories_by_id[memory.id] = memory
            end_users.add(memory.end_user)
        return MemoryIndex(memories_by_id, frozenset(end_users), postings)

    def iter_persistent(self) -> Iterator[Memory]:
        """Yield the active instructions and preferences, newest first."""
        return self._iter_memories("persistent")

    def iter_other_active(self) -> Iterator[Memory]:
        """Yield the active decisions and facts, newest first."""
        return self._iter_memories("other")

    def iter_superseded(self, prefix_hashes: Iterable[bytes]) -> Iterator[Memory]:
        """Yield the superseded memories that were stated in a message at one of `prefix_hashes`."""
        return chain.from_iterable(map(self._iter_memories, filter(self._postings.__contains__, prefix_hashes)))

    def find_matches(self, terms: Iterable[int], is_eligible: Callable[[Memory], bool]) -> list[Memory]:
        """Return up to `MAX_MATCH_COUNT` eligible active memories with any of `terms`, from the rarest term on."""
        rarest_first = sorted(terms, key=lambda term: (self.count_matches(term), term))
        memories = filter(is_eligible, chain.from_iterable(map(self._iter_memories, rarest_first)))
        return list(islice(iter_unique(memories), MAX_MATCH_COUNT))

    def count_matches(self, term: int) -> int:
        return len(self._postings.get(term, ()))

    def count_active(self) -> int:
        return sum(len(self._postings.get(key, ())) for key in ("persistent", "other"))

    def _iter_memories(self, key: Hashable) -> Iterator[Memory]:
        return map(self.memories_by_id.__getitem__, reversed(self._postings.get(key, {})))


def iter_unique(memories: Iterable[Memory]) -> Iterator[Memory]:
    seen_ids = set()
    for memory in memories:
        if memory.id not in seen_ids:
            seen_ids.add(memory.id)
            yield memory


@lru_cache(maxsize=32_768)
def extract_term_set(text: str) -> frozenset[int]:
    return frozenset(extract_terms(text).tolist())


def _list_keys(memory: Memory) -> set[Hashable]:
    if memory.state == "current":
        return {"persistent" if memory.kind in PERSISTENT_KINDS else "other", *extract_term_set(memory.text)}
    return set(memory.sources) if memory.state == "superseded" else set()
