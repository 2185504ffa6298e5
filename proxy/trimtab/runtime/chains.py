"""Turns a request that continues a response by its id into one with a whole history, and each prompt back again.

The request loop between the two sees an ordinary call. `trimtab.history.chains` has the values.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

import orjson

from trimtab.formats.envelope import MAX_BODY_BYTES, MAX_MESSAGE_COUNT, Envelope
from trimtab.formats.jsonbytes import parse_json_or_none
from trimtab.formats.responses_chain import (
    ChainRequest,
    OutputCollector,
    ResponseOutput,
    build_chained_body,
    create_not_found_error,
    is_not_found_error,
    join_elements,
    may_hold_output,
    may_name_previous_response,
    parse_chain_request,
)
from trimtab.history.chains import EMPTY_UPSTREAM_HISTORY, ChainEntry, UpstreamHistory, compute_chain_key
from trimtab.history.end_users import read_end_user
from trimtab.history.hashing import has_substituted_items
from trimtab.history.reader import History
from trimtab.prompts.prompt import Call
from trimtab.runtime.chain_registry import ChainConnection, ChainRegistry
from trimtab.store.archive import compute_message_id
from trimtab.store.chained_responses import ChainedResponse, encode_output
from trimtab.store.tombstones import WriteSource

type FetchResponse = Callable[[str], Awaitable[Any]]  # returns the provider's stored response with an id, or None

MAX_INLINE_BYTES = 1 << 20  # a larger body is split off the event loop


class ChainedCall:
    """One call's part in a chain. A call that names no earlier response may still be the first of one."""

    def __init__(self, registry: ChainRegistry, call: Call, connection: ChainConnection | None = None) -> None:
        self.call = call  # with the whole history, once `rebuild_history` has found it
        self.received_body = call.body
        self._registry = registry
        self._connection = connection
        self._erasure_count = registry.erasure_count
        self._request: ChainRequest | None = None
        self._parent: ChainEntry | None = None
        self._parent_key: bytes | None = None
        self._history: History | None = None
        self._is_recording = False
        self._is_stored = False

        self._candidates: list[UpstreamHistory] = []  # that a prompt may extend, newest first
        self._sent_prompt = b""
        self._sent_body = b""
        self._sent_base: UpstreamHistory | None = None  # what `_sent_body` continues; None if that is unknown
        self._upstream_collector = OutputCollector(is_stored=False)
        self._client_collector = OutputCollector(is_stored=False)

    # The request.

    @property
    def may_continue_response(self) -> bool:
        return may_name_previous_response(self.received_body)

    async def rebuild_history(self, fetch_response: FetchResponse) -> None:
        """Give `call` its whole history, if this caller's earlier calls have shown it."""
        self._erasure_count = self._registry.erasure_count
        request = self._request = await _parse_request(self.received_body)
        if not (request.previous_id and request.is_continuable):
            return
        key = None
        parent = self._connection and self._registry.find_connection_entry(self._connection, request.previous_id)
        if not parent:
            key = self._compute_key(request.envelope, request.previous_id)
            parent = await self._load_stored_parent(key, request.previous_id, fetch_response)
        if not parent or len(parent.elements) + len(self.received_body) > MAX_BODY_BYTES:
            return
        if parent.message_count + len(request.envelope.elements) >= MAX_MESSAGE_COUNT:
            return
        self.call = replace(self.call, body=request.build_full_body(parent.elements))
        self._parent_key, self._parent = key, parent
        self._candidates = [parent.upstream] if parent.upstream else []

    async def _load_stored_parent(
        self, key: bytes, response_id: str, fetch_response: FetchResponse
    ) -> ChainEntry | None:
        parent = await self._registry.load_entry(key, response_id)
        if parent and parent.is_pending:
            parent = _add_background_output(parent, await fetch_response(response_id))
        if parent:
            self._cache_unless_erased(key, parent)
        return parent

    def _cache_unless_erased(self, key: bytes, entry: ChainEntry) -> None:
        if self._erasure_count == self._registry.erasure_count:
            self._registry.cache_entry(key, entry)

    def _compute_key(self, envelope: Envelope, response_id: str) -> bytes:
        """A project key and an end user give access to a project's text. Without one, the API key has to match."""
        call = self.call
        if call.grant.project:
            identity = read_end_user(envelope, None, call.end_user_headers, is_run=call.grant.run is not None)
        else:
            identity = call.credential_hash.hex()
        return compute_chain_key(orjson.dumps([call.grant.scope, call.upstream.api_url, identity]), response_id)

    def set_history(self, history: History) -> None:
        """`history` is parsed from `call`. Without it, the response is not recorded."""
        self._history = history
        self._is_stored = history.options.is_stored
        is_continuable = self._is_stored or self._connection is not None
        self._is_recording = is_continuable and not (history.has_server_side_items or self.call.is_token_count)
        self._client_collector = OutputCollector(self._is_stored)

    # Each prompt.

    async def shorten_prompt(self, prompt_body: bytes, may_return_received_body: bool) -> bytes:
        """Return the request to send for `prompt_body`: without the messages that the provider already holds."""
        if self._parent and (previous_round := await self._build_upstream_history()):
            self._candidates.insert(0, previous_round)
        self._upstream_collector = OutputCollector(self._is_stored)
        self._sent_prompt = prompt_body
        self._sent_base, self._sent_body = self._select_body(prompt_body, may_return_received_body)
        return self._sent_body

    def _select_body(self, prompt_body: bytes, may_return_received_body: bool) -> tuple[UpstreamHistory | None, bytes]:
        parent, request = self._parent, self._request
        if not (parent and request):
            return EMPTY_UPSTREAM_HISTORY, prompt_body
        base = next(filter(None, (candidate.match_prompt(prompt_body) for candidate in self._candidates)), None)
        if base:
            previous_id, byte_count = base.response_id, base.byte_count
        elif parent.is_stored and self._history and self._history.has_server_side_items:
            # This history cannot be trimmed, so only the provider's own chain is sure to fit.
            previous_id, byte_count = request.previous_id, len(parent.elements)
        else:
            return EMPTY_UPSTREAM_HISTORY, prompt_body
        is_same_split = (previous_id, byte_count) == (request.previous_id, len(parent.elements))
        if is_same_split and prompt_body is self.call.body and may_return_received_body:
            return base, self.received_body
        return base, build_chained_body(prompt_body, previous_id, byte_count)

    def recover_from_error(self, error_body: bytes) -> bool:
        """Return whether to send the prompt again, whole, because the provider's connection has lost its start.

        The same error for a stored response goes to the client: the response has been deleted, or has expired.
        """
        parent, base = self._parent, self._sent_base
        if not (parent and base and base.response_id and is_not_found_error(error_body)):
            return False
        if parent.is_stored and parent.upstream and parent.upstream.response_id == base.response_id:
            return False
        self._candidates = []
        return True

    # The response.

    def needs_event(self, event: bytes) -> bool:
        return self._is_recording and may_hold_output(event)

    def read_upstream_data(self, data: bytes, is_event: bool) -> None:
        if self._is_recording:
            _collect_data(self._upstream_collector, data, is_event)

    async def read_client_data(self, data: bytes, is_event: bool) -> None:
        """Call this before the client gets `data`. If that ends the response, the client may continue it at once."""
        if self._is_recording:
            _collect_data(self._client_collector, data, is_event)
            if output := self._client_collector.output:
                self._is_recording = False
                await self._record_response(output)

    async def record_empty_response(self, response_id: str) -> None:
        """Record a response with no output that Trimtab has given by itself, on a connection."""
        if self._request and self._request.previous_id and not self._parent:
            raise create_not_found_error()
        await self._cache_response(ResponseOutput(response_id, [], is_stored=False), upstream=None)

    async def _record_response(self, output: ResponseOutput) -> None:
        history = self._history
        assert history
        # A client that has resent a history is unlikely to continue by id, so its entry is built only on demand.
        is_likely_continued = bool(self._parent) or not history.find_response_end()
        is_cached = is_likely_continued if output.is_stored else self._connection is not None
        upstream = await self._build_upstream_history() if is_cached else None
        entry = await self._cache_response(output, upstream) if is_cached else None
        if not (output.is_stored and _is_archived_verbatim(history)):
            return
        if upstream and upstream.response_id != output.response_id:
            upstream = None
        if entry:
            is_verbatim = upstream is not None and upstream.elements == entry.elements
        else:
            is_verbatim = self._sent_prompt is self.call.body
        record = ChainedResponse(
            id=self._compute_key(history.envelope, output.response_id),
            scope=history.scope,
            conversation=history.conversation,
            link=history.prefix_hashes[-1],
            parent=self._parent_key,
            system_ids=b"".join(
                compute_message_id(item, history.api_format.name, history.scope) for item in history.system_items
            ),
            body=encode_output(output.elements),
            is_verbatim=is_verbatim,
            upstream_byte_count=upstream.byte_count if upstream else None,
            upstream_checksum=upstream.checksum if upstream else None,
        )
        source = WriteSource(history.scope, history.conversation, self.call.time)
        await self._registry.save_record(record, source, is_urgent=is_likely_continued)

    async def _cache_response(self, output: ResponseOutput, upstream: UpstreamHistory | None) -> ChainEntry:
        request = self._request or await _parse_request(self.received_body)
        earlier_elements = self._parent.elements if self._parent else b""
        elements = join_elements(earlier_elements, request.elements, *output.elements or ())
        if upstream and upstream.elements == elements:
            upstream = upstream._replace(elements=elements)  # to share the memory
        message_count = len(self._history.items) + len(output.elements or ()) if self._history else 0
        entry = ChainEntry(
            elements, upstream, self._parent_key, message_count, output.is_stored, is_pending=output.elements is None
        )
        if self._connection and not output.is_stored:
            self._registry.cache_connection_entry(self._connection, output.response_id, entry)
        else:
            self._cache_unless_erased(self._compute_key(request.envelope, output.response_id), entry)
        return entry

    async def _build_upstream_history(self) -> UpstreamHistory | None:
        """Return what the provider holds after its latest response, or None if no request can continue that."""
        output = self._upstream_collector.output
        is_on_connection = self._connection is not None and self._connection.is_upstream_stateful
        if not (output and self._sent_base and (output.is_stored or is_on_connection)):
            return None
        is_received_request = self._sent_body is self.received_body
        request = self._request if self._request and is_received_request else await _parse_request(self._sent_body)
        return self._sent_base.append_elements(
            output.response_id, join_elements(request.elements, *output.elements or ())
        )


async def _parse_request(body: bytes) -> ChainRequest:
    if len(body) <= MAX_INLINE_BYTES:
        return parse_chain_request(body)
    return await asyncio.to_thread(parse_chain_request, body)


def _collect_data(collector: OutputCollector, data: bytes, is_event: bool) -> None:
    if is_event:
        collector.read_event(data)
    else:
        collector.read_document(parse_json_or_none(data))


def _add_background_output(entry: ChainEntry, response: Any) -> ChainEntry | None:
    """Return `entry` with the output in the provider's `response`, or None if that has not finished."""
    collector = OutputCollector(is_stored=True)
    collector.read_document(response)
    if collector.output is None or collector.output.elements is None:
        return None
    return entry.add_output(collector.output.elements)


def _is_archived_verbatim(history: History) -> bool:
    """The archive has the original of a result that the agent has cleared, and that may be another caller's."""
    return bool(history.items) and not (history.cleared_mask and has_substituted_items(history.items))
