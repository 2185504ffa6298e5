"""Prefix hashes, which are the identity of a conversation.

Agents resend their whole history, so each message is hashed onto the hash before it, starting from the project. Two
requests share a prefix hash only if they share every message up to it. The leading system prompt and the tools are
excluded, because agents change them incidentally.

The one exception is a tool result that the agent has since replaced with a placeholder. Its slot is determined by the
preceding hash and its call ids, so it keeps the hash of the original, and later plans still apply. That holds only if
the slot has had a single original, and only for plans so deep in the history that only its owner could have sent the
surrounding messages.
"""

import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakSet

from cachetools import LRUCache

from trimtab.formats.items import Item, cache_per_item
from trimtab.sequences import find_last_index
from trimtab.text.notices import is_placeholder

MIN_UNGUESSABLE_ID_LENGTH = 8  # with ids like "call_1", two callers could reach one slot with different results
MIN_UNGUESSABLE_DEPTH = 16  # messages
CACHED_SLOT_COUNT = 20_000

# Returns the stored prefix hashes of the results in a slot.
type SlotLoader = Callable[[bytes], list[bytes]]

# Items that took the hash of a different original. Real output that only resembles a placeholder keeps its own hash.
_substituted_items: WeakSet[Item] = WeakSet()


class SlotNotLoadedError(Exception):
    """Hashing needs stored data, and no `SlotLoader` was given. Repeating the call with one is safe."""


@dataclass(slots=True)
class _Slot:
    prefix_hashes: frozenset[bytes] = frozenset()  # of the results seen here; two suffice to show that it is ambiguous
    is_loaded: bool = False


def compute_slot_id(parent_hash: bytes, item: Item) -> bytes | None:
    """Return the position of a message of tool results in the tree, independent of the results' content."""
    call_ids = [part.call_id for part in item.parts if part.call_id is not None]
    if not call_ids or min(map(len, call_ids)) < MIN_UNGUESSABLE_ID_LENGTH:
        return None
    return hashlib.sha256(parent_hash + "\0".join([*call_ids, item.message_text]).encode()).digest()[:16]


@cache_per_item
def is_cleared(item: Item) -> bool:
    """Return whether the agent has replaced a tool result in `item` with a placeholder."""
    return any(is_placeholder(part.text) for part in item.parts if part.call_id is not None)


def is_guessable(items: list[Item], depth: int) -> bool:
    """Return whether another caller could have reached the hash at `depth` without having the cleared results."""
    return depth < MIN_UNGUESSABLE_DEPTH and has_substituted_items(items[:depth])


def has_substituted_items(items: list[Item]) -> bool:
    """Return whether any of `items` is a placeholder that has the hash of the result that it replaced."""
    return any(item in _substituted_items for item in items)


class PrefixHasher:
    """Computes prefix hashes, and remembers which results each slot has held. It is thread-safe."""

    def __init__(self) -> None:
        self._slots: LRUCache[bytes, _Slot] = LRUCache(CACHED_SLOT_COUNT)
        self._lock = threading.Lock()

    def compute_hashes(
        self, items: list[Item], root: str, known_hashes: list[bytes], load_slot: SlotLoader | None
    ) -> list[bytes]:
        """Return the prefix hash of each of `items`. `known_hashes` are those of the leading items."""
        prefix_hashes = list(known_hashes)
        last_response_index = find_last_index(items, lambda item: item.role == "assistant")
        for index in range(len(prefix_hashes), len(items)):
            item = items[index]
            parent_hash = prefix_hashes[-1] if prefix_hashes else hashlib.sha256(root.encode()).digest()
            prefix_hash = own_hash = hashlib.sha256(parent_hash + item.content_hash).digest()
            if slot_id := compute_slot_id(parent_hash, item):
                is_placeholder_item = index < last_response_index and is_cleared(item)
                prefix_hash = self._resolve_slot(slot_id, own_hash, is_placeholder_item, load_slot)
            if prefix_hash != own_hash:
                _substituted_items.add(item)
            prefix_hashes.append(prefix_hash)
        return prefix_hashes

    def _resolve_slot(
        self, slot_id: bytes, own_hash: bytes, is_placeholder_item: bool, load_slot: SlotLoader | None
    ) -> bytes:
        with self._lock:
            slot = self._slots.setdefault(slot_id, _Slot())
        if is_placeholder_item and not slot.is_loaded:
            if load_slot is None:
                raise SlotNotLoadedError
            stored_hashes = load_slot(slot_id)
            slot.prefix_hashes |= set(stored_hashes)
            slot.is_loaded = True
        if is_placeholder_item and len(slot.prefix_hashes) == 1:
            return min(slot.prefix_hashes)
        if len(slot.prefix_hashes) < 2:
            slot.prefix_hashes |= {own_hash}
        return own_hash
