"""Parses a request body into a `History`, at a cost that depends on its new bytes."""

import random
from bisect import bisect_left, insort
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import orjson

from trimtab.formats.base import ApiFormat
from trimtab.formats.call_pairing import pair_results
from trimtab.formats.client_tools import count_tools
from trimtab.formats.content import BINDING_MODELS
from trimtab.formats.envelope import Envelope, create_invalid_json_error, parse_envelope
from trimtab.formats.items import Item, RequestOptions, count_stable_items, resolve_visibility
from trimtab.formats.jsonbytes import has_elements
from trimtab.handles import CONVERSATION_NAME_BYTES
from trimtab.history.end_users import CallerHeaders, is_app_user, read_end_user
from trimtab.history.hashing import PrefixHasher, SlotLoader, is_cleared
from trimtab.projects import get_project
from trimtab.sequences import find_last_index
from trimtab.tokens.sizes import Feature, SizeVector, measure_items, measure_schemas

NEIGHBOR_COUNT = 3  # cached bodies on each side of a new one, in sorted order, that are checked for a common prefix
UNSTABLE_MESSAGE_COUNT = 3  # in the last few messages, agents move cache breakpoints and replace reminders
MAX_EMPTY_SCHEMAS_LENGTH = 4  # `null` or `[]`

# The memory that a cached history uses, as measured on coding sessions.
MEMORY_BYTES_PER_TOKEN = 8
MEMORY_BYTES_PER_ITEM = 2500
MEMORY_BYTES_PER_HISTORY = 20_000
TRIMMED_MEMORY_MULTIPLIER = 2  # a trim also caches an analysis of each item, and edited copies


@dataclass(frozen=True, eq=False)
class History:
    """A parsed request."""

    api_format: ApiFormat
    scope: str
    envelope: Envelope
    options: RequestOptions
    system_items: list[Item]  # the leading system messages
    items: list[Item]  # all other messages; every message index refers to this list
    prefix_hashes: list[bytes]  # one for each of `items`
    has_references: bool = False  # some item only refers to content on the server
    upstream: str = ""  # the URL that the request is addressed to
    cleared_mask: int = 0  # a bit for each of `items` whose result the agent has replaced with a placeholder
    end_user: str | None = None  # see `end_users`
    conversation: str = ""  # derived from the initial messages, until `conversations` has assigned it
    messages_size: SizeVector = field(default_factory=lambda: measure_items([]))
    trimmed_prefix_cache: dict[Any, Any] = field(default_factory=dict)  # see `trimtab.engine.rendering`
    original: History | None = None  # set if this is a copy whose tools Trimtab has changed

    @property
    def has_server_side_items(self) -> bool:
        """Whether part of the history is only on the server, where it can be neither counted nor trimmed."""
        return self.options.has_server_side_history or self.has_references

    @property
    def as_received(self) -> History:
        """The same request with all of the client's tools."""
        return self.original or self

    @cached_property
    def size(self) -> SizeVector:
        return self.messages_size + self._options_size

    @cached_property
    def static_prefix_size(self) -> SizeVector:
        """The size of the system prompt and the tools, which no trim removes."""
        return measure_items(self.system_items) + self._options_size

    @cached_property
    def _options_size(self) -> SizeVector:
        instructions = self.options.instructions
        return measure_schemas(self.options.schemas) + measure_items([instructions] if instructions else [])

    @cached_property
    def static_prefix(self) -> list[Item]:
        """The system prompt, wherever it is in the body, followed by the tools that have a field of their own."""
        has_schemas = len(self.options.schemas) > MAX_EMPTY_SCHEMAS_LENGTH
        tools_item = _create_tools_item(self.options.schemas) if has_schemas else None
        return list(filter(None, (self.options.instructions, *self.system_items, tools_item)))

    @property
    def has_tools(self) -> bool:
        return len(self.options.schemas) > MAX_EMPTY_SCHEMAS_LENGTH or any(item.schemas for item in self.system_items)

    @cached_property
    def tools(self) -> bytes:
        """The JSON array in which the client declares its tools, wherever it is in the body."""
        arrays = [self.envelope.get_raw("tools"), *(item.schemas for item in self.system_items)]
        return next(filter(has_elements, arrays), b"")

    @cached_property
    def tool_count(self) -> int:
        return count_tools(self.tools)

    @cached_property
    def initial_length(self) -> int:
        """The number of messages before the model's first response."""
        return _count_initial_messages(self.items)

    @cached_property
    def initial_size(self) -> SizeVector:
        return measure_items(self.items[: self.initial_length])

    @cached_property
    def previous_request_length(self) -> int:
        """The number of messages in the previous request, which is all those before the model's last response."""
        return find_last_index(self.items, lambda item: item.role != "assistant", self.find_response_end()) + 1

    def find_response_end(self, before: int | None = None) -> int:
        """Return the index after the model's last message in `items[:before]`, or 0 if there is none."""
        return find_last_index(self.items, lambda item: item.role == "assistant", before) + 1


