"""Relays responses from the upstream to the client. A rejection is buffered, so that it can be retried unseen."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from compression import zstd
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple, Protocol

import orjson
from multidict import CIMultiDict

from trimtab.errors import CallError
from trimtab.formats.base import ResponseMerger
from trimtab.formats.framing import (
    SSE,
    EventDecoder,
    Framing,
    get_event_data,
    is_json_document,
    is_truncated_json,
    terminate_last_event,
)
from trimtab.formats.items import ParsedResponse, RetryableError
from trimtab.formats.jsonbytes import parse_json_or_none
from trimtab.formats.registry import RawResponse, get_non_streaming_url
from trimtab.formats.schema_merger import SchemaMerger
from trimtab.formats.upstream_errors import is_invalid_request, parse_retryable_error
from trimtab.handles import redact_keys_in_bytes
from trimtab.prompts.prompt import Call, Prompt
from trimtab.runtime.chains import ChainedCall
from trimtab.runtime.headers import build_upstream_headers, filter_forwarded_headers
from trimtab.runtime.ownership import OwnershipGuard
from trimtab.runtime.transport import ResponseWriter, Route, Transport, UpstreamResponse
from trimtab.signals.trace import CallTrace
from trimtab.store.proxy_calls import ProxyCallPurpose
from trimtab.upstreams import PURPOSE_HEADER

# A stream's initial events carry no output. They are buffered this long, in case an error follows immediately. A later
# error is still retried, and the new stream then continues after the initial events that the client already has.
INITIAL_BUFFER_SECONDS = 0.05
MAX_RESPONSE_BYTES = 256 << 20  # of a response that is kept in memory
MAX_RAW_RESPONSE_BYTES = 4 << 20
KEEPALIVE_INTERVAL_SECONDS = 5
LISTING_TIMEOUT_SECONDS = 5
MODEL_LOADING_TIMEOUT_SECONDS = 300

RETRYABLE_STATUSES = (429, 500, 502, 503, 504, 529)
MAX_RESENDS = 3
INITIAL_DELAY_SECONDS = 0.5
MAX_DELAY_SECONDS = 60  # the SDKs ignore a longer Retry-After too


class Exchange(Protocol):
    """The provider and the client, as the request loop sees them."""

    async def fetch_json(self, path: str, body: dict[str, Any] | None, /) -> Any:
        """Ask the upstream about itself. Return None if it gives no answer."""

    async def send_prompt(self, prompt: Prompt) -> ParsedResponse:
        """Send `prompt`, and read just far enough to tell whether it was rejected."""

    async def wait_to_resend(self, attempt_index: int, /) -> bool:
        """If the latest response is a temporary failure, wait as long as it asks and return True."""

    async def wait_for_task(self, task: asyncio.Task[None], prompt: Prompt, is_stream: bool, /) -> bool:
        """Wait for `task` before the first request. Return whether the client's stream had to be started meanwhile.

        `prompt` approximates the one that will be sent. Cancelling this does not cancel `task`.
        """

    async def relay_response(self) -> list[bytes] | None:
        """Relay the latest response except for its end, and complete its `ParsedResponse`.

        Once the model has called Trimtab's tool, return its output as elements of a history.
        """

    def get_raw_response(self) -> RawResponse | None: ...

    async def finish_response(self) -> None: ...


class ClientRequest(NamedTuple):
    route: Route
    headers: Mapping[str, str]
    encoded_body: bytes  # as received, possibly compressed; it is what goes upstream if nothing changes


@dataclass
class _UpstreamReader:
    """The progress of reading one upstream response."""

    prompt: Prompt
    upstream: UpstreamResponse
    response: ParsedResponse
    decoder: EventDecoder | None  # None if the response is not a stream
    skips_initial_events: bool  # the client has them from an earlier attempt
    buffered: list[bytes] = field(default_factory=list)  # events, or the whole body
    raw_body: bytearray = field(default_factory=bytearray)
    byte_count: int = 0
    has_ended: bool = False
    is_whole_document: bool = False  # the body is complete even without the API format's terminal event

    async def read_chunk(self, *, is_kept_in_memory: bool) -> bytes:
        chunk = await self.upstream.read_chunk()
        self.byte_count += len(chunk)
        if is_kept_in_memory:
            _check_response_size(self.byte_count)
        return chunk


class ProxyRequestError(Exception):
    """A request of Trimtab's own has failed. The message is the reason for its record, and quotes no response."""

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status


