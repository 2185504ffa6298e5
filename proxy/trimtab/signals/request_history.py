"""Keeps the recent requests and the health of each conversation. After a restart, it loads the last request."""

import math
from dataclasses import dataclass, field, replace

import msgspec
from cachetools import LRUCache

from trimtab.errors import StoreError
from trimtab.history.reader import History
from trimtab.signals.fingerprints import PromptFingerprint
from trimtab.signals.health import HealthTracker
from trimtab.store.calls import load_request_history
from trimtab.store.database import Database
from trimtab.store.proxy_calls import ProxyCall, find_latest_refresh

# In memory, of one conversation: forks, sub-agents, and prompts from before a change. The others are in the store.
MAX_BRANCHES = 16
MAX_CACHED_MESSAGES = 150_000  # about 100 bytes each
MAX_CACHED_ENDINGS = 4096

# The memory that each object takes, in units of one message.
_CONVERSATION_OVERHEAD = 50
_FINGERPRINT_OVERHEAD = 20


@dataclass
class RequestHistory:
    """The latest request on each branch of one conversation."""

    fingerprints: list[PromptFingerprint] = field(default_factory=list)  # oldest first
    health: HealthTracker = field(default_factory=HealthTracker)
    is_restored: bool = False  # it was loaded from the store, so its other branches are unknown
    has_evicted: bool = False  # it has had more than `MAX_BRANCHES` branches
    has_main_request: bool = False  # at least one of its calls was not an auxiliary request
    summary_time: float = 0  # when a summary request, which uses the same cache entry, last started or ended
    last_refresh: ProxyCall | None = None

    def has_previous(self, history: History) -> bool:
        """Return whether the request that `history` follows, unedited, is among the fingerprints."""
        return any(
            fingerprint.history_length >= history.previous_request_length and fingerprint.is_in_history(history)
            for fingerprint in self.fingerprints
        )

    def find_previous(self, history: History) -> PromptFingerprint | None:
        """Return the request that `history` follows, even if the client has since edited that request's messages."""
        previous_length = history.previous_request_length

        def rank_candidate(fingerprint: PromptFingerprint) -> tuple[bool, bool, int, float]:
            is_ancestor = fingerprint.is_in_history(history)
            return (
                is_ancestor and fingerprint.history_length >= previous_length,
                fingerprint.history_length == previous_length,
                fingerprint.history_length if is_ancestor else 0,
                fingerprint.time,
            )

        return max(self.fingerprints, key=rank_candidate, default=None)

    def find_last_compatible(self, current: PromptFingerprint, history: History) -> PromptFingerprint | None:
        """Return the latest unexpired request in `history` that has the static prefix and options of `current`."""
        candidates = (
            fingerprint
            for fingerprint in self.fingerprints
            if fingerprint.has_same_static_prefix(current)
            and fingerprint.option_hashes == current.option_hashes
            and fingerprint.is_in_history(history)
            and current.time - fingerprint.renewal_time <= (fingerprint.ttl_seconds or math.inf)
        )
        return max(candidates, key=lambda fingerprint: fingerprint.history_length, default=None)

    def add(self, current: PromptFingerprint) -> None:
        """Add `current`, and drop the requests that it extends."""
        self.fingerprints = [
            fingerprint
            for fingerprint in self.fingerprints
            if not (fingerprint.has_same_static_prefix(current) and fingerprint.is_prefix_of(current))
        ]
        self.append_fingerprint(current)

    def append_fingerprint(self, fingerprint: PromptFingerprint) -> None:
        self.has_evicted |= len(self.fingerprints) >= MAX_BRANCHES
        self.fingerprints = [*self.fingerprints, fingerprint][-MAX_BRANCHES:]


class RequestHistoryCache:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._requests_by_conversation: LRUCache[str, RequestHistory] = LRUCache(MAX_CACHED_MESSAGES, _estimate_size)
        self._conversation_by_ending: LRUCache[tuple[str, bytes], str] = LRUCache(MAX_CACHED_ENDINGS)

    async def load(self, history: History) -> RequestHistory:
        """Return the earlier requests of the conversation of `history`."""
        conversation, previous_length = history.conversation, history.previous_request_length
        if requests := self._requests_by_conversation.get(conversation):
            # The previous call may have gone to another replica or an earlier process, or have been evicted.
            is_incomplete = self._database.is_shared or requests.is_restored or requests.has_evicted
            if previous_length and is_incomplete and not requests.has_previous(history):
                await self._restore(requests, history)
            return requests
        if not previous_length:
            return RequestHistory()
        # Editing the initial messages starts a new conversation. The old one is recognized by how it ended.
        old_conversation = self._conversation_by_ending.get(_get_ending_key(history, previous_length), "")
        if requests := self._requests_by_conversation.get(old_conversation):
            return replace(requests)
        requests = RequestHistory()
        await self._restore(requests, history)
        return self._requests_by_conversation.setdefault(conversation, requests)

    def save(self, history: History, requests: RequestHistory) -> None:
        self._requests_by_conversation[history.conversation] = requests
        self._conversation_by_ending.pop(_get_ending_key(history, history.previous_request_length), None)
        if history.find_response_end():
            self._conversation_by_ending[_get_ending_key(history, len(history.items))] = history.conversation

    def set_summary_time(self, conversation: str, summary_time: float) -> None:
        if requests := self._requests_by_conversation.get(conversation):
            requests.summary_time = summary_time

    def add_refresh(self, history: History, refresh: ProxyCall) -> None:
        """Record that `refresh` has renewed the cache entry of the request with `history`."""
        if requests := self._requests_by_conversation.get(history.conversation):
            requests.last_refresh = refresh
            for fingerprint in requests.fingerprints:
                if fingerprint.prefix_hash == history.prefix_hashes[-1]:
                    fingerprint.refresh_time = refresh.time

    async def _restore(self, requests: RequestHistory, history: History) -> None:
        """Add the stored request that `history` follows, its cache refresh and the mitigations to `requests`."""
        conversation = history.conversation
        links = [history.prefix_hashes[history.previous_request_length - 1], history.prefix_hashes[-1]]  # or a retry
        try:
            (encoded, mitigation_turns), refresh = await self._database.fetch(
                lambda connection: (
                    load_request_history(connection, conversation, links),
                    find_latest_refresh(connection, conversation),
                )
            )
        except StoreError:
            return
        stored = msgspec.msgpack.decode(encoded, type=PromptFingerprint) if encoded else None
        if stored and (stored.prefix_hash in links or all(old.time < stored.time for old in requests.fingerprints)):
            requests.append_fingerprint(stored)
            requests.is_restored = True
            if refresh and refresh.time > stored.time:
                stored.refresh_time, requests.last_refresh = refresh.time, refresh
        health = requests.health
        health.mitigation_count = max(health.mitigation_count, len(mitigation_turns))
        health.last_mitigation_turn = max([health.last_mitigation_turn, *mitigation_turns])


def _get_ending_key(history: History, length: int) -> tuple[str, bytes]:
    """Return a key for the last response and the last message in `history.items[:length]`."""
    ending = history.items[max(history.find_response_end(length) - 1, 0) : length]
    return history.scope, ending[0].content_hash + ending[-1].content_hash if ending else b""


def _estimate_size(requests: RequestHistory) -> int:
    size = sum(_FINGERPRINT_OVERHEAD + fingerprint.history_length for fingerprint in requests.fingerprints)
    return min(_CONVERSATION_OVERHEAD + size, MAX_CACHED_MESSAGES)