class RawRequest(NamedTuple):
    """A request body, and what is known about it from its path and its headers."""

    api_format: ApiFormat
    scope: str
    body: bytes
    upstream: str = ""
    headers: CallerHeaders = CallerHeaders()
    is_run: bool = False  # it carries a key of `trimtab run`
    path_model: str = ""  # the model or the deployment that its path names


class SharedPrefix(NamedTuple):
    """An earlier request whose first `element_count` messages, system ones included, a new body repeats exactly."""

    history: History
    element_count: int

    @property
    def byte_count(self) -> int:
        return self.history.envelope.elements[self.element_count - 1][1]


class HistoryParser:
    """Parses bodies. Equal messages share one `Item`, and so everything that is cached for it. It is thread-safe."""

    def __init__(self) -> None:
        self._hasher = PrefixHasher()
        self._items: WeakValueDictionary[tuple[str, str, bytes], Item] = WeakValueDictionary()

    def parse_history(
        self,
        request: RawRequest,
        prefix: SharedPrefix | None = None,
        load_slot: SlotLoader | None = lambda _slot_id: [],
        measure: Callable[[list[Item]], SizeVector] | None = measure_items,
    ) -> History:
        """Parse `request`, reusing the messages of `prefix`. If `measure` is None, no tokenizer is used."""
        api_format, body = request.api_format, request.body
        known_spans = prefix.history.envelope.elements[: prefix.element_count] if prefix else []
        envelope = parse_envelope(body, api_format.history_field, known_spans, api_format.wrapper_fields)
        options = api_format.parse_options(envelope)
        end_user = read_end_user(envelope, options.instructions, request.headers, request.is_run)
        hash_root = _get_hash_root(request, end_user)
        if prefix and (
            envelope.elements[: len(known_spans)] != known_spans
            or hash_root != _get_hash_root(request, prefix.history.end_user)
        ):
            prefix = None

        new_spans = envelope.elements[prefix.element_count if prefix else 0 :]
        new_items = [self.parse_item(api_format, request.scope, body[start:end]) for start, end in new_spans]
        if prefix and any(item.is_summary for item in new_items):  # it changes the visibility of every earlier item
            return self.parse_history(request, None, load_slot, measure)
        if prefix:
            earlier = prefix.history
            known_count = prefix.element_count - len(earlier.system_items)
            new_items = _resolve_items(api_format, earlier.items[:known_count], new_items)
            system_items, items = earlier.system_items, earlier.items[:known_count] + new_items
            known_hashes = earlier.prefix_hashes[:known_count]
            known_size = earlier.messages_size - measure_items(earlier.items[known_count:])
            cleared_mask = earlier.cleared_mask % (1 << known_count)
            unchecked_items = system_items + items if earlier.has_references else new_items
        else:
            new_items = unchecked_items = _resolve_items(api_format, [], new_items)
            system_items, items = _split_system_items(new_items)
            known_hashes, known_size, cleared_mask = [], measure_items([]), 0

        cleared_mask += sum(1 << index for index in range(len(known_hashes), len(items)) if is_cleared(items[index]))
        prefix_hashes = self._hasher.compute_hashes(items, hash_root, known_hashes, load_slot)
        history = History(
            api_format=api_format,
            scope=request.scope,
            envelope=envelope,
            options=_apply_path_model(options, request.path_model),
            system_items=system_items,
            items=items,
            prefix_hashes=prefix_hashes,
            has_references=any(item.is_server_side for item in unchecked_items),
            upstream=request.upstream,
            cleared_mask=cleared_mask,
            end_user=end_user,
            conversation=_get_default_conversation(items, prefix_hashes),
            messages_size=known_size + measure(new_items) if measure else known_size,
            trimmed_prefix_cache=dict(prefix.history.trimmed_prefix_cache) if prefix else {},
        )
        if measure:
            _ = history.size  # counts large tool definitions now, while the caller may be off the event loop
        return history

    def parse_item(self, api_format: ApiFormat, scope: str, raw: bytes) -> Item:
        key = (api_format.name, scope, raw)
        try:
            return self._items.get(key) or self._items.setdefault(key, api_format.parse_item(raw))
        except ValueError as error:
            raise create_invalid_json_error(error) from error


def parse_unmeasured_history(request: RawRequest) -> History:
    """Parse `request` with no cache, no store and no tokenizer."""
    return HistoryParser().parse_history(request, measure=None)


class _CacheEntry(NamedTuple):
    sort_key: tuple[str, str, bytes]  # the scope, the API format and the body
    key: bytes
    history: History
    byte_count: int
    sequence_number: int


