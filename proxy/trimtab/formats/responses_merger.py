"""Merging OpenAI responses into one whose output and id stay valid in a request that bypasses the proxy.

A reasoning item is buffered until the next item shows whether it led to an internal call (see `OutputFilter`).

A stored response with an internal call is not valid as `previous_response_id`, because the call has no output. The
client must get the last round's id, and SDKs reject an id that changes within a stream. So a stored stream is deferred
until its text looks like the answer, and client calls beside an internal call are discarded for the model to repeat.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any, NamedTuple

import orjson

from trimtab.formats import jsonbytes
from trimtab.formats.base import (
    KEEPALIVE_SECONDS,
    MAX_PREAMBLE_LENGTH,
    ResponseMerger,
    encode_named_event,
)
from trimtab.formats.framing import KEEPALIVE_EVENT
from trimtab.formats.jsonbytes import as_count, as_dict, as_key, as_list, as_text, get_path, get_type_name

type KeyedItem = tuple[Any, dict[str, Any]]

_TERMINAL_TYPES = ("response.completed", "response.incomplete", "response.failed")
_REPLACEMENT_ID_DIGITS = 48
# The ids of other types, such as hosted tool calls, name data on the server and cannot be replaced.
_ID_PREFIXES = {"message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}


class OutputFilter:
    """Removes the output items for which `should_remove` is true, such that the remaining items are valid as input.

    The provider rejects a reasoning item without the item that followed it, and an item id without the reasoning that
    preceded it. So reasoning is removed with its following item, and later items get ids that it does not know.
    Items are added in order. A `key` identifies one item across the events of a stream.
    """

    def __init__(self, should_remove: Callable[[Any], bool]) -> None:
        self._should_remove = should_remove
        self._is_removed: dict[Any, bool] = {}
        self._replacement_ids: dict[Any, str] = {}
        self._undecided_reasoning: set[Any] = set()
        self._is_last_reasoning_removed = False
        self.has_removed_items = False

    def add_item(self, key: Any, item: Any) -> None:
        if key in self._is_removed or key in self._undecided_reasoning:
            return
        item_type = get_type_name(item)
        if item_type == "reasoning":
            self._undecided_reasoning.add(key)
            return
        is_removed = self._should_remove(item)
        self._is_removed[key] = is_removed
        self.has_removed_items |= is_removed
        self.decide_reasoning(is_removed)
        if self._is_last_reasoning_removed and item_type in _ID_PREFIXES and (item_id := as_text(item.get("id"))):
            digest = hashlib.sha256(item_id.encode(errors="replace")).hexdigest()
            self._replacement_ids[key] = f"{_ID_PREFIXES[item_type]}_{digest[:_REPLACEMENT_ID_DIGITS]}"

    def decide_reasoning(self, is_removed: bool) -> None:
        """Keep or remove the reasoning items that have no following item yet."""
        if self._undecided_reasoning:
            self._is_removed |= dict.fromkeys(self._undecided_reasoning, is_removed)
            self._undecided_reasoning.clear()
            self._is_last_reasoning_removed = is_removed

    def is_undecided(self, key: Any) -> bool:
        return key in self._undecided_reasoning

    def is_removed(self, key: Any) -> bool:
        return self._is_removed.get(key, False)

    def get_replacement_id(self, key: Any) -> str | None:
        return self._replacement_ids.get(key)

    def filter_output(self, items: Iterable[KeyedItem]) -> list[dict[str, Any]]:
        """Return the remaining `items` of a finished response. No key is undecided afterwards."""
        items = list(items)
        for key, item in items:
            self.add_item(key, item)
        self.decide_reasoning(self.has_removed_items)
        return [
            item | {"id": self._replacement_ids[key]} if key in self._replacement_ids else item
            for key, item in items
            if not self._is_removed[key]
        ]


class _Event(NamedTuple):
    raw: bytes
    data: dict[str, Any]
    item_key: Any = None


class ResponsesMerger(ResponseMerger):
    def __init__(self, *tool_names: str) -> None:
        self._is_stored: Any = None
        self._last_sent_at = monotonic()
        super().__init__(*tool_names)

    def _reset_round(self) -> None:
        if self.is_continuation:
            self._close_round()
        else:  # the first attempt, or a retry of it
            self._announced_response: dict[str, Any] | None = None  # from the client's `response.created`
            self._sequence_number = -1
            self._output_count = 0
            self._earlier_output: list[dict[str, Any]] = []
            self._earlier_events: list[dict[str, Any]] = []  # of earlier rounds, while the stream is deferred
        self._filter = OutputFilter(self._is_internal_call)
        self._started_items: dict[Any, Any] = {}
        self._finished_items: list[KeyedItem] = []
        self._client_indexes: dict[Any, int] = {}
        self._text_length = 0
        self._initial_events: list[_Event] = []
        self._buffered_events: deque[_Event] = deque()
        self._terminal_events: list[bytes | dict[str, Any]] = []

    def filter_event(self, event: bytes, data: bytes) -> list[bytes]:
        events = self._receive_event(event, data)
        is_buffering = self._buffered_events or self._initial_events
        if is_buffering and not events and monotonic() - self._last_sent_at >= KEEPALIVE_SECONDS:
            events = [self._create_keepalive()]
        if events:
            self._last_sent_at = monotonic()
        return events

    def flush_events(self) -> list[bytes]:
        events = self._flush_all_events()
        for event in self._terminal_events:
            if isinstance(event, dict) and isinstance(event.get("response"), dict):
                event = event | {"response": self._merge_response(event["response"])}
            events.append(event if isinstance(event, bytes) else self._renumber_event(event))
        return events

    def filter_body(self, body: bytes) -> bytes:
        if not isinstance(response := jsonbytes.parse_json_or_none(body), dict):
            return body
        self._read_final_response(response)
        merged = self._merge_response(response) if self.has_internal_call else self._remove_tool_declaration(response)
        return body if merged == response else orjson.dumps(merged)

    def get_round_elements(self) -> list[bytes]:
        items = [item for _, item in self._finished_items]
        if self._discards_client_calls():
            items = OutputFilter(self._is_client_call).filter_output(enumerate(items))
        return convert_output_to_input(items, is_stored=self._is_stored is not False)

    def _receive_event(self, raw: bytes, data: bytes) -> list[bytes]:
        event = jsonbytes.parse_json_or_none(data)
        if not isinstance(event, dict):
            if data and self.has_internal_call:  # some servers end with [DONE]
                self._terminal_events.append(raw)
                return []
            return [*self._flush_all_events(), raw] if data else [raw]
        event_type = get_type_name(event)
        response = event.get("response")
        if isinstance(response, dict) and event_type in _TERMINAL_TYPES:
            self._read_final_response(response)
        elif isinstance(response, dict):
            return self._receive_lifecycle_event(_Event(raw, event))
        elif event_type != "error":
            return self._receive_item_event(_Event(raw, event, _get_item_key(event)))
        if self.has_internal_call:
            self._terminal_events.append(event)
            return []
        return [*self._flush_all_events(), self._encode_event(_Event(raw, event))]

    def _receive_lifecycle_event(self, event: _Event) -> list[bytes]:
        if self._announced_response is None:
            self._is_stored = event.data["response"].get("store", self._is_stored)
            self._initial_events.append(event)
            return [] if self._is_deferred() else self._open_stream()
        if not self.is_continuation:
            self._buffered_events.append(event)
        return self._flush_decided_events()

    def _receive_item_event(self, event: _Event) -> list[bytes]:
        event_type = event.data.get("type")
        item = event.data.get("item")
        key = event.item_key
        if key is not None and key not in self._started_items:
            if item is None and isinstance(key, str) and self._filter.has_removed_items:
                return []  # llama.cpp gives a call's deltas an id that its first event lacks
            self._add_item(key, item)
        if event_type == "response.output_item.done" and isinstance(item, dict):
            self._finished_items.append((key, item))
        elif event_type == "response.reasoning_text.delta":
            self._filter.decide_reasoning(is_removed=False)  # servers that stream plain reasoning do not pair it
        elif (
            event_type == "response.output_text.delta"
            and get_path(self._started_items.get(key), "phase") != "commentary"
        ):
            self._text_length += len(as_text(event.data.get("delta")))
        self._buffered_events.append(event)
        if not self._is_deferred():
            return self._flush_decided_events()
        is_answer = get_path(item, "phase") == "final_answer" or self._text_length > MAX_PREAMBLE_LENGTH
        if is_answer and not self._filter.has_removed_items:
            return self._open_stream() + self._flush_decided_events()
        return []

    def _add_item(self, key: Any, item: Any) -> None:
        self._started_items[key] = item
        self._filter.add_item(key, item)
        self.has_internal_call |= self._filter.has_removed_items

    def _read_final_response(self, response: dict[str, Any]) -> None:
        """Add the output of `response`. Streamed items take precedence: only they always hold encrypted reasoning."""
        self._is_stored = response.get("store", self._is_stored)
        if not self._finished_items:
            output = enumerate(as_list(response.get("output")))
            self._finished_items = [(index, item) for index, item in output if isinstance(item, dict)]
        for key, item in self._finished_items:
            self._add_item(key, item)

    def _close_round(self) -> None:
        """Keep the client's part of a round after which the model continues."""
        if self._discards_client_calls():
            self._filter = OutputFilter(lambda item: self._is_internal_call(item) or self._is_client_call(item))
            for key, item in self._started_items.items():
                self._filter.add_item(key, item)
        self._earlier_output += self._filter.filter_output(self._finished_items)
        self._earlier_events += filter(None, map(self._translate_event, self._buffered_events))

    def _is_deferred(self) -> bool:
        return bool(self._is_stored) and self._announced_response is None

    def _discards_client_calls(self) -> bool:
        return self._is_deferred() and self._filter.has_removed_items

    def _is_internal_call(self, item: Any) -> bool:
        return get_type_name(item) == "function_call" and item.get("name") in self.tool_names

    def _is_client_call(self, item: Any) -> bool:
        needs_output = get_path(item, "call_id") or get_path(item, "type") == "mcp_approval_request"
        return bool(needs_output) and not self._is_internal_call(item)

    def _open_stream(self) -> list[bytes]:
        """Announce the current round's id, and send the events of earlier rounds after it."""
        events = list(map(self._encode_event, self._initial_events))
        if self._initial_events:
            self._announced_response = self._remove_tool_declaration(self._initial_events[0].data["response"])
        events += map(self._renumber_event, self._earlier_events)
        self._initial_events = []
        self._earlier_events = []
        return events

    def _flush_decided_events(self) -> list[bytes]:
        events = []
        while self._buffered_events and not self._filter.is_undecided(self._buffered_events[0].item_key):
            event = self._buffered_events.popleft()
            if (translated := self._translate_event(event)) is not None:
                events.append(self._encode_event(event, translated))
        return events

    def _flush_all_events(self) -> list[bytes]:
        self._filter.decide_reasoning(self._filter.has_removed_items)
        return self._open_stream() + self._flush_decided_events()

    def _translate_event(self, event: _Event) -> dict[str, Any] | None:
        """Return the event's data with the client's index and id for its item, or None if the item is removed."""
        data = event.data
        key = event.item_key
        if key is None:
            return data
        if self._filter.is_removed(key):
            return None
        if key not in self._client_indexes:
            self._client_indexes[key] = self._output_count
            self._output_count += 1
        if self.has_internal_call and "output_index" in data:
            data = data | {"output_index": self._client_indexes[key]}
        if item_id := self._filter.get_replacement_id(key):
            if "item" in data:
                return data | {"item": as_dict(data["item"]) | {"id": item_id}}
            return data | {"item_id": item_id}
        return data

    def _encode_event(self, event: _Event, translated: dict[str, Any] | None = None) -> bytes:
        """Encode `event`, with the data `translated` if it is given. Return its original bytes if nothing changed."""
        data = translated or event.data
        if isinstance(data.get("response"), dict):
            data = data | {"response": self._remove_tool_declaration(data["response"])}
        if self.has_internal_call:
            return self._renumber_event(data)
        self._sequence_number = as_count(data.get("sequence_number")) or 0
        return event.raw if data == event.data else encode_named_event(data)

    def _renumber_event(self, data: dict[str, Any]) -> bytes:
        self._sequence_number += 1
        return encode_named_event(
            data | {"sequence_number": self._sequence_number} if "sequence_number" in data else data
        )

    def _create_keepalive(self) -> bytes:
        """Return an event, since some idle timeouts ignore comments. Before `response.created`, return a comment."""
        if self._announced_response is None:
            return KEEPALIVE_EVENT
        fields = {"sequence_number": self._sequence_number, "response": self._announced_response}
        return encode_named_event({"type": "response.in_progress"} | fields)

    def _remove_tool_declaration(self, response: dict[str, Any]) -> dict[str, Any]:
        tools = as_list(response.get("tools"))
        return (
            response | {"tools": [tool for tool in tools if get_path(tool, "name") not in self.tool_names]}
            if tools
            else response
        )

    def _merge_response(self, response: dict[str, Any]) -> dict[str, Any]:
        output = self._earlier_output + self._filter.filter_output(self._finished_items)
        merged = self._remove_tool_declaration(response) | {"output": output}
        if response_id := get_path(self._announced_response, "id"):
            merged["id"] = response_id
        return merged


def convert_output_to_input(items: list[dict[str, Any]], is_stored: bool) -> list[bytes]:
    """Omit reasoning that is neither stored nor included. It is not valid as input, and then no item id is."""
    items = [{key: value for key, value in item.items() if value is not None} for item in items]
    if not is_stored and any(map(_is_empty_reasoning, items)):
        items = [item for item in items if not _is_empty_reasoning(item)]
        items = [{key: value for key, value in item.items() if key != "id"} for item in items]
    return list(map(orjson.dumps, items))


def _get_item_key(event: dict[str, Any]) -> Any:
    """Return the key of the event's output item. Some servers omit `output_index`."""
    item_id = event.get("item_id") or get_path(event, "item", "id") or get_path(event, "item", "call_id")
    return as_key(event.get("output_index", item_id))


def _is_empty_reasoning(item: dict[str, Any]) -> bool:
    return item.get("type") == "reasoning" and not (item.get("encrypted_content") or item.get("content"))