@dataclass(frozen=True)
class ProxyChannel:
    """Sends a request of Trimtab's own with the route and the headers of a call. It holds that call's credentials."""

    request: ClientRequest = field(repr=False)
    transport: Transport
    ownership: OwnershipGuard | None
    admit_request: Callable[[], bool]  # counts a request toward the caller's rate limit
    framing: Framing = SSE

    async def send_request(self, body: bytes, purpose: ProxyCallPurpose, timeout_seconds: float) -> bytes:
        """Return the body of a successful response, in SSE if it is a stream. Otherwise raise `ProxyRequestError`."""
        try:
            async with asyncio.timeout(timeout_seconds):
                status, response_body = await self._fetch_response(body, purpose)
        except TimeoutError:
            raise ProxyRequestError(f"the model did not finish within {timeout_seconds} s") from None
        except CallError:
            raise ProxyRequestError("the connection failed or timed out") from None
        if status >= 300:
            raise ProxyRequestError(f"the response has status {status}", status)
        return response_body

    async def _fetch_response(self, body: bytes, purpose: ProxyCallPurpose) -> tuple[int, bytes]:
        route = self.request.route
        if purpose == "cache-refresh":
            route = route._replace(url=get_non_streaming_url(route.url))
        excluded = ("content-length", "content-encoding", "idempotency-key")
        headers = build_upstream_headers(self.request.headers, route.credentials, *excluded)
        headers.update({"Accept-Encoding": "identity", "Content-Type": "application/json", PURPOSE_HEADER: purpose})
        if self.ownership:
            body = await self.ownership.remove_unowned_ids(body)
        with contextlib.closing(await self.transport.send_request("POST", route, headers, body)) as upstream:
            response_body = await _read_body(upstream)
        if _is_stream(upstream, self.framing):
            decoder = self.framing.create_decoder()
            response_body = b"".join([*decoder.feed(response_body), *decoder.feed(b"")])
        return upstream.status, response_body


async def fetch_json(request: ClientRequest, transport: Transport, url: str, body: dict[str, Any] | None = None) -> Any:
    """Return the document at the upstream's `url`, with the credentials of `request`, or None if there is none."""
    route = request.route._replace(url=url)
    excluded = ("content-length", "content-encoding", "accept-encoding", "accept")
    headers = build_upstream_headers(request.headers, route.credentials, *excluded)
    headers[PURPOSE_HEADER] = "discovery"
    if body:
        headers.setdefault("Content-Type", "application/json")
    with contextlib.suppress(CallError, TimeoutError):
        async with asyncio.timeout(MODEL_LOADING_TIMEOUT_SECONDS if body else LISTING_TIMEOUT_SECONDS):
            method, data = ("POST", orjson.dumps(body)) if body else ("GET", None)
            with contextlib.closing(await transport.send_request(method, route, headers, data)) as upstream:
                return parse_json_or_none(await _read_body(upstream)) if upstream.status == 200 else None
    return None