class HistoryCache:
    """The latest request of each branch, so that the next one can skip the bytes that it repeats.

    It evicts the older of two random entries. Strict LRU would miss on every call once the agents that take turns
    need slightly more than `max_bytes`.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._byte_count = 0
        self._entries: dict[bytes, _CacheEntry] = {}
        self._sorted_entries: list[_CacheEntry] = []  # bodies with the longest common prefix are neighbors
        self._sequence_numbers = count()
        self._random = random.Random(0)

    def find_shared_prefix(self, request: RawRequest) -> SharedPrefix | None:
        """Return the cached request with which `request` shares the most bytes."""
        sort_key = (request.scope, request.api_format.name, request.body)
        index = bisect_left(self._sorted_entries, sort_key, key=lambda entry: entry.sort_key)
        candidates = []
        for entry in self._sorted_entries[max(index - NEIGHBOR_COUNT, 0) : index + NEIGHBOR_COUNT]:
            history = entry.history
            stable_count = count_stable_items(history.items, max(len(history.items) - UNSTABLE_MESSAGE_COUNT, 0))
            if stable_count and history.scope == request.scope and history.api_format is request.api_format:
                candidates.append(SharedPrefix(history, len(history.system_items) + stable_count))
        for prefix in sorted(candidates, key=lambda prefix: -prefix.byte_count):
            if request.body.startswith(memoryview(prefix.history.envelope.body)[: prefix.byte_count]):
                return prefix
        return None

    def add_history(self, history: History) -> None:
        """Cache `history`, replacing the previous request of its branch."""
        history = history.as_received
        if not history.prefix_hashes:
            return
        response_end = history.find_response_end()
        if response_end:
            previous_length = history.previous_request_length
            for length in (previous_length, history.find_response_end(previous_length)):
                self._remove_entry(history.prefix_hashes[length - 1])
        key = history.prefix_hashes[response_end - 1]
        self._remove_entry(key)
        byte_count = min(_estimate_memory_bytes(history), self._max_bytes)
        while self._byte_count + byte_count > self._max_bytes:
            sample = self._random.sample(self._sorted_entries, min(2, len(self._sorted_entries)))
            self._remove_entry(min(sample, key=lambda entry: entry.sequence_number).key)
        sort_key = (history.scope, history.api_format.name, history.envelope.body)
        entry = self._entries[key] = _CacheEntry(sort_key, key, history, byte_count, next(self._sequence_numbers))
        insort(self._sorted_entries, entry, key=lambda entry: entry.sort_key)
        self._byte_count += byte_count

    def _remove_entry(self, key: bytes) -> None:
        if entry := self._entries.pop(key, None):
            index = next(index for index, other in enumerate(self._sorted_entries) if other is entry)
            del self._sorted_entries[index]
            self._byte_count -= entry.byte_count


def _estimate_memory_bytes(history: History) -> int:
    """Include the body, its copy in the items, the parsed messages and everything that is cached for them."""
    token_count = int(history.size[Feature.TOKENS])
    parsed_bytes = MEMORY_BYTES_PER_TOKEN * token_count + MEMORY_BYTES_PER_ITEM * len(history.items)
    if history.trimmed_prefix_cache:
        parsed_bytes *= TRIMMED_MEMORY_MULTIPLIER
    return 2 * len(history.envelope.body) + parsed_bytes + MEMORY_BYTES_PER_HISTORY


def _resolve_items(api_format: ApiFormat, known_items: list[Item], new_items: list[Item]) -> list[Item]:
    """Return `new_items` with the fields that depend on the items around them."""
    if api_format.pairs_results_by_order:
        new_items = pair_results(known_items, new_items)
    return resolve_visibility(known_items, new_items)


def _apply_path_model(options: RequestOptions, model: str) -> RequestOptions:
    if options.model or not model:
        return options
    return replace(options, model=model, binds_thinking=options.binds_thinking or bool(BINDING_MODELS.search(model)))


def _get_hash_root(request: RawRequest, end_user: str | None) -> str:
    """In a project, each user of an application has a separate tree, because its checkpoints hold their memories."""
    root = f"{request.api_format.name}\0{request.scope}"
    return f"{root}\0{end_user}" if get_project(request.scope) and is_app_user(end_user) else root


def _count_initial_messages(items: list[Item]) -> int:
    """An assistant message at index 0 is a greeting, not a response."""
    return next((index for index, item in enumerate(items) if index and item.role == "assistant"), len(items))


def _get_default_conversation(items: list[Item], prefix_hashes: list[bytes]) -> str:
    return prefix_hashes[_count_initial_messages(items) - 1][:CONVERSATION_NAME_BYTES].hex() if items else ""


@lru_cache(maxsize=32)
def _create_tools_item(schemas: bytes) -> Item:
    return Item(b'{"role":"system","tools":%b}' % orjson.dumps(schemas.decode(errors="replace")), b"", "system")


def _split_system_items(items: list[Item]) -> tuple[list[Item], list[Item]]:
    system_count = next((index for index, item in enumerate(items) if item.role != "system"), len(items))
    return items[:system_count], items[system_count:]