class HttpExchange:
    """The `Exchange` of a real call."""

    def __init__(
        self,
        call: Call,
        request: ClientRequest,
        transport: Transport,
        writer: ResponseWriter,
        trace: CallTrace,
        ownership: OwnershipGuard | None = None,
        chain: ChainedCall | None = None,
    ) -> None:
        """`ownership` is set if the call uses the server's API key, and `chain` if its API format has chains."""
        self._chain = chain
        self._call = call
        self._request = request
        self._transport = transport
        self._writer = writer
        self._trace = trace
        self._ownership = ownership
        self._current_reader: _UpstreamReader | None = None
        self._merger: ResponseMerger | None = None  # set once a prompt has offered Trimtab's tool
        self._encoder = call.framing.create_encoder()
        self._has_sent_initial_events = False
        self._is_json_response_open = False  # the client has the headers of a non-streaming response, and whitespace

    @property
    def _reader(self) -> _UpstreamReader:
        assert self._current_reader
        return self._current_reader

    async def fetch_json(self, path: str, body: dict[str, Any] | None) -> Any:
        return await fetch_json(self._request, self._transport, self._request.route.upstream.build_url(path), body)

    async def send_prompt(self, prompt: Prompt) -> ParsedResponse:
        response = await self._send_request(prompt)
        if self._chain and response.status >= 400 and self._chain.recover_from_error(self._reader.buffered[0]):
            return await self._send_request(prompt)
        return response

    async def _send_request(self, prompt: Prompt) -> ParsedResponse:
        self.close()
        headers, body = await self._build_request(prompt)
        send_time = perf_counter()
        upstream = await self._transport.send_request("POST", self._request.route, headers, body)
        is_stream = _is_stream(upstream, self._call.framing)
        reader = self._current_reader = _UpstreamReader(
            prompt=prompt,
            upstream=upstream,
            response=ParsedResponse(upstream.status, sent_at=send_time),
            decoder=self._call.framing.create_decoder() if is_stream else None,
            skips_initial_events=self._has_sent_initial_events,
        )
        if self._merger:
            self._merger.start_round()
        elif prompt.internal_tool_names and prompt.has_output_schema:
            self._merger = SchemaMerger(self._call.api_format, *prompt.internal_tool_names)
        elif prompt.internal_tool_names:
            self._merger = self._call.api_format.merger_class(*prompt.internal_tool_names)
        await (self._read_initial_events() if is_stream else self._read_whole_body())
        if upstream.status == 200 and reader.has_ended and not reader.byte_count:
            reader.response.retryable_error = RetryableError("empty_response")
        return reader.response

    async def wait_to_resend(self, attempt_index: int) -> bool:
        upstream = self._reader.upstream
        delay = get_retry_delay(upstream.status, upstream.headers, attempt_index)
        if delay is None:
            return False
        deadline = perf_counter() + delay
        while (remaining_seconds := deadline - perf_counter()) > 0:
            await asyncio.sleep(min(remaining_seconds, KEEPALIVE_INTERVAL_SECONDS))
            if self._writer.has_started:
                await self._write_events([b"\n" if self._is_json_response_open else b": waiting to retry\n\n"])
        return True

    async def wait_for_task(self, task: asyncio.Task[None], prompt: Prompt, is_stream: bool) -> bool:
        """Only a stream gets keepalives: after its headers, a JSON response would have no way to report an error."""
        while True:
            await asyncio.wait([task], timeout=KEEPALIVE_INTERVAL_SECONDS if is_stream else None)
            if task.done():
                return self._writer.has_started
            if not self._writer.has_started:
                headers = CIMultiDict({"Content-Type": self._call.framing.media_type, "Cache-Control": "no-cache"})
                await self._writer.start_stream(200, _add_prompt_headers(headers, prompt))
            await self._writer.write_chunk(self._encoder.encode_event(b": waiting for a summary\n\n"))

    async def relay_response(self) -> list[bytes] | None:
        reader = self._reader
        events = reader.buffered
        while True:
            if reader.has_ended:
                self._check_completion()
            if self._ownership and (reader.has_ended or reader.response.is_complete):
                await self._ownership.commit_ids()  # before the last event lets the client call another replica
            if reader.decoder:
                await self._write_events(events)
            if reader.has_ended:
                break
            events = await self._read_events()
        return self._merger.get_round_elements() if self._merger and self._merger.has_internal_call else None

    def get_raw_response(self) -> RawResponse:
        reader = self._reader
        body = bytes(reader.raw_body) if len(reader.raw_body) <= MAX_RAW_RESPONSE_BYTES else b""
        compressed_body = zstd.compress(redact_keys_in_bytes(body), 1)
        return RawResponse(self._call.api_format.name, reader.decoder is not None, compressed_body)

    async def finish_response(self) -> None:
        reader = self._reader
        if not reader.decoder and reader.upstream.status < 300:
            await self._record_client_data(reader.buffered[0], is_event=False)
        if reader.decoder:
            await self._write_events(self._merger.flush_events() if self._merger else [])
        elif self._is_json_response_open:
            await self._write_events(reader.buffered)
        elif self._writer.has_started:  # an earlier attempt started a stream
            await self._write_events([self._call.api_format.encode_error_event(reader.buffered[0])])
        else:
            body = self._rewrite_usage(reader.buffered[0])
            await self._writer.send_whole(reader.upstream.status, self._build_response_headers(), body)
            return
        if not self._is_json_response_open and (trailer := self._encoder.finish_stream()):
            await self._writer.write_chunk(trailer)
        await self._writer.finish_stream()

    async def abort_response(self, error: CallError) -> None:
        """End a response that has already started."""
        error_chunk = self._call.api_format.encode_error(error)
        if not self._is_json_response_open:
            error_event = self._call.api_format.encode_error_event(error_chunk)
            error_chunk = self._encoder.encode_event(error_event) + self._encoder.finish_stream()
        await self._writer.abort_stream(error, error_chunk)

    def close(self) -> None:
        """Release the upstream connection. If its response is unfinished, that cancels the request."""
        if self._current_reader:
            self._current_reader.upstream.close()

    async def _build_request(self, prompt: Prompt) -> tuple[CIMultiDict[str], bytes]:
        request = self._request
        headers = build_upstream_headers(request.headers, request.route.credentials, "content-length")
        headers["Accept-Encoding"] = "identity"  # the response is parsed as it is relayed
        body, received_body = prompt.body, self._call.body
        if self._chain:
            received_body = self._chain.received_body
            with self._trace.error_boundary("chain"):
                body = await self._chain.shorten_prompt(body, may_return_received_body=not self._ownership)
        if body is received_body and not self._ownership:
            return headers, request.encoded_body
        headers.popall("Content-Encoding", None)
        if self._ownership:  # the upstream must parse the same bytes, in the same format, as were checked
            headers["Content-Type"] = "application/json"
            return headers, await self._ownership.remove_unowned_ids(body)
        return headers, body

    async def _read_whole_body(self) -> None:
        reader = self._reader
        upstream, response = reader.upstream, reader.response
        chunks = [await self._relay_keepalives()]
        while chunk := await reader.read_chunk(is_kept_in_memory=True):
            chunks.append(chunk)
        body = b"".join(chunks)
        reader.buffered, reader.has_ended = [body], True
        self._trace.end_step("waiting")
        response.ended_at = perf_counter()
        self._keep_raw_chunk(body)

        is_success = upstream.status < 400
        with self._trace.error_boundary("reply"):
            if is_success:
                self._call.api_format.parse_response(response, body)
                if self._chain:
                    self._chain.read_upstream_data(body, is_event=False)
                reader.buffered = [self._merger.filter_body(body) if self._merger else body]
            else:
                response.retryable_error = parse_retryable_error(upstream.status, body)
                if not response.retryable_error and is_invalid_request(upstream.status, body):
                    response.retryable_error = RetryableError("unknown")
        is_checkable = upstream.status == 200 and "ndjson" not in _get_media_type(upstream)
        reader.is_whole_document = not is_checkable or response.is_complete or not is_truncated_json(body)
        if self._ownership and is_success:
            self._ownership.collect_ids(body)
            await self._ownership.commit_ids()
        self._trace.end_step("relay")

    async def _relay_keepalives(self) -> bytes:
        """Relay the whitespace with which a server keeps a slow JSON response alive. Return the chunk after it."""
        reader = self._reader
        if reader.upstream.status != 200 or (self._writer.has_started and not self._is_json_response_open):
            return b""
        while (chunk := await reader.read_chunk(is_kept_in_memory=True)).isspace() and not reader.upstream.is_at_eof:
            self._is_json_response_open = True
            await self._write_events([chunk])
        return chunk

    async def _read_initial_events(self) -> None:
        """Read until it is known whether the request was accepted."""
        reader = self._reader
        deadline = None if self._writer.has_started else asyncio.get_running_loop().time() + INITIAL_BUFFER_SECONDS
        while True:
            try:
                async with asyncio.timeout_at(deadline):
                    reader.buffered += await self._read_events()
            except TimeoutError:
                deadline = None
            if reader.response.is_decided or reader.has_ended:
                return
            if deadline is not None:
                continue
            if self._call.api_format.announces_response_id and reader.prompt.may_overflow:
                # A retry would have a different response id, so only keepalives are relayed.
                await self._write_events([event for event in reader.buffered if not get_event_data(event)])
                reader.buffered = [event for event in reader.buffered if get_event_data(event)]
            else:
                self._has_sent_initial_events |= any(map(get_event_data, reader.buffered))
                await self._write_events(reader.buffered)
                reader.buffered = []

    async def _read_events(self) -> list[bytes]:
        """Read one chunk, and return the events in it that the client should get."""
        reader = self._reader
        response = reader.response
        assert reader.decoder
        chunk = await reader.read_chunk(is_kept_in_memory=self._merger is not None)
        self._trace.end_step("waiting")
        arrival_time = perf_counter()
        reader.has_ended = not chunk
        events = reader.decoder.feed(chunk)
        self._keep_raw_chunk(b"".join(events))
        if reader.has_ended and events and response.status == 200:
            reader.is_whole_document = not response.is_decided and is_json_document(events[0])
            events = terminate_last_event(events[0])
        events = list(self._filter_events(events))
        if chunk:
            response.ended_at = arrival_time
            if response.has_output and not response.first_output_at:
                response.first_output_at = arrival_time
        self._trace.end_step("relay")
        return events

    def _filter_events(self, events: list[bytes]) -> Iterator[bytes]:
        for event in events:
            visible_events = [event]
            with self._trace.error_boundary("reply"):
                visible_events = self._parse_event(event)
            yield from visible_events

    def _parse_event(self, event: bytes) -> list[bytes]:
        reader, data = self._reader, get_event_data(event)
        if data:
            if self._ownership:
                self._ownership.collect_ids(data)
            if self._chain and self._chain.needs_event(data):
                self._chain.read_upstream_data(data, is_event=True)
            is_usage_event = self._call.api_format.parse_response(reader.response, data)
            if is_usage_event and reader.prompt.adds_usage_option:
                return []
        visible_events = self._merger.filter_event(event, data) if self._merger else [event]
        is_repeated = data and reader.skips_initial_events and not reader.response.is_decided
        return [] if is_repeated else visible_events

    def _check_completion(self) -> None:
        """Raise `CallError` if the upstream closed the body before the response was complete."""
        reader = self._reader
        was_parsed = "reply" not in self._trace.failed_steps
        if (
            reader.response.status == 200
            and was_parsed
            and not (reader.response.is_complete or reader.is_whole_document)
        ):
            name = self._request.route.upstream.name
            message = f"The upstream `{name}` closed its response before the response was complete."
            raise CallError(502, "upstream_incomplete", message)

    def _keep_raw_chunk(self, chunk: bytes) -> None:
        is_needed = self._call.grant.project or self._call.is_auxiliary
        if is_needed and len(self._reader.raw_body) <= MAX_RAW_RESPONSE_BYTES:
            self._reader.raw_body += chunk

    async def _write_events(self, events: list[bytes]) -> None:
        if not self._writer.has_started:
            await self._writer.start_stream(self._reader.upstream.status, self._build_response_headers())
        if self._chain and self._reader.decoder:
            for event in filter(self._chain.needs_event, events):
                await self._record_client_data(get_event_data(event), is_event=True)
        chunks = map(self._rewrite_usage, events)
        if not self._is_json_response_open:
            chunks = map(self._encoder.encode_event, chunks)
        if chunk := b"".join(chunks):
            await self._writer.write_chunk(chunk)

    async def _record_client_data(self, data: bytes, is_event: bool) -> None:
        if self._chain:
            with self._trace.error_boundary("chain"):
                await self._chain.read_client_data(data, is_event)

    def _rewrite_usage(self, event: bytes) -> bytes:
        tokens = self._reader.prompt.reported_tokens
        if tokens and (data := get_event_data(event)):
            return event.replace(data, self._call.api_format.rewrite_usage(data, tokens))
        return event

    def _build_response_headers(self) -> CIMultiDict[str]:
        headers = filter_forwarded_headers(self._reader.upstream.headers, "content-length", "content-encoding")
        return _add_prompt_headers(headers, self._reader.prompt)


def _add_prompt_headers(headers: CIMultiDict[str], prompt: Prompt) -> CIMultiDict[str]:
    headers["x-trimtab-tokens-received"] = str(prompt.received_tokens)
    headers["x-trimtab-tokens-sent"] = str(prompt.size.tokens)
    headers["x-trimtab-tokens-recalled"] = str(prompt.recalled_tokens)
    headers["x-trimtab-action"] = prompt.action
    headers["x-trimtab-conversation"] = prompt.conversation
    if prompt.branch_kind:
        headers["x-trimtab-detour"] = prompt.branch_kind
    return headers


def get_retry_delay(status: int, headers: Mapping[str, str], attempt_index: int) -> float | None:
    """Return the seconds to wait before Trimtab resends a request of its own, or None if it should not."""
    if status not in RETRYABLE_STATUSES or attempt_index >= MAX_RESENDS or headers.get("x-should-retry") == "false":
        return None
    for name, seconds_per_unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with contextlib.suppress(ValueError):
            if math.isfinite(delay := float(headers.get(name, "")) * seconds_per_unit):
                return delay if delay <= MAX_DELAY_SECONDS else None
    return INITIAL_DELAY_SECONDS * 2.0**attempt_index


async def _read_body(upstream: UpstreamResponse) -> bytes:
    body = bytearray()
    while chunk := await upstream.read_chunk():
        body += chunk
        _check_response_size(len(body))
    return bytes(body)


def _check_response_size(byte_count: int) -> None:
    if byte_count > MAX_RESPONSE_BYTES:
        raise CallError(502, "upstream_error", f"The reply is larger than the limit of {MAX_RESPONSE_BYTES >> 20} MB.")


def _is_stream(upstream: UpstreamResponse, framing: Framing) -> bool:
    return upstream.status < 400 and framing.is_stream(_get_media_type(upstream))


def _get_media_type(upstream: UpstreamResponse) -> str:
    return upstream.headers.get("Content-Type", "").partition(";")[0].strip().lower()
